"""Triton's kernels are never run, whether or not it is installed."""

from __future__ import annotations

import builtins
from types import ModuleType
from typing import Any

from ...recorder.training.patching import when_imported
from ..callers import is_called_by_job
from ..tensors import marks
from ..tensors.skipping import tensors_in
from .replacing import Function, wrap

_CONSTANTS = {
    "__version__": "3.5.0",
    "cdiv": lambda size, block: -(-size // block),
    "next_power_of_2": lambda size: 1 << max(size - 1, 0).bit_length(),
}


def install() -> None:
    wrap(builtins, "__import__", _importing)
    when_imported("triton.runtime.jit", _skip_launches)


def _launch(*args: Any, **kwargs: Any) -> None:
    """Nothing says which of its tensors a kernel writes."""
    for tensor in tensors_in((*args, *kwargs.values()), []):
        if marks.has_memory(tensor):
            marks.mark_made_up(marks.storage_of(tensor))


def _skip_launches(module: ModuleType) -> None:
    module.KernelInterface.__getitem__ = lambda self, grid: _launch


class _Anything:
    """Any part of Triton that a module names while it defines its kernels, and those kernels."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in _CONSTANTS:
            raise AttributeError(name)
        return _CONSTANTS.get(name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> _Anything:
        return self

    def __getitem__(self, grid: Any) -> Function:
        return _launch

    def __iter__(self) -> Any:
        return iter(())

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        return ()

    __or__ = __ror__ = __call__


def _importing(original: Function) -> Function:
    """The stand-in stays out of `sys.modules`, where torch's compiler would take it for Triton."""

    def import_module(name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(name, *args, **kwargs)
        except ModuleNotFoundError as error:
            if error.name == "triton" == name.partition(".")[0] and is_called_by_job():
                return _Anything()
            raise

    return import_module
