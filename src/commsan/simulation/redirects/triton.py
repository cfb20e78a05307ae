"""Triton's kernels are never run, whether or not it is installed."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from ...recorder.training.patching import when_imported
from ..tensors import marks
from ..tensors.skipping import tensors_in
from .replacing import Function

_CONSTANTS = {
    "__version__": "3.5.0",
    "cdiv": lambda size, block: -(-size // block),
    "next_power_of_2": lambda size: 1 << max(size - 1, 0).bit_length(),
}


def install() -> None:
    when_imported("triton.runtime.jit", _skip_launches)


def skip_launch(*args: Any, **kwargs: Any) -> None:
    """Nothing says which of its tensors a kernel writes."""
    for tensor in tensors_in((*args, *kwargs.values()), []):
        if marks.has_memory(tensor):
            marks.mark_made_up(marks.storage_of(tensor))


def _skip_launches(module: ModuleType) -> None:
    module.KernelInterface.__getitem__ = lambda self, grid: skip_launch


class _Anything:
    """Any part of Triton that a module names while it defines its kernels, and those kernels."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in _CONSTANTS:
            raise AttributeError(name)
        return _CONSTANTS.get(name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> _Anything:
        return self

    def __getitem__(self, grid: Any) -> Function:
        return skip_launch

    def __iter__(self) -> Any:
        return iter(())

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        return ()

    __or__ = __ror__ = __call__


def stand_in(name: str) -> _Anything:
    return _Anything()
