"""Runs functions of a script side by side, each in a world of its own, after one import of torch.

python worlds_at_once.py SCRIPT FUNCTION:RANKS:PORT...

With NCCL_STAND_IN set, they run on the stand-in for NCCL, and with SHARED_GPU=1 on real NCCL.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import sys

import torch._dynamo  # noqa: F401  Or each rank with an optimizer would import it, slowly
import torch.distributed as dist

sys.path.append(os.path.abspath(os.path.join(__file__, "../../../support")))
if os.environ.get("NCCL_STAND_IN"):
    import nccl_stand_in

    nccl_stand_in.install()
functions = runpy.run_path(sys.argv[1])
worlds = [each.split(":") for each in sys.argv[2:]]
# A slow start must not look like a stall in a world that is ahead.
all_ready = multiprocessing.Barrier(sum(int(size) for _, size, _ in worlds))
gc.freeze()
for name, size, port in worlds:
    for rank in range(int(size)):
        if not os.fork():
            # This runs after the recorder's last words, and spares torch's slow teardown.
            atexit.register(lambda: os._exit(hasattr(sys, "last_value")))
            os.environ.update(RANK=str(rank), WORLD_SIZE=size, MASTER_PORT=port)
            os.environ.update(MASTER_ADDR="127.0.0.1", NCCL_STAND_IN_JOB=f"{os.getppid()}-{port}")
            if os.environ.get("SHARED_GPU"):
                import shared_gpu

                shared_gpu.install()
            dist.init_process_group("gloo")
            all_ready.wait()
            functions[name](rank)
            sys.exit()
statuses = [os.wait()[1] for _ in range(all_ready.parties)]
sys.exit(any(statuses))
