"""The c10d operators' arguments, read off their schemas so that new operators need no entry."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..model.collectives import kind_of
from ..model.lanes import BATCH_TAG
from .format import ANY_SOURCE
from .groups.registry import GroupInfo

_IN_PLACE = ("all_reduce", "broadcast", "reduce")
_PLAIN = ("root_rank", "dst", "src", "tag")
_SPLITS = ("input_split_sizes", "output_split_sizes")


class Operator:
    """One c10d operator. It knows where each argument is, and describes a call from them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.overload = getattr(torch.ops.c10d, name).default
        arguments = self.overload._schema.arguments
        self.at = {argument.name: index for index, argument in enumerate(arguments)}
        self.kind = kind_of(name) or name.strip("_")
        self.has_handle = bool(self.overload._schema.returns)
        self.group_at = self.at.get("process_group")
        self.reduce_at = self.at.get("reduce_op")
        self.tensors_at = tuple(range(self.group_at or 0))  # outputs, then inputs
        self._plain_at = tuple(self.at[name] for name in _PLAIN if name in self.at)
        self._splits_at = tuple(self.at[name] for name in _SPLITS if name in self.at)
        is_list = bool(arguments) and str(arguments[0].type) == "List[Tensor]"
        self._has_only_a_list = is_list and self.group_at == 1 and not self._plain_at

    def key(self, args: tuple[Any, ...], dispatch: int, reduce_op: int | None) -> tuple[Any, ...]:
        """Return a cache key that differs wherever two calls' signatures do, within one group."""
        if self._has_only_a_list and len(args[0]) == 1:  # the common case skips the loops
            tensor = args[0][0]
            strides = tensor.is_contiguous() or _strides(tensor)
            return self, dispatch, reduce_op, tensor.dtype, tensor.shape, strides
        key = [self, dispatch, reduce_op]
        for index in self.tensors_at:
            for tensor in flatten(args[index]):
                key += tensor.dtype, tensor.shape, tensor.is_contiguous() or _strides(tensor)
            key.append(None)
        for index in self._plain_at:
            key.append(args[index])
        for index in self._splits_at:
            key.append(tuple(args[index]))
        return tuple(key)

    def buffers(self, args: tuple[Any, ...], is_root: bool) -> tuple[list[Any], list[Any]]:
        """Return the tensors that the operation reads, and those that it writes."""
        if self.kind == "barrier":
            return [], []
        first, last = flatten(args[0]), flatten(args[self.tensors_at[-1]])
        if len(self.tensors_at) > 1:
            return last, first
        if self.kind == "send" or (self.kind == "broadcast" and is_root):
            return first, []
        return ([], first) if self.kind in ("recv", "broadcast") else (first, first)

    def fields(
        self, args: tuple[Any, ...], group: GroupInfo, reduce_op: int | None, is_batched: bool
    ) -> Any:
        inputs, outputs = self.buffers(args, is_root=True)
        if self.kind in _IN_PLACE:
            outputs = inputs
        device = next((t.device.type for t in (*inputs, *outputs, *flatten(args[0]))), "cpu")
        fields = {
            "group": group.key_on(device),
            "kind": self.kind,
            "backend": group.backends.get(device, ""),
            "device": device,
            "inputs": [meta_of(tensor) for tensor in inputs],
            "outputs": [meta_of(tensor) for tensor in outputs],
        }
        for name in ("root_rank", "dst", "src"):
            if name in self.at and 0 <= args[self.at[name]] < len(group.ranks):
                fields["peer"] = group.ranks[args[self.at[name]]]
        if self.kind in ("send", "recv"):
            fields.setdefault("peer", ANY_SOURCE)
            fields["tag"] = 0 if group.traits_on(device).ignores_tags else args[self.at["tag"]]
            if is_batched and group.has_pair_communicators(device):
                fields["tag"] = BATCH_TAG
        if reduce_op is not None:
            fields["reduce_op"] = torch.distributed.ReduceOp.RedOpType(reduce_op).name.lower()
        if self.kind == "all_to_all":
            splits = [args[index] for index in self._splits_at] or [None, None]
            fields["sends"] = elements_for_each(inputs, splits[0], len(group.ranks))
            fields["receives"] = elements_for_each(outputs, splits[1], len(group.ranks))
        return fields


def c10d_operators() -> list[Operator]:
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    operators = [Operator(name[len("c10d::") :]) for name in names if "." not in name]
    return [operator for operator in operators if operator.group_at]


def flatten(value: Any) -> list[Any]:
    if type(value) is not list:
        return [value]
    if value and type(value[0]) is list:
        return [tensor for inner in value for tensor in inner]
    return value


def _strides(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.stride()) if tensor.layout is torch.strided else ()


def meta_of(tensor: Any) -> list[object]:
    return [str(tensor.dtype).rpartition(".")[2], list(tensor.shape)]


def elements_for_each(
    tensors: Sequence[Any], rows: Sequence[int] | None, members: int
) -> list[int]:
    if rows is None:
        return [tensor.numel() for tensor in tensors]
    if not rows:
        return [tensors[0].numel() // members] * members
    return [count * tensors[0].shape[1:].numel() for count in rows]
