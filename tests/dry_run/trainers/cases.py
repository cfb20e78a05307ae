"""Runs the cases named on the command line in one job, which then pays for its imports once."""

import os
import resource
import sys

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
        before = peak_mib()
        cases[name](*words)
        os.write(1, f"\ndone {argument} with {peak_mib() - before} MiB more\n".encode())
    torch.distributed.destroy_process_group()
