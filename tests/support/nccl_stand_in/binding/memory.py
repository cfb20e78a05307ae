"""Moves bytes between tensors and the model, unseen by version counters, as a device does."""

from __future__ import annotations

import ctypes

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..model.operations import Contents, Span

# Weak, since a storage may be freed in flight. While one is held, its id is not used again.
Buffers = dict[int, StorageWeakRef]


def extent_of(tensor: torch.Tensor) -> Span:
    """Return the bytes from a tensor's first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    reach = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    width = tensor.element_size()
    return Span(tensor.untyped_storage()._cdata, tensor.storage_offset() * width, reach * width)


def buffers_of(tensors: list[torch.Tensor]) -> Buffers:
    references = (StorageWeakRef(tensor.untyped_storage()) for tensor in tensors)
    return {reference.cdata: reference for reference in references}


def read(source: Contents, buffers: Buffers) -> None:
    span, storage = source.span, _storage_of(source.span, buffers)
    if storage is None:
        source.data[:] = bytes(span.size)
    else:
        source.data[:] = ctypes.string_at(storage.data_ptr() + span.start, span.size)


def write(result: Contents, buffers: Buffers) -> None:
    span, storage = result.span, _storage_of(result.span, buffers)
    if storage is not None:
        data = (ctypes.c_char * span.size).from_buffer(result.data)
        ctypes.memmove(storage.data_ptr() + span.start, data, span.size)


def _storage_of(span: Span, buffers: Buffers) -> torch.UntypedStorage | None:
    """Return None if the job has freed or shrunk it."""
    storage = torch.UntypedStorage._new_with_weak_ptr(buffers[span.buffer].cdata)
    return storage if storage is not None and span.size and span.end <= storage.nbytes() else None
