"""Kernels that a job brings for the GPU: those in Python are run, and those in CUDA are not."""

from __future__ import annotations

from typing import Any

import torch

from .replacing import Function, nothing, returning, wrap
from .triton import skip_launch


class _Compiled:
    """What `torch.cuda._compile_kernel` returns."""

    __call__ = staticmethod(skip_launch)
    set_shared_memory_config = staticmethod(nothing)


def install() -> None:
    wrap(torch.cuda, "_compile_kernel", lambda original: returning(_Compiled()))
    wrap(torch.library.CustomOpDef, "register_kernel", _registering)


def _registering(original: Function) -> Function:
    """A kernel for CUDA serves the CPU, unless the operator has one of its own for the CPU."""

    def register_kernel(self: Any, device_types: Any, fn: Function | None = None) -> Any:
        kinds = [device_types] if isinstance(device_types, str) else list(device_types or ())
        if "cuda" in kinds and "cpu" not in (*kinds, *self._backend_fns):
            device_types = [*kinds, "cpu"]
        return original(self, device_types, fn)

    return register_kernel
