"""Saves and loads large weights without their bytes, as no operator is going to look at them.

What torch saves in this way can be read back only by a dry run.
"""

from __future__ import annotations

import json
import sys
from typing import Any

import torch

from .. import options
from ..nccl import binding as nccl
from ..tensors import made_up, marks
from ..tensors.made_up import CPU, Layout
from . import devices
from .replacing import Function, wrap

# Below this the bytes cost little, and may well be a data set's.
_LEAST_BYTES = max(1 << 20, options.current().real_bytes)
_MADE_UP = ".made_up"  # the archive's record that lists the others whose values are made up


def install() -> None:
    wrap(torch.serialization, "_save", _saving)
    wrap(torch.serialization, "_load", _loading)
    wrap(torch.storage.TypedStorage, "__reduce__", _pickling)
    wrap(torch.UntypedStorage, "to", _staying)  # `map_location=lambda storage, _: storage.cuda()`


def is_left_unwritten(storage: Any) -> bool:
    return bool(storage.commsan_made_up and storage.nbytes() > _LEAST_BYTES)


def is_left_unread(dtype: Any, size: int) -> bool:
    return bool(dtype.is_floating_point and size > _LEAST_BYTES)


def _made_up_storage(dtype: Any, size: int) -> Any:
    layout = Layout((size // dtype.itemsize,), (1,), dtype, size > marks.LIMITS[dtype])
    return marks.storage_of(made_up.make(layout))


def _bytes_of(storage: Any) -> Any:
    return made_up.empty_strided((0,), (1,), dtype=torch.uint8, device=CPU).set_(storage)


class _Archive:
    def __init__(self, archive: Any) -> None:
        self._archive = archive
        self.made_up: dict[str, bool] = {}  # by record: whether it has been left empty

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)


class _Writer(_Archive):
    def write_record(self, name: str, data: Any, size: int) -> None:
        if isinstance(data, torch.UntypedStorage):
            nccl.settle([_bytes_of(data)])
            if data.commsan_made_up:
                self.made_up[name] = is_left_unwritten(data)
        self._archive.write_record(name, *(("", 0) if self.made_up.get(name) else (data, size)))


class _Reader(_Archive):
    def get_storage_from_record(self, name: str, size: int, kind: Any) -> Any:
        dtype = sys._getframe(1).f_locals.get("dtype", torch.uint8)  # torch passes only the bytes
        if self.made_up.get(name) or is_left_unread(dtype, size):
            return _bytes_of(_made_up_storage(dtype, size))
        tensor = self._archive.get_storage_from_record(name, size, kind)
        if name in self.made_up:
            marks.mark_made_up(tensor._typed_storage()._untyped_storage)
        return tensor


def _saving(original: Function) -> Function:
    def save(value: Any, archive: Any, *args: Any, **kwargs: Any) -> None:
        writer = _Writer(archive)
        original(value, writer, *args, **kwargs)
        if writer.made_up:
            text = json.dumps(writer.made_up)
            archive.write_record(_MADE_UP, text, len(text))

    return save


def _loading(original: Function) -> Function:
    def load(archive: Any, *args: Any, **kwargs: Any) -> Any:
        reader = _Reader(archive)
        if archive.has_record(_MADE_UP):
            reader.made_up = json.loads(archive.get_record(_MADE_UP))
            kwargs["overall_storage"] = None  # there is nothing to map
        return original(reader, *args, **kwargs)

    return load


def _staying(original: Function) -> Function:
    def to(self: Any, *, device: Any, **kwargs: Any) -> Any:
        return original(self, device=devices.to_cpu(device), **kwargs)

    return to


def _pickling(original: Function) -> Function:
    """A pickle, as for a collective of objects, does not go through an archive."""

    def reduce(self: Any) -> Any:
        storage = self._untyped_storage
        if is_left_unwritten(storage):
            return _unpickle, (self.dtype, storage.nbytes())
        return original(self)

    return reduce


def _unpickle(dtype: Any, size: int) -> Any:
    storage = _made_up_storage(dtype, size)
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
