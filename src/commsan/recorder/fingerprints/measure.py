"""Takes the fingerprint of some tensors without ever waiting for a device."""

from __future__ import annotations

import contextlib
import ctypes
import math
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import Any, NamedTuple

import torch
from torch._C import DisableTorchFunction

from ..async_ops.buffers import has_memory
from . import sketch
from .sketch import Sketch

_CELLS = 2048
_HEAD = struct.Struct("<ddd")  # a ready flag that is written last, the norm, and the count
_CELL_BYTES = _HEAD.size + sketch.SKETCH_BYTES
_EMPTY_DIGEST = blake2b(digest_size=6)


class Fingerprint(NamedTuple):
    hash: str
    norm: float
    non_finite: int  # how many values are NaN or infinite


class PinnedBuffer:
    """Pinned memory that devices write into, and that the host polls with no CUDA call.

    Querying an event instead would break a graph capture that another thread has under way.
    """

    def __init__(self, pinned: bool = True) -> None:
        with torch.inference_mode(False):
            self._cells = torch.zeros(
                _CELLS, _CELL_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned
            )
        self._start: int = self._cells.data_ptr()
        self.free = deque(range(_CELLS))

    def enqueue(self, tensor: Any) -> tuple[int, int]:
        """Queue the work on the current stream, and return the cell and the sketch's length."""
        data, statistics = sketch.on_device(tensor)
        payload = torch.cat((statistics.view(torch.uint8), data))
        number = self.free.popleft()
        cell = self._cells[number]
        cell[8 : 8 + payload.numel()].copy_(payload, non_blocking=True)
        cell[:8].copy_(payload.new_ones(8), non_blocking=True)
        return number, data.numel()

    def poll(self, number: int, length: int) -> Sketch | None:
        address = self._start + number * _CELL_BYTES
        if not all(ctypes.string_at(address, 8)):
            return None
        cell = ctypes.string_at(address, _HEAD.size + length)
        ctypes.memset(address, 0, 8)
        self.free.append(number)
        _, norm, count = _HEAD.unpack_from(cell)
        return Sketch(cell[_HEAD.size :], norm, int(count))


_pinned: list[PinnedBuffer] = []


class Measurement:
    """A fingerprint that devices may still be working on. `value` is None if there is none."""

    def __init__(self, tensors: list[Any] | None) -> None:
        self.value: Fingerprint | None = None
        self._is_whole = False
        self._parts: list[Sketch | None] = []
        self._awaited: dict[int, tuple[int, int]] = {}
        if tensors is None:
            return
        try:
            for tensor in tensors:
                with DisableTorchFunction():
                    part = sketch.in_one_pass(tensor) if has_memory(tensor) else None
                if part:
                    self._parts.append(part)
                    continue
                with unobserved():
                    self._add(tensor)
        except (RuntimeError, TypeError, IndexError):
            return  # memory is short, or torch cannot read a tensor
        self._is_whole = True

    def is_ready(self) -> bool:
        for index, cell in list(self._awaited.items()):
            self._parts[index] = _pinned[0].poll(*cell)
            if self._parts[index] is None:
                return False
            del self._awaited[index]
        if self._is_whole and self.value is None:
            self.value, self._parts = combined(filter(None, self._parts)), []
        return True

    def _add(self, tensor: Any) -> None:
        if tensor.is_sparse:
            self._add(tensor._indices())
            self._add(tensor._values())
            return
        if not has_memory(tensor):
            raise TypeError("no memory of its own")
        if tensor.is_cpu:
            self._parts.append(sketch.on_host(tensor))
            return
        if not tensor.is_cuda or torch._C._cuda_isCurrentStreamCapturing():
            raise TypeError("on a device that we cannot read from")
        if not _pinned:
            _pinned.append(PinnedBuffer())
        self._awaited[len(self._parts)] = _pinned[0].enqueue(tensor)
        self._parts.append(None)


def combined(parts: Iterable[Sketch]) -> Fingerprint:
    digest, norm, non_finite = _EMPTY_DIGEST.copy(), 0.0, 0
    for part in parts:
        digest.update(part.data)
        # hypot lets infinity hide a NaN.
        norm = math.nan if math.isnan(norm + part.norm) else math.hypot(norm, part.norm)
        non_finite += part.non_finite
    return Fingerprint(digest.hexdigest(), float(f"{norm:.8g}"), non_finite)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Turn off the job's modes and autocast, which must neither see nor alter our arithmetic.

    To read a tensor's attributes, `DisableTorchFunction` is enough and much cheaper.
    """
    native = torch._C
    with (
        DisableTorchFunction(),
        native._DisableTorchDispatch(),
        native._DisableAutocast(),
        native._DisableFuncTorch(),
    ):
        yield
