"""The arguments of TorchComms' methods, which pybind11 does not let us inspect."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..calls import Call

Arguments = dict[str, Any]

NEW_COMM = ("backend", "device", "name")  # releases differ in those that follow
SPLIT = ("ranks", "name", "hints", "timeout")
_PARAMETER = re.compile(r"[( ](\w+): ")


def bind(names: Sequence[str], args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    return dict(zip(names, args, strict=False), **kwargs)


class Method(NamedTuple):
    """A method that communicates, with the names of its parameters that are read and written."""

    kind: str
    parameters: tuple[str, ...]
    reads: str
    writes: str

    def call(self, given: Arguments, group_rank: int) -> Call:
        peer = given.get("root", given.get("dst", given.get("src")))
        peer = None if peer is None else operator.index(peer)
        inputs, outputs = _tensors(given, self.reads), _tensors(given, self.writes)
        # Only the root's list counts, and the others may pass any.
        if self.kind == "gather" and peer != group_rank:
            outputs = ()
        elif self.kind == "scatter" and peer != group_rank:
            inputs = ()
        rows = None
        if self.kind == "all_to_all" and self.reads == "input":
            sent, received = given.get("input_split_sizes", ()), given.get("output_split_sizes", ())
            rows = tuple(map(int, sent)), tuple(map(int, received))
        reduce_op = given["op"].type.name.lower() if "op" in self.parameters else None
        return Call(self.kind, inputs, outputs, peer, reduce_op, rows)


def _tensors(given: Arguments, name: str) -> Sequence[Any]:
    value = given[name] if name else ()
    return value if isinstance(value, (list, tuple)) else (value,)


def _method(kind: str, parameters: str, reads: str = "", writes: str = "") -> Method:
    return Method(kind, (*parameters.split(), "async_op", "hints", "timeout"), reads, writes)


def _output_first(kind: str, parameters: str) -> Method:
    writes, reads, *_ = parameters.split()
    return _method(kind, parameters, reads, writes)


METHODS = {
    "send": _method("send", "tensor dst", reads="tensor"),
    "recv": _method("recv", "tensor src", writes="tensor"),
    "barrier": _method("barrier", ""),
    "broadcast": _method("broadcast", "tensor root", "tensor", "tensor"),
    "all_reduce": _method("all_reduce", "tensor op", "tensor", "tensor"),
    "reduce": _method("reduce", "tensor root op", "tensor", "tensor"),
    "all_gather": _output_first("all_gather", "tensor_list tensor"),
    "all_gather_v": _output_first("all_gather", "tensor_list tensor"),
    "all_gather_single": _output_first("all_gather", "output input"),
    "reduce_scatter": _output_first("reduce_scatter", "output input_list op"),
    "reduce_scatter_v": _output_first("reduce_scatter", "output input_list op"),
    "reduce_scatter_single": _output_first("reduce_scatter", "output input op"),
    "all_to_all": _output_first("all_to_all", "output_tensor_list input_tensor_list"),
    "all_to_all_single": _output_first("all_to_all", "output input"),
    "all_to_all_v_single": _output_first(
        "all_to_all", "output input output_split_sizes input_split_sizes"
    ),
    "scatter": _output_first("scatter", "output_tensor input_tensor_list root"),
    "gather": _output_first("gather", "output_tensor_list input_tensor root"),
    "gather_single": _output_first("gather", "output input root"),
}


def parameters_of(function: Any) -> list[str]:
    """Read them off the signature with which pybind11 begins a docstring."""
    signature = (function.__doc__ or "").partition("\n")[0]
    return [name for name in _PARAMETER.findall(signature) if name != "self"]


def check_fit(function: Any, names: Sequence[str]) -> None:
    if parameters_of(function)[: len(names)] != list(names):
        raise TypeError(f"{function.__name__} takes other arguments")
