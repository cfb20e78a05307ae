"""A few all_reduce steps, with the fault that the argument names."""

import ctypes
import logging
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

FAULT = sys.argv[1]


def load(step):
    if dist.get_rank() == 1 and step == 2:
        if FAULT == "exception":
            return {}["label"]
        if FAULT == "segfault":
            ctypes.string_at(0)
        if FAULT == "stuck":
            time.sleep(60)
        try:
            raise ConnectionResetError(104, "Connection reset by peer")
        except OSError:
            logging.exception("could not read the shard")
    return torch.ones(8)


dist.init_process_group("gloo")
for step in range(6):
    batch = load(step)
    if FAULT == "stuck" and step == 2:
        dist.irecv(batch, src=1).wait(timedelta(seconds=1))
    dist.all_reduce(batch)
    print(f"step {step} loss {1 / (step + 1):.3f}")
dist.destroy_process_group()
