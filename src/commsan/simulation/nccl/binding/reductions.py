"""Finds which reduction a call asks for, which c10d's operators do not always tell Python."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ReduceOp

_AFTER = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)


class _Thread(threading.local):
    # That of the functional collective in progress. Torch's other callers in C++ only sum.
    op = "sum"


_thread = _Thread()
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do


def of(boxed: Any, options: Any) -> tuple[str, float | None]:
    """Return its name, and the factor by which it first multiplies unless that cannot be read."""
    op = getattr(options, "reduceOp", None)
    if op is None and hasattr(ReduceOp, "unbox"):
        op = ReduceOp.unbox(boxed)
    if op is not None:
        name = op.op.name.lower()
        return name, float(op.__getstate__()[1]) if name == "premul_sum" else 1.0
    name = ReduceOp.RedOpType(boxed.op()).name.lower() if boxed._has_method("op") else _thread.op
    return name, None if name == "premul_sum" else 1.0


def install() -> None:
    if hasattr(ReduceOp, "unbox") or torch.classes.c10d.ReduceOp()._has_method("op"):
        return
    library = torch.library.Library("_c10d_functional", "IMPL")
    _libraries.append(library)
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space == "_c10d_functional" and "reduce" in name:
            overload = getattr(torch.ops._c10d_functional, name).default
            library.impl(name, _noting(overload), "BackendSelect", with_keyset=True)


def _noting(overload: Any) -> Callable[..., Any]:
    at = [argument.name for argument in overload._schema.arguments].index("reduce_op")

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        _thread.op = args[at]
        try:
            return overload._handle.redispatch_boxed(keyset & _AFTER, *args, **kwargs)
        finally:
            _thread.op = "sum"

    return kernel
