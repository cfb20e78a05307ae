"""The methods that move a tensor, say where it is, or bring its values to Python."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

from .. import gpus
from ..callers import TORCH_FOLDER, caller_file, is_called_by_job, is_job
from ..nccl import binding as nccl
from ..tensors import marks, reads
from ..tensors.made_up import CPU
from . import devices
from .replacing import Function, nothing, wrap

_Base = torch._C.TensorBase
_device_of = _Base.device.__get__
# These look at a tensor's device without ever deciding whether to move it.
_ONLY_LOOKING = (
    os.path.join(TORCH_FOLDER, "distributed", "distributed_c10d.py"),
    os.path.join(TORCH_FOLDER, "nn", "modules"),
    os.path.join(TORCH_FOLDER, "_tensor"),
    os.path.join(TORCH_FOLDER, "utils", "data"),
)


def install() -> None:
    for name, value in _ATTRIBUTES.items():
        setattr(Tensor, name, value)
    for name in ("tolist", "numpy"):
        wrap(Tensor, name, _reading)


def _real_device(tensor: Tensor) -> Any:
    """A subclass's `__torch_function__` asks again from the job's code, and is told of a GPU."""
    device = _device_of(tensor)
    return device if device == CPU or device.type != "cuda" else CPU


def _gpu_seen_from(file: str, tensor: Tensor) -> Any:
    """Return the GPU on which the code in this file is to find a tensor, if on any."""
    if not is_job(file):
        # To torch, "cpu" is also the job's GPU, so it may skip a move that a real run would make.
        is_deciding = file.startswith(TORCH_FOLDER) and not file.startswith(_ONLY_LOOKING)
        if is_deciding and marks.is_on_host(tensor):
            marks.set_place(tensor, None)
        return None
    place = marks.place_of(tensor)
    if place == marks.HOST or _real_device(tensor) != CPU:
        return None
    return devices.guessed(gpus.usual()) if place is None else devices.Device("cuda", place)


def _device(self: Tensor) -> Any:
    return _gpu_seen_from(caller_file(), self) or _real_device(self)


def _is_cuda(self: Tensor) -> bool:
    return _gpu_seen_from(caller_file(), self) is not None


def _is_cpu(self: Tensor) -> bool:
    return _gpu_seen_from(caller_file(), self) is None and bool(_real_device(self) == CPU)


def _get_device(self: Tensor) -> int:
    gpu = _gpu_seen_from(caller_file(), self)
    return -1 if gpu is None else int(gpu.index)


def _to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    file, first = caller_file(), args[0] if args else None
    if isinstance(first, Tensor):
        args = (_gpu_seen_from(file, first) or _real_device(first), first.dtype, *args[1:])
        first = args[0]
    is_positional = first is not None and not isinstance(first, torch.dtype)
    device = first if is_positional else kwargs.get("device")
    if not (devices.is_gpu(device) or devices.is_cpu(device)):
        return _Base.to(self, *args, **kwargs)
    kwargs.pop("device", None)
    return _move(self, device, is_job(file), args[1:] if is_positional else args, kwargs)


def _move(
    tensor: Tensor, device: Any, is_jobs: bool, rest: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    source = marks.place_of(tensor)
    if devices.is_gpu(device):
        target = devices.place_on(device)
        is_copy = source == marks.HOST or (None not in (source, target) and source != target)
    elif is_jobs:
        target, is_copy = marks.HOST, source != marks.HOST and marks.has_memory(tensor)
        if is_copy and not (kwargs.get("non_blocking") or any(each is True for each in rest)):
            nccl.synchronize_stream()
    else:  # torch may mean the GPU
        target, is_copy = None, source == marks.HOST
    result = _Base.to(tensor, CPU, *rest, **kwargs)
    if is_copy and result is tensor:
        result = _Base.to(tensor, CPU, copy=True)
    if target is not None:
        marks.set_place(result, target)
    return result


def _cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    return _move(self, "cuda" if device is None else device, True, (), kwargs)


def _cpu(self: Tensor, **kwargs: Any) -> Tensor:
    return _move(self, CPU, True, (), kwargs) if is_called_by_job() else _Base.cpu(self, **kwargs)


def _type(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        name = _Base.type(self)
        return (
            name.replace("torch.", "torch.cuda.") if _gpu_seen_from(caller_file(), self) else name
        )
    name = (
        dtype if isinstance(dtype, str) else f"{dtype.__module__}.{getattr(dtype, '__name__', '')}"
    )
    if not name.startswith("torch.cuda."):
        return _Base.type(self, dtype, *args, **kwargs)
    return _cuda(_Base.type(self, name.replace(".cuda", "")))


def _type_as(self: Tensor, other: Tensor) -> Tensor:
    result = _Base.type_as(self, other)
    is_moved = marks.is_on_host(result) and not marks.is_on_host(other)
    return _move(result, devices.guessed(gpus.usual()), True, (), {}) if is_moved else result


def _reading(original: Function) -> Function:
    def read(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if marks.has_memory(self):
            if is_called_by_job() and not marks.is_on_host(self):
                nccl.synchronize_stream()
            nccl.settle([self])
            if marks.is_made_up(self):
                reads.note_made_up_read()
        return original(self, *args, **kwargs)

    return read


_ATTRIBUTES = {
    "device": property(_device),
    "is_cuda": property(_is_cuda),
    "is_cpu": property(_is_cpu),
    "get_device": _get_device,
    "to": _to,
    "cuda": _cuda,
    "cpu": _cpu,
    "type": _type,
    "type_as": _type_as,
    "pin_memory": lambda self, device=None: self,
    "is_pinned": lambda self, device=None: is_called_by_job() and marks.is_on_host(self),
    "record_stream": nothing,
}
