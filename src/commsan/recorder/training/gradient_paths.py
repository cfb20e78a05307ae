"""Finds plain collectives on the path of a loss, by walking the graph of the next backward pass.

It adds no hook and holds no node, either of which would change or keep the job's graph. A value is
known by its node's sequence number, which also tells what was computed before the call.
"""

from __future__ import annotations

import ctypes
import math
from collections import defaultdict, deque
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..async_ops.buffers import has_memory
from ..groups.registry import GroupInfo
from ..misuses import Flaw, record
from ..session import GRADIENTS, contained
from ..writer import stacks
from ..writer.journal import OpRef
from . import hooks

Value = tuple[int, int]  # a node's sequence number, and which of its outputs

_NODES_PER_WALK = 200_000
_LOSS_ELEMENTS = 16  # a tensor that is no larger may hold losses
_CUT = "WarnNotImplemented"  # the node that torch gives the output of a plain collective
_NUMBERS: dict[Any, Any] = {torch.int64: ctypes.c_int64, torch.float64: ctypes.c_double}
_JOINING = ("Cat", "Stack", "CopySlices", "CopyBackwards", "IndexPut", "SliceScatter")
_LINEAR = (
    *("Add", "Sub", "Neg", "Sum", "Mean", "Select", "Slice", "View", "Squeeze", "Unsqueeze"),
    *("ToCopy", "Clone", "Stack", "Cat", "Unbind", "AsStrided", "Alias", "Reshape"),
)


class _Call(NamedTuple):
    """A collective that was given a value with a gradient."""

    ref: OpRef
    name: str
    ranks: list[int]
    values: set[Value]
    after: int  # nodes from this sequence number on were made after it
    is_in_place: bool
    is_small: bool


_calls: deque[_Call] = deque(maxlen=256)  # since the last backward pass
_totals: deque[tuple[Any, int]] = deque(maxlen=16)  # summed counts: their storage and version
_averaged_over: set[int] = set()  # the other ranks of this one's DDP groups
_walks_left = 64


def install() -> None:
    hooks.on_new_world.extend((_calls.clear, _averaged_over.clear))
    hooks.on_ddp_created.append(_on_ddp_created)
    hooks.before_backward.append(_before_backward)


@contained(GRADIENTS)
def _on_ddp_created(ddp: Any) -> None:
    ranks = torch.distributed.distributed_c10d._world.pg_group_ranks.get(ddp.process_group, ())
    _averaged_over.update(rank for rank in ranks if rank != torch.distributed.get_rank())


@contained(GRADIENTS)
def note_call(
    ref: OpRef, name: str, group: GroupInfo, inputs: list[Any], outputs: list[Any]
) -> None:
    kind = ref.signature.fields["kind"]
    if not torch.is_grad_enabled() or kind in ("send", "recv") or hooks.is_in_backward():
        return
    if _walks_left <= 0 or not hasattr(torch.autograd, "_get_sequence_nr"):
        return
    tensors = inputs or outputs
    if values := {value for tensor in tensors[:_LOSS_ELEMENTS] for value in _values(tensor)}:
        is_in_place = kind in ("all_reduce", "broadcast", "reduce")
        is_small = all(tensor.numel() <= _LOSS_ELEMENTS for tensor in tensors)
        after = torch.autograd._get_sequence_nr()
        _calls.append(_Call(ref, name, group.ranks, values, after, is_in_place, is_small))
    elif kind == "all_reduce" and ref.signature.fields.get("reduce_op") == "sum":
        counts = (each for each in tensors if each.numel() == 1 and not each.is_inference())
        _totals.extend((StorageWeakRef(each.untyped_storage()), each._version) for each in counts)


def _values(tensor: Any) -> list[Value]:
    """Return a computed tensor's value, and that of the one it is a view of."""
    owner = tensor if tensor._base is None else tensor._base
    try:
        if not tensor.requires_grad or owner.is_leaf:  # a parameter is sent to keep it equal
            return []
        return [(each.grad_fn._sequence_nr(), each.output_nr) for each in (tensor, owner)]
    except (AttributeError, RuntimeError):  # autograd refuses views of a tensor that has changed
        return []


class _Graph:
    """The part of a backward pass that was recorded from some sequence number on."""

    def __init__(self, roots: Any, since: int) -> None:
        self.users: dict[Value, list[Any]] = defaultdict(list)
        self.cuts: set[int] = set()
        nodes = [getattr(root, "grad_fn", None) for root in roots]
        seen = {node for node in nodes if node is not None}
        unvisited = list(seen)
        while unvisited and len(seen) < _NODES_PER_WALK:
            node = unvisited.pop()
            if _CUT in node.name():
                self.cuts.add(node._sequence_nr())
            elif node._sequence_nr() >= since:
                for source, output in node.next_functions:
                    if source is not None:
                        self.users[source._sequence_nr(), output].append(node)
                        if source not in seen:
                            seen.add(source)
                            unvisited.append(source)
        self._users_of_node: dict[int, list[Any]] = defaultdict(list)
        for (number, _), users in self.users.items():
            self._users_of_node[number] += users

    def users_of(self, call: _Call) -> list[Any]:
        users = (node for value in call.values for node in self.users.get(value, ()))
        return [node for node in users if node._sequence_nr() >= call.after]

    def downstream_of(self, nodes: list[Any]) -> set[Any]:
        found, unvisited = set(nodes), list(nodes)
        while unvisited:
            users = set(self._users_of_node.get(unvisited.pop()._sequence_nr(), ())) - found
            found |= users
            unvisited += users
        return found


@contained(GRADIENTS)
def _before_backward(roots: Any) -> None:
    global _walks_left
    if not _calls:
        return
    calls, backward = list(_calls), stacks.here()
    _calls.clear()
    _walks_left -= 1
    with torch._C.DisableTorchFunction():
        graph = _Graph(roots, since=min(call.after for call in calls))
        for call in calls:
            is_averaged = not _averaged_over.isdisjoint(call.ranks)
            if kind := (_in_place if call.is_in_place else _out_of_place)(graph, call, is_averaged):
                record(
                    Flaw(kind, other=backward),
                    call.ref.stack,
                    call.ref,
                    name=call.name,
                    is_averaged=is_averaged,
                    # torch makes that node just before it dispatches the call.
                    is_reached=call.is_in_place or call.after - 1 in graph.cuts,
                )


def _in_place(graph: _Graph, call: _Call, is_averaged: bool) -> str | None:
    users = graph.users_of(call)
    if all(isinstance(node, torch.autograd.function.BackwardCFunction) for node in users):
        return None  # it is not used, or by the job's own Function, which may supply the backward
    if not call.is_small:
        return "identity"
    path = graph.downstream_of(users)
    if not all(map(_is_linear, path)):
        return "identity"
    # Each rank's gradient is that of its own loss times a constant, as if nothing were reduced.
    is_summed = call.ref.signature.fields.get("reduce_op") == "sum"
    size = len(call.ranks)
    is_divided = math.isclose(math.prod(_factor(node, size) for node in path), 1 / size)
    return "scaled" if is_summed and is_averaged and is_divided else None


def _out_of_place(graph: _Graph, call: _Call, is_averaged: bool) -> str | None:
    """The outputs leave no trace in the graph, so the reader follows them in the source."""
    is_put_back = any(_operation(node).startswith(_JOINING) for node in graph.users_of(call))
    return None if is_put_back else "cut"


def _operation(node: Any) -> str:
    return str(node.name()).rpartition(":")[2]


def _is_linear(node: Any) -> bool:
    name = _operation(node).partition("Backward")[0]
    if name not in ("Mul", "Div"):
        return name in _LINEAR or name == "CopySlices"
    has_gradient = [source is not None for source, _ in node.next_functions]
    return not any(has_gradient[1:]) or (name == "Mul" and not has_gradient[0])


def _factor(node: Any, size: int) -> float:
    """Return by what a node scales the gradient, where that is a number or the ranks' total count.

    Unpacking a saved value could run the job's hooks, and reading a tensor could synchronise.
    """
    name = _operation(node).partition("Backward")[0]
    other: Any = getattr(getattr(node, "_raw_saved_other", None), "data", None)
    if name not in ("Mul", "Div") or type(other) is not torch.Tensor or not has_memory(other):
        return 1
    storage = other.untyped_storage()._cdata
    number = _NUMBERS.get(other.dtype) if other.is_cpu and not other.dim() else None
    if any((total.cdata, version) == (storage, other._version) for total, version in _totals):
        value = size
    elif number and other.untyped_storage().data_ptr():  # offloading may have freed it
        value = number.from_address(other.data_ptr()).value  # item() would pass through modes
    else:
        return 1
    if value not in (size, 1 / size):
        return 1
    return float(value if name == "Mul" else 1 / value)
