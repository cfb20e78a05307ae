"""The functions that make a tensor on a device."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device as default_device

from ..callers import TORCH_FOLDER, caller_file, is_job
from ..tensors import made_up, marks
from ..tensors.made_up import CPU, META, Layout
from . import devices, generators
from .replacing import Function, wrap

# Without a device, these make their tensor on the default one.
_NEW = {
    torch: (
        *("empty", "empty_permuted", "empty_strided", "zeros", "ones", "full", "eye", "arange"),
        *("range", "linspace", "logspace", "rand", "randn", "randint", "randperm", "tensor"),
        *("as_tensor", "asarray", "scalar_tensor", "tril_indices", "triu_indices", "hann_window"),
        *("hamming_window", "bartlett_window", "blackman_window", "kaiser_window"),
        *("sparse_coo_tensor", "sparse_compressed_tensor", "sparse_csr_tensor"),
        *("sparse_csc_tensor", "sparse_bsr_tensor", "sparse_bsc_tensor"),
    ),
    torch.fft: ("fftfreq", "rfftfreq"),
}
# Without a device, these make it where their first argument is.
_LIKE = {
    torch: (
        *("empty_like", "zeros_like", "ones_like", "full_like"),
        *("rand_like", "randn_like", "randint_like", "normal"),
    ),
    Tensor: (
        *("new", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
        "new_tensor",
    ),
}
_RANDOM = ("rand", "randn", "randint", "randperm", "normal")
_CONVERTING = ("tensor", "as_tensor", "asarray")  # these are like `to` for a tensor
# A layer's constructor makes its parameters where the job said, which is usually nowhere.
_LAYERS = os.path.join(TORCH_FOLDER, "nn", "modules")


class _Defaults:
    has_gpu_tensor_type = False


defaults = _Defaults()


def install() -> None:
    default_device._device_constructors()  # it remembers the functions that torch's modes are given
    for owner, names in _NEW.items():
        for name in names:
            wrap(owner, name, _factory(name, is_like=name in _CONVERTING))
    for owner, names in _LIKE.items():
        for name in names:
            wrap(owner, name, _factory(name, is_like=True))
    wrap(torch, "from_numpy", _on_host)
    wrap(default_device.DeviceContext, "__torch_function__", _leaving_gpus_to_us)


def default_gpu() -> Any:
    """Return the GPU on which tensors are made by default, if any."""
    for depth in reversed(range(torch._C._len_torch_function_stack())):
        mode = torch._C._get_function_stack_at(depth)
        if isinstance(mode, default_device.DeviceContext):
            return mode.device if devices.is_gpu(mode.device) else None
    return "cuda" if defaults.has_gpu_tensor_type else None


def _factory(name: str, is_like: bool) -> Callable[[Function], Function]:
    has_default = name in _CONVERTING or not is_like

    def make(original: Function) -> Function:
        def factory(*args: Any, **kwargs: Any) -> Any:
            device, file = kwargs.get("device"), caller_file()
            model = args[0] if is_like and args and isinstance(args[0], Tensor) else None
            if device is None and has_default:
                device = default_gpu()
            if kwargs.get("pin_memory"):
                kwargs["pin_memory"] = False
            if devices.is_gpu(device):
                place, kwargs["device"] = devices.place_on(device), CPU
                if name in _RANDOM and kwargs.get("generator") is None:
                    kwargs["generator"] = generators.of_gpu()
            elif device is None and (model is not None or name == "normal"):
                place = marks.HOST if model is not None and marks.is_on_host(model) else None
            else:
                is_certain = is_job(file) or (device is None and file.startswith(_LAYERS))
                place = marks.HOST if is_certain else None
            tensor = _within_memory(original, args, kwargs)
            if name in ("as_tensor", "asarray"):
                if tensor is model:
                    return tensor if device is None else _moved(tensor, device, place)
                if devices.is_gpu(device):
                    tensor = tensor.clone()  # it may share an array's memory
            elif "empty" in name and marks.has_memory(tensor):
                if marks.is_large(tensor):
                    marks.mark_made_up(marks.storage_of(tensor))
                elif is_job(file):  # the kernel that is to fill it may be one that cannot run
                    ctypes.memset(tensor.data_ptr(), 0, marks.storage_of(tensor).nbytes())
            if "out" not in kwargs and (name != "new" or len(args) < 2 or place == marks.HOST):
                marks.set_place(tensor, place)
            return tensor

        return factory

    return make


def _moved(tensor: Tensor, device: Any, place: int | None) -> Tensor:
    is_to_host = place == marks.HOST
    return tensor.cpu() if is_to_host and not marks.is_on_host(tensor) else tensor.to(device)


def _within_memory(original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
    shaped = original(*args, **{**kwargs, "device": META})
    return made_up.make(Layout.of(shaped)).requires_grad_(shaped.requires_grad)


def _on_host(original: Function) -> Function:
    def from_numpy(array: Any) -> Any:
        tensor = original(array)
        marks.set_place(tensor, marks.HOST)
        return tensor

    return from_numpy


def _leaving_gpus_to_us(original: Function) -> Function:
    """The mode would put a default GPU into the call below our wrapper, where none may be."""

    def torch_function(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if devices.is_gpu(self.device):
            return func(*args, **(kwargs or {}))
        return original(self, func, types, args, kwargs)

    return torch_function
