"""The last rank but one fails in the way that is named, while the others wait."""

import os
import sys
import time

import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == dist.get_world_size() - 2:
    if sys.argv[1] == "killed":
        os.system(f"kill -KILL {os.getpid()}")  # from outside, as when memory runs out
    raise ValueError("no such shard")
time.sleep(600)
