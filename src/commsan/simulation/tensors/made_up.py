"""The results of operators that are skipped: their memory, and the values that they are given.

A large result is an ordinary CPU tensor whose pages are never touched, so autograd, views and
freeing its storage all work as usual.
"""

from __future__ import annotations

import ctypes
import mmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import options
from . import marks

CPU, META = torch.device("cpu"), torch.device("meta")
empty_strided = torch._C._VariableFunctions.empty_strided
_fill = torch.ops.aten.fill_.Scalar._op_dk

_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4
_PR_SET_THP_DISABLE = 41
_MAP_NORESERVE = 0x4000


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any
    is_large: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, marks.is_large(tensor))


def keep_large_allocations_untouched() -> None:
    """Have each come straight from the kernel, in small pages, as malloc writes to the first."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, min(options.current().real_bytes, 32 << 20))
        libc.mallopt(_M_MMAP_MAX, 1 << 24)
        libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def make(layout: Layout) -> Tensor:
    try:
        tensor = empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=CPU)
    except RuntimeError:
        tensor = _beyond_memory(layout)
    marks.mark_made_up(marks.storage_of(tensor))
    if not layout.is_large:
        fill(tensor, value_for(layout.dtype))
    return tensor


def value_for(dtype: Any) -> float:
    """One is safe to divide by and to take the logarithm of, and zero is a valid index."""
    return 1.0 if dtype.is_floating_point or dtype.is_complex else 0


def fill(tensor: Tensor, value: float) -> None:
    _fill(torch.DispatchKey.CPU, tensor, value)


def _beyond_memory(layout: Layout) -> Tensor:
    """Linux refuses to reserve more than the machine has. Such a storage cannot be resized."""
    size = empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=META)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = mmap.mmap(-1, marks.storage_of(size).nbytes(), flags)
    flat = torch._C._VariableFunctions.frombuffer(memory, dtype=layout.dtype)
    tensor = empty_strided((0,), (1,), dtype=layout.dtype, device=CPU)
    return tensor.set_(marks.storage_of(flat), 0, layout.shape, layout.stride)
