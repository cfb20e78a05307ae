"""Stands in for CUDA IPC and the servers' all-reduce kernels, with files that the ranks map.

Unlike a kernel, a call holds the host until every rank has made it.
"""

import ctypes
import itertools
import mmap
import os
import time
from pathlib import Path

import torch

_HEADER = 64  # how many calls the owner has entered, and how many it has left
_buffers = []
_numbers = itertools.count()


def meta_size():
    return _HEADER


def allocate_shared_buffer_and_handle(size):
    path = Path(f"ipc-{os.getpid()}-{next(_numbers)}")
    path.touch()
    os.truncate(path, _HEADER + size)
    return open_mem_handle(path), path


def open_mem_handle(path):
    with path.open("r+b") as file:
        _buffers.append(torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8))
    return len(_buffers) - 1


def init_custom_ar(pointers, rank_data, rank, is_fully_connected):
    return rank, [_buffers[pointer] for pointer in pointers]


def all_reduce(kernel, tensor, out, *_):
    rank, buffers = kernel
    places = [each[_HEADER : _HEADER + tensor.nbytes].view(tensor.dtype) for each in buffers]
    places[rank].copy_(tensor.flatten())
    _meet(rank, buffers)
    out.copy_(sum(places).view(out.shape))
    _meet(rank, buffers)


def _meet(rank, buffers):
    counts = [each[:8].view(torch.int64) for each in buffers]
    counts[rank] += 1
    while min(counts) < counts[rank]:
        time.sleep(0.001)


def raise_as_torch_does(*_):
    raise RuntimeError("CUDA error: invalid argument")


def exit_as_the_kernels_do(*_):
    libc = ctypes.CDLL(None)
    libc.puts(b"Failed: Cuda error /workspace/csrc/custom_all_reduce.cuh:455 'invalid argument'")
    libc.fflush(None)
    libc._exit(1)


def install(ops):
    """Put these functions in the place of a server's operators."""
    for each in (meta_size, allocate_shared_buffer_and_handle, open_mem_handle):
        setattr(ops, each.__name__, each)
    ops.init_custom_ar, ops.all_reduce = init_custom_ar, all_reduce
    ops.get_graph_buffer_ipc_meta = lambda kernel: ([], [])
    for name in ("register_buffer", "register_graph_buffers", "dispose", "free_shared_buffer"):
        setattr(ops, name, lambda *_: None)
