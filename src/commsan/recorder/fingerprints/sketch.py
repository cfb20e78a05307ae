"""Reduces a tensor, on its own device, to a few kilobytes that the host can hash.

The bytes are laid out as rows of 64-bit words, and every row and column is summed. Integer sums
are exact in any order, so a sketch is the same on every device, and it changes when a value
changes or moves. native/cpp/sketch.h computes the same sums for most tensors in host memory.
"""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

SKETCH_BYTES = 12 << 10  # the most, and a tensor no larger is its own sketch

_WIDTH = 509  # a prime, so that a tensor's own rows never line up with ours
_ROW_BYTES = 8 * _WIDTH
# On the host, a block stays in the cache for all three passes. On a device, it bounds temporaries.
_HOST_BLOCK_BYTES, _DEVICE_BLOCK_BYTES = _ROW_BYTES << 8, _ROW_BYTES << 14
_NATIVE = (torch.float32, torch.float64)
_HALF = (torch.float16, torch.bfloat16)
_PACKED = re.compile(r"bits|_x2|int[1-7]$")


class Sketch(NamedTuple):
    """One tensor's row and column sums, with its statistics."""

    data: bytes
    norm: float
    non_finite: int


# sketch.h's function, once the native recorder has been loaded.
native_loop: Callable[[int], tuple[bytes, float] | None] | None = None


def in_one_pass(tensor: Any) -> Sketch | None:
    """Return None if it takes `on_host` or `on_device`. This calls no operator of torch's."""
    found = native_loop and native_loop(tensor._cdata)
    return Sketch(found[0], math.sqrt(found[1]), 0) if found and math.isfinite(found[1]) else None


def on_host(tensor: Any) -> Sketch:
    values = _flat_values(tensor)
    squares: list[float] = []

    def square(block: Any) -> None:
        numbers = _numbers(block, _NATIVE)
        squares.append(torch.dot(numbers, numbers).item())

    data = _sketch(values, _HOST_BLOCK_BYTES, square)
    sketch = ctypes.string_at(data.data_ptr(), data.numel()) if data.numel() else b""
    if math.isfinite(total := sum(squares)):
        return Sketch(sketch, math.sqrt(total), 0)
    blocks = values.split(_HOST_BLOCK_BYTES // values.element_size())
    norm, count = _totals([_statistics(block.double()) for block in blocks]).tolist()
    return Sketch(sketch, norm, int(count))


def on_device(tensor: Any) -> tuple[Any, Any]:
    """Return the sketch, and the statistics as two doubles, without looking at any value."""
    values = _flat_values(tensor)
    parts: list[tuple[Any, Any]] = []
    data = _sketch(values, _DEVICE_BLOCK_BYTES, lambda block: parts.append(_statistics(block)))
    return data, _totals(parts) if parts else values.new_zeros(2, dtype=torch.float64)


def _flat_values(tensor: Any) -> Any:
    """Return a tensor's real numbers in their logical order. Packed bits count as bytes."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    flat = tensor.resolve_neg().contiguous().view(-1)
    if flat.stride(0) != 1:
        flat = flat.as_strided(flat.shape, (1,))
    return flat.view(torch.uint8) if _PACKED.search(str(flat.dtype)) else flat


def _sketch(values: Any, block_bytes: int, visit: Callable[[Any], None] | None = None) -> Any:
    """`visit` is shown every value once, a block at a time."""
    size, data = values.element_size(), values.view(torch.uint8)
    if data.numel() <= SKETCH_BYTES:
        if visit and data.numel():
            visit(values)
        return data
    rows, columns = [], None
    for start in range(0, data.numel(), block_bytes):
        block = values[start // size : (start + block_bytes) // size]
        if visit:
            visit(block)
        if whole := block.numel() - block.numel() % (_ROW_BYTES // size):
            block = block if whole == block.numel() else block[:whole]
            aligned = block.clone() if block.storage_offset() * size % 8 else block
            words = aligned.view(torch.int64).view(-1, _WIDTH)
            rows.append(words.sum(1))
            columns = words.sum(0) if columns is None else torch.add(columns, words.sum(0))
    sums = torch.cat([*rows, columns]).view(torch.uint8)
    return _sketch(torch.cat((sums, data[data.numel() - data.numel() % _ROW_BYTES :])), block_bytes)


def _numbers(block: Any, usable: tuple[Any, ...]) -> Any:
    return block if block.dtype in usable else block.float()


def _statistics(block: Any) -> tuple[Any, Any]:
    numbers = _numbers(block, (*_NATIVE, *_HALF))
    wide = torch.float64 if numbers.dtype is torch.float64 else torch.float32
    return torch.linalg.vector_norm(numbers, dtype=wide), torch.count_nonzero(numbers - numbers)


def _totals(parts: list[tuple[Any, Any]]) -> Any:
    norm, count = parts[0]
    if len(parts) > 1:
        norm = torch.linalg.vector_norm(torch.stack([norm for norm, _ in parts]).double())
        count = torch.stack([count for _, count in parts]).sum()
    return torch.stack((norm.double(), count.double()))
