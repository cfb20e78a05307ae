"""The memory of an operation in flight, observed without keeping it alive."""

from __future__ import annotations

import ctypes
import weakref
import zlib
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

_SAMPLED_BYTES = 4096


class Span:
    """The addresses between a tensor's first and last byte."""

    __slots__ = ("dense", "end", "start")

    def __init__(self, tensor: Any) -> None:
        count, size = tensor.numel(), tensor.element_size()
        extent = count
        if count and not tensor.is_contiguous():
            extent = 1 + sum((tensor.size(d) - 1) * tensor.stride(d) for d in range(tensor.dim()))
        self.start: int = tensor.data_ptr()
        self.end: int = self.start + extent * size
        self.dense: bool = extent == count

    def surely_overlaps(self, other: Span) -> bool:
        """Strided views, such as two columns of a matrix, can interleave without touching."""
        if max(self.start, other.start) >= min(self.end, other.end):
            return False
        return (
            self.start == other.start
            or self._contains_an_end(other)
            or other._contains_an_end(self)
        )

    def _contains_an_end(self, other: Span) -> bool:
        return self.dense and (
            self.start <= other.start < self.end or self.start < other.end <= self.end
        )


class Buffer:
    """One tensor of a pending operation, with enough of its state to detect a change."""

    def __init__(self, tensor: Any, is_result: bool, backend_writes_version: bool) -> None:
        storage = tensor.untyped_storage()
        self.is_result = is_result
        self.span = Span(tensor)
        # Views share a version, so it proves a write only if the tensor covers its storage.
        self.is_whole = self.span.dense and self.span.end - self.span.start == storage.nbytes()
        self._tensor = weakref.ref(tensor)
        self._storage = StorageWeakRef(storage)
        self._shape = tensor.shape
        self._has_version = not backend_writes_version and not tensor.is_inference()
        self._version = -1
        self._is_readable: bool = self.span.dense and tensor.is_cpu
        self._checksum: int | None = None
        self.sync_version()

    def remember_contents(self) -> None:
        """Writes through `.data`, NumPy or native code leave the version as it was."""
        if self._is_readable and self._is_within(self._live_tensor().untyped_storage()):
            self._checksum = self._checksum_now()

    def _is_within(self, storage: Any) -> bool:
        """FSDP shrinks a storage to nothing under the tensors that use it."""
        return bool(self.span.end <= storage.data_ptr() + storage.nbytes())

    def _checksum_now(self) -> int:
        size = min(self.span.end - self.span.start, _SAMPLED_BYTES)
        return zlib.crc32(ctypes.string_at(self.span.start, size))

    def _live_tensor(self) -> Any:
        tensor = self._tensor()
        if tensor is not None:
            tensor._fix_weakref()  # torch requires this after reviving a tensor that C++ owns
        return tensor

    def sync_version(self) -> None:
        tensor = self._live_tensor()
        if self._has_version and tensor is not None:
            self._version = tensor._version

    @property
    def is_freed(self) -> bool:
        return bool(self._storage.expired())

    def change(self) -> str | None:
        """Return what was done to the buffer since the last check, if anything.

        "maybe_written" means that its version has changed, which a write to another view of the
        same storage also does.
        """
        tensor = self._live_tensor()
        if tensor is None:
            return None  # even the backend has released it, so it is done with it
        if self._storage.expired():
            return "freed"
        if tensor.data_ptr() != self.span.start:
            same_storage = tensor.untyped_storage()._cdata == self._storage.cdata
            return "resized" if same_storage else "swapped"
        if self._checksum is not None:
            if not self._is_within(tensor.untyped_storage()):
                return "resized"  # and given its old address again
            if self._checksum != self._checksum_now():
                return "written"
        if not self._has_version or tensor._version == self._version:
            return None
        self._version = tensor._version
        if tensor.shape != self._shape:  # squeeze_() and the like move no data
            self._shape = tensor.shape
            return None
        return "written" if self.is_whole else "maybe_written"


def has_memory(value: Any) -> bool:
    """Subclasses such as DTensor only wrap other tensors, and sparse ones have no one address."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and (
        value.layout is torch.strided and not value.is_nested and torch._C._has_storage(value)
    )
