"""DeepSpeed's compiled extensions are never built. Its optimizers' steps compute nothing."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch

from ...recorder.training.patching import when_imported
from ..errors import NotSimulated
from .cuda import CUDA_VERSION
from .replacing import Function, returning, wrap
from .triton import skip_launch

_OPTIMIZERS = ("fused_adam", "fused_lamb", "fused_lion", "cpu_adam", "cpu_adagrad", "cpu_lion")
_FOR_NVME = ("async_io", "gds", "pin_memory")
# By module, the classes whose has_overflow() decides whether a step is skipped.
_OVERFLOW_CHECKS = {
    "deepspeed.runtime.utils": "CheckOverflow",
    "deepspeed.runtime.zero.stage_1_and_2": "DeepSpeedZeroOptimizer",
    "deepspeed.runtime.zero.stage3": "DeepSpeedZeroOptimizer_Stage3",
}


def install() -> None:
    when_imported("deepspeed.ops.op_builder.builder", _replace_builds)
    for module, name in _OVERFLOW_CHECKS.items():
        when_imported(module, functools.partial(_ignore_overflow, name))


class _Optimizer:
    """An optimizer's extension. None of its optional abilities is supported."""

    def __getattr__(self, name: str) -> Function:
        return skip_launch

    def lamb(self, *args: Any) -> Any:
        skip_launch(*args)
        return torch.ones(1, device="cuda")


def _load(builder: Any, verbose: bool = False) -> _Optimizer:
    if builder.name not in _OPTIMIZERS:
        use = " (for NVMe or pinned memory)" if builder.name in _FOR_NVME else ""
        raise NotSimulated(f"DeepSpeed's extension {builder.name}{use}")
    return _Optimizer()


def _replace_builds(module: ModuleType) -> None:
    module.OpBuilder.load = module.OpBuilder.jit_load = _load
    # Its import asks nvcc.
    vars(module)["installed_cuda_version"] = returning(tuple(map(int, CUDA_VERSION.split("."))))


def _ignore_overflow(name: str, module: ModuleType) -> None:
    wrap(getattr(module, name, None), "has_overflow", _finding_none)


def _finding_none(original: Function) -> Function:
    """Made-up gradients can seem to overflow at every scale, and no step would be taken."""

    def has_overflow(*args: Any, **kwargs: Any) -> bool:
        original(*args, **kwargs)  # for its collectives
        return False

    return has_overflow
