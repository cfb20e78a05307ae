"""`--strict`: sees every use of a tensor, and so a result that is read before its wait."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..session import BUFFERS, contained
from ..writer import stacks
from .buffers import Span, has_memory
from .pending import pending
from .watch import WRITING_METHODS, report, untrack, written_span

# The functions that read values and yet return no tensor.
_READ_INTO_PYTHON = {
    *("item", "tolist", "equal", "allclose", "is_nonzero", "__repr__", "__format__"),
    *("__bool__", "__int__", "__float__", "__index__", "__complex__", "__contains__"),
}
_ALIASING = ("numpy", "__array__", "__dlpack__")


class _EveryUse(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and pending:
            _after_use(getattr(func, "__name__", ""), args, kwargs or {}, result)
        return result


def install() -> None:
    """Never leave the mode: leaving it out of order would pop one of the job's own."""
    _EveryUse().__enter__()


@contained(BUFFERS)
def after_synchronising(*_: object) -> None:
    """The device has finished even the work whose handles are gone, and cannot be asked."""
    for op in list(pending):
        if op.is_dropped and op.traits.runs_ahead:
            untrack(op)


@contained(BUFFERS)
def _after_use(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    with torch._C.DisableTorchFunction():
        read = list(_tensors([*args, *(v for key, v in kwargs.items() if key != "out")]))
        written = [Span(tensor) for tensor in _tensors([kwargs.get("out")])]
        if name in WRITING_METHODS and args:
            written += filter(None, [written_span(name, args[0], args[1:])])
            read = [tensor for tensor in read if tensor is not args[0]]
        elif name not in _READ_INTO_PYTHON and not _computes(name, read, result):
            read = []
        elif name == "__getitem__":
            read = [tensor for tensor in read if tensor is not args[0] or _is_inside(tensor)]
        spans = [Span(tensor) for tensor in read]
        for op in list(pending):
            buffers = [buffer for buffer in op.buffers if not buffer.is_freed]
            if any(b.span.surely_overlaps(s) for b in buffers if b.is_result for s in spans):
                report(op, "read", stacks.here())
            elif any(b.span.surely_overlaps(s) for b in buffers for s in written):
                report(op, "written", stacks.here())


def _computes(name: str, inputs: list[Any], result: Any) -> bool:
    """Views, metadata and tensors that only copy a shape leave the values alone."""
    if name.endswith("_like") or name.startswith(("new_", "__get__")) or name in _ALIASING:
        return False
    if name.endswith("_as") and inputs:
        del inputs[1:]
    storages = {tensor.untyped_storage()._cdata for tensor in inputs}
    return any(tensor.untyped_storage()._cdata not in storages for tensor in _tensors([result]))


def _is_inside(tensor: Any) -> bool:
    """An index tensor picks unknown elements, so all of them must be in flight."""
    span = Span(tensor)
    return any(
        buffer.span.start <= span.start and span.end <= buffer.span.end
        for op in pending
        for buffer in op.buffers
    )


def _tensors(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _tensors(value)
        elif has_memory(value):
            yield value
