"""Moves bytes between tensors and the model, unseen by version counters, as a device does."""

from __future__ import annotations

import ctypes
import itertools
import operator

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ...tensors import marks
from ..model.operations import Contents, Primitive, Span

# Weak, since a storage may be freed in flight. While one is held, its id is not used again.
Buffers = dict[int, StorageWeakRef]


def buffer_of(tensor: torch.Tensor) -> int:
    return int(marks.storage_of(tensor)._cdata)


def extent_of(tensor: torch.Tensor) -> Span:
    """Return the bytes from a tensor's first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    reach = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    width = tensor.element_size()
    return Span(buffer_of(tensor), tensor.storage_offset() * width, reach * width)


def block_of(tensor: torch.Tensor, is_large: bool) -> Span:
    """Return as many bytes as a tensor has, from its first element on, whatever its strides."""
    start = tensor.storage_offset() * tensor.element_size()
    return Span(buffer_of(tensor), start, tensor.nbytes, is_large)


def runs_of(tensor: torch.Tensor) -> list[Span]:
    """Return a tensor's elements in the order of their indices."""
    sizes, strides, run = list(tensor.shape), tensor.stride(), 1
    while sizes and strides[len(sizes) - 1] == run:
        run *= sizes.pop()
    buffer, first, width = buffer_of(tensor), tensor.storage_offset(), tensor.element_size()
    return [
        Span(buffer, (first + sum(map(operator.mul, index, strides))) * width, run * width)
        for index in itertools.product(*map(range, sizes))
    ]


def buffers_of(tensors: list[torch.Tensor]) -> Buffers:
    storages = {buffer_of(tensor): marks.storage_of(tensor) for tensor in tensors}
    return {buffer: StorageWeakRef(storage) for buffer, storage in storages.items()}


def read(source: Contents, buffers: Buffers) -> None:
    span = source.span
    if span.is_large:
        return
    storage = _storage_of(span, buffers)
    if storage is None:
        source.data[:] = bytes(span.size)
    else:
        source.data[:] = ctypes.string_at(storage.data_ptr() + span.start, span.size)
        source.is_made_up = storage.commsan_made_up


def write(result: Contents, buffers: Buffers) -> None:
    span, storage = result.span, _storage_of(result.span, buffers)
    if storage is not None:
        ctypes.memmove(storage.data_ptr() + span.start, bytes(result.data), span.size)
        if result.is_made_up:
            marks.mark_made_up(storage)
        elif span.size == storage.nbytes():
            marks.mark_real(storage)


def give_up_large_targets(primitives: list[Primitive], buffers: Buffers) -> None:
    for primitive in primitives:
        for span in primitive.targets:
            if span.is_large and (storage := _storage_of(span, buffers)) is not None:
                marks.mark_made_up(storage)


def _storage_of(span: Span, buffers: Buffers) -> torch.UntypedStorage | None:
    """Return None if the job has freed or shrunk it."""
    storage = torch.UntypedStorage._new_with_weak_ptr(buffers[span.buffer].cdata)
    return storage if storage is not None and span.size and span.end <= storage.nbytes() else None
