"""Starts ranks as torchrun does, but forks them after one import of torch, to save seconds.

python launch.py RANKS PORT SCRIPT [ARGUMENT...]

With NCCL_STAND_IN=nccl or nccl2, the script runs on the stand-in for NCCL. With SHARED_GPU=1, it
runs on real NCCL.
"""

import gc
import os
import re
import runpy
import signal
import sys

import torch.distributed

size, port, *sys.argv = sys.argv[1:]
os.environ.update(WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
if re.search("ddp|fsdp|pipeline|compile|correct|inside", os.path.basename(" ".join(sys.argv))):
    import torch._dynamo  # noqa: F401  Each rank would import it, slowly.
sys.path.append(os.path.abspath(os.path.join(__file__, "../../../support")))
if os.environ.get("NCCL_STAND_IN"):
    import nccl_stand_in

    nccl_stand_in.install()
gc.freeze()  # or each rank would copy and scan all of torch's objects as it ends
running = set()
for rank in range(int(size)):
    if not (pid := os.fork()):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        if os.environ.get("SHARED_GPU"):
            import shared_gpu

            shared_gpu.install()
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
    running.add(pid)

has_failed = False
while running:
    pid, status = os.wait()
    running.remove(pid)
    if status and not has_failed:
        has_failed = True
        for other in running:
            os.kill(other, signal.SIGTERM)
sys.exit(has_failed)
