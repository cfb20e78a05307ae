"""Runs the cases named on the command line in one job, which then pays for its imports once."""

import json
import os
import resource
import sys
import time
import traceback

import torch


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def assert_on_nccl(tensor):
    assert torch.distributed.get_backend() == "nccl" and torch.distributed.get_world_size() > 1
    assert tensor.device == torch.device("cuda", int(os.environ["LOCAL_RANK"])), tensor.device


def run(cases):
    """An argument such as `zero:3` calls `zero("3")`."""
    for argument in sys.argv[1:]:
        name, *words = argument.split(":")
        before, started = peak_mib(), time.process_time()
        try:
            cases[name](*words)
        except Exception:
            (torch.distributed.is_initialized() and torch.distributed.get_rank()) or os.write(
                2, (argument + traceback.format_exc(-7)).encode()
            )
            if not os.environ.get("KEEP_GOING"):
                raise
        else:
            done = {"case": argument, "grown_mib": peak_mib() - before}
            done["cpu_s"] = round(time.process_time() - started, 1)
            os.write(1, f"\ndone {json.dumps(done)}\n".encode())
    torch.distributed.destroy_process_group()
