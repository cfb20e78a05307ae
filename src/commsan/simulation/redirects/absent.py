"""Lets the job import packages that cannot be installed without a GPU."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from typing import Any

from ..callers import is_called_by_job
from ..errors import unbound_names
from . import flash_attn, megatron, triton
from .replacing import Function, wrap

# By package: what gives the stand-in for one of its modules, or None.
_PACKAGES: dict[str, Callable[[str], Any]] = {
    "triton": triton.stand_in,
    "flash_attn": flash_attn.stand_in,
    **dict.fromkeys(megatron.EXTENSIONS, megatron.EXTENSIONS.get),
}


def install() -> None:
    wrap(builtins, "__import__", _importing)


def _importing(original: Function) -> Function:
    """A stand-in stays out of `sys.modules`, where torch's compiler would take it for real."""

    def import_module(name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(name, *args, **kwargs)
        except BaseException as error:
            package = name.partition(".")[0]
            names = args[2] if len(args) > 2 else kwargs.get("fromlist")
            is_absent = isinstance(error, ModuleNotFoundError) and error.name == package
            find = _PACKAGES.get(package) if is_absent and is_called_by_job() else None
            if find is None or find(name) is None:
                if isinstance(error, ImportError):
                    importer = sys._getframe(1).f_globals.get("__name__")
                    unbound_names.update((importer, each) for each in names or [package])
                # Otherwise this function would follow each import in the job's traceback.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            return find(name if names else package)

    return import_module
