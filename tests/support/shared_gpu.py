"""Puts a rank of a program that was written for CPUs on real NCCL, with all ranks on one GPU.

The fault suite's launcher calls `install` if SHARED_GPU is set. The other names are those of the
stand-in for NCCL, so that one program can run on both.
"""

import contextlib
import functools
import os

import torch
import torch.distributed as dist
from torch.distributed import device_mesh

DEVICE = torch.device("cuda", 0)
synchronize = torch.cuda.synchronize


def install():
    # NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own.
    os.environ["NCCL_HOSTID"] = f"host{os.environ['RANK']}"
    move_to(DEVICE)


def move_to(device):
    torch.cuda.set_device(device)
    torch.set_default_tensor_type(torch.cuda.FloatTensor)  # a default device is a torch mode
    torch.ones(8).zero_().add_(1).sum().item()  # loading a kernel waits for the device's work
    _replace_first_argument(dist, "init_process_group", "nccl")
    _replace_first_argument(device_mesh, "init_device_mesh", "cuda")
    torch.randn, torch.randperm = map(_on_its_generators_device, (torch.randn, torch.randperm))


@contextlib.contextmanager
def capture():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        yield graph


def _on_its_generators_device(draw):
    """Samplers bring a generator for the CPU, which cannot fill a tensor on the default device."""

    def call(*args, generator=None, **kwargs):
        if generator is None:
            return draw(*args, **kwargs)
        return draw(*args, generator=generator, device=generator.device, **kwargs).to(DEVICE)

    return call


def _replace_first_argument(module, name, value):
    original = getattr(module, name)

    @functools.wraps(original)
    def call(_, *args, **kwargs):
        return original(value, *args, **kwargs)

    call.__code__ = call.__code__.replace(co_filename="<shared_gpu>")  # it is not the job's code
    setattr(module, name, call)
