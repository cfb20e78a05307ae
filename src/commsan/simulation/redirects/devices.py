"""The ways to name a device, and what each becomes on the CPU."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .. import gpus
from ..tensors.made_up import CPU

Device = torch.device  # the real class, which `install` hides from the job


def is_gpu(device: object) -> bool:
    kind = type(device)
    if kind is Device:
        return bool(device.type == "cuda")  # type: ignore[attr-defined]
    return kind is int or (isinstance(device, str) and device.startswith("cuda"))


def is_cpu(device: object) -> bool:
    return isinstance(device, Device | str) and str(device).startswith("cpu")


def make_device(*args: Any, **kwargs: Any) -> Any:
    """`torch.device`, where a bare number names a GPU."""
    first = args[0] if args else kwargs.get("device")
    return Device("cuda", first) if type(first) is int else Device(*args, **kwargs)


def index_of(device: Any) -> int | None:
    """Return the index of the GPU that is named, or None for the current one."""
    device = getattr(device, "idx", device)  # torch.cuda.device
    if device is None or type(device) is int:
        return device
    index: int | None = Device(device).index
    return index


@functools.cache
def guessed(index: int) -> Any:
    """Return the one object that names this GPU for tensors that may well be on another."""
    return Device("cuda", index)


def place_on(device: Any) -> int | None:
    """Note that a tensor goes to this GPU, and return its place, unless that rests on a guess."""
    index = index_of(device)
    return None if index is not None and device is guessed(index) else gpus.use(index)


def to_cpu(device: Any) -> Any:
    if not is_gpu(device):
        return device
    place_on(device)
    return CPU


def type_to_cpu(kind: Any) -> Any:
    return "cpu" if is_gpu(kind) else kind
