"""Two ranks that make calls until both record natively, and then one in which they differ.

With ATTACH set, each attaches itself.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def native_calls():
    modules = (m for name, m in list(sys.modules.items()) if name.endswith("native.hot_path"))
    return sum(module.calls() for module in modules)


def play(rank):
    if "ATTACH" in os.environ:
        import commsan

        commsan.attach("out", run_id="switching")
    dist.init_process_group("gloo", rank=rank, world_size=2)
    switched = torch.zeros(1)
    while switched.item() < 2:
        switched[0] = native_calls() > 0
        dist.all_reduce(switched, async_op=True).wait()
        Path(f"ready{rank}").touch()
        time.sleep(0.01)
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank else torch.float32))  # fault
    dist.destroy_process_group()


if child := os.fork():
    play(0)
    os.waitpid(child, 0)
else:
    play(1)
