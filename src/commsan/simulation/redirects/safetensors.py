"""Loads safetensors onto simulated GPUs, and neither reads nor writes large weights."""

from __future__ import annotations

import importlib
import json
import math
import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...recorder.training.patching import when_imported
from ..nccl import binding as nccl
from ..tensors import made_up, marks
from ..tensors.made_up import META, Layout
from . import checkpoints, devices
from .replacing import Function, stand_in_class, wrap

_LENGTH_BYTES = 8  # a file starts with the length of its header


def install() -> None:
    when_imported("safetensors", _replace_open)
    when_imported("safetensors.torch", lambda module: wrap(module, "save_file", _saving))


def _replace_open(module: ModuleType) -> None:
    real = module.safe_open

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
        if framework not in ("pt", "torch", "pytorch"):
            return real(filename, framework, device, **kwargs)
        return _File(real(filename, framework, devices.type_to_cpu(device), **kwargs), device)

    vars(module)["safe_open"] = stand_in_class(real, safe_open)


class _File:
    def __init__(self, file: Any, device: Any) -> None:
        self._file = file
        self._place = devices.place_on(device) if devices.is_gpu(device) else marks.HOST

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> _File:
        return self

    def __exit__(self, *error: Any) -> None:
        self._file.__exit__(*error)

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._file.get_slice(name), self._place)

    def get_tensor(self, name: str) -> Tensor:
        tensor = _unread(self._file.get_slice(name))
        return _placed(self._file.get_tensor(name) if tensor is None else tensor, self._place)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}


class _Slice:
    def __init__(self, stored: Any, place: int | None) -> None:
        self._stored, self._place = stored, place

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stored, name)

    def __getitem__(self, index: Any) -> Tensor:
        tensor = _unread(self._stored)
        return _placed((self._stored if tensor is None else tensor)[index], self._place)


def _unread(stored: Any) -> Tensor | None:
    """Return a made-up tensor in place of a large one."""
    dtypes = importlib.import_module("safetensors.torch")._TYPES
    dtype, shape = dtypes.get(stored.get_dtype()), stored.get_shape()
    if dtype is None or not checkpoints.is_left_unread(dtype, math.prod(shape) * dtype.itemsize):
        return None
    shaped = torch._C._VariableFunctions.empty(shape, dtype=dtype, device=META)
    return made_up.make(Layout.of(shaped))


def _placed(tensor: Tensor, place: int | None) -> Tensor:
    marks.set_place(tensor, place)
    return tensor


def _saving(original: Function) -> Function:
    """The library writes a valid file with the large tensors empty, and they then get holes."""

    def save_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        holes = _unwritten(tensors)
        if not holes or any(
            len(n) > 1 for n in original.__globals__["_find_shared_tensors"](holes)
        ):
            return original(tensors, filename, *args, **kwargs)
        empty = {name: tensor.new_empty(0) for name, tensor in holes.items()}
        original({**tensors, **empty}, filename, *args, **kwargs)
        return _add_holes(filename, holes)

    return save_file


def _unwritten(tensors: Any) -> dict[str, Tensor]:
    if not isinstance(tensors, dict):
        return {}
    nccl.settle(tensors.values())
    return {
        name: each
        for name, each in tensors.items()
        if isinstance(each, Tensor) and marks.has_memory(each) and each.is_contiguous()
        if checkpoints.is_left_unwritten(marks.storage_of(each)) and marks.is_large(each)
    }


def _add_holes(filename: Any, holes: dict[str, Tensor]) -> None:
    with open(filename, "r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        data, end = file.read(), 0
        # The widest come first, so that each stays aligned.
        for name, tensor in sorted(holes.items(), key=lambda each: -each[1].element_size()):
            header[name].update(shape=list(tensor.shape), data_offsets=[end, end + tensor.nbytes])
            end += tensor.nbytes
        for name in header.keys() - {*holes, "__metadata__"}:
            header[name]["data_offsets"] = [end + at for at in header[name]["data_offsets"]]
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        file.seek(0)
        file.truncate()
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        file.seek(end, os.SEEK_CUR)
        file.write(data)
        file.truncate()
