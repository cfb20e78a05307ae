"""Where an operation will leave its results, remembered without keeping the memory alive."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..async_ops.buffers import Span
from .measure import unobserved


class Result:
    """An output tensor's memory, which can be read after the wait even if the tensor is gone."""

    def __init__(self, tensor: Any) -> None:
        self.span = Span(tensor)
        self.storage = StorageWeakRef(tensor.untyped_storage())
        self._offset = tensor.storage_offset()
        self._shape, self._stride = tensor.shape, tensor.stride()
        self._dtype, self._device = tensor.dtype, tensor.device
        self._is_plain = not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)
        self._tensor = weakref.ref(tensor)
        self._version: int | None = None

    def note_version(self) -> None:
        tensor = self._tensor()
        if tensor is not None and not tensor.is_inference():
            self._version = tensor._version

    def has_new_version(self) -> bool:
        """Tell whether it, or another view of its memory, has been written since the issue."""
        tensor = self._tensor()
        return tensor is not None and self._version is not None and tensor._version != self._version

    def overlaps(self, spans: list[Span]) -> bool:
        start, end = self.span.start, self.span.end
        return any(max(start, s.start) < min(end, s.end) for s in spans) and not self.is_freed()

    def is_freed(self) -> bool:
        return bool(self.storage.expired())

    def view(self) -> Any:
        """Return a tensor over the memory, or None if that has moved or gone."""
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        if storage is None or not self._is_plain:
            return None
        if self.span.start == self.span.end:
            return self._empty()
        start = storage.data_ptr() + self._offset * self._dtype.itemsize
        if start != self.span.start or self.span.end > storage.data_ptr() + storage.nbytes():
            return None
        tensor = self._tensor()
        if tensor is not None:
            tensor._fix_weakref()
            now = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if now == (start, self._shape, self._stride, self._dtype):
                return tensor
        with unobserved():
            return self._empty().set_(storage, self._offset, self._shape, self._stride)

    def _empty(self) -> Any:
        with unobserved():
            return torch.empty(0, dtype=self._dtype, device=self._device)
