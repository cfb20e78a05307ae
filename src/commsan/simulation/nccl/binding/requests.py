"""Turns the arguments of each c10d operator into NCCL's primitives, as torch's backends do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import as_on_gpu
from ...tensors import marks
from ..model.operations import REDUCE_DTYPES, REDUCE_OPS, Contents, Kind, Primitive, Reduction, Span
from . import memory
from .host import host

_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_ZERO = torch.zeros(1, dtype=torch.float32)


class Names(NamedTuple):
    nccl: str
    nccl2: str
    op_type: str


@dataclass
class Request:
    names: Names
    primitives: list[Primitive]
    inputs: list[Tensor]
    outputs: list[Tensor]
    # What ProcessGroupNCCL shows Flight Recorder, where that is not the inputs and the outputs.
    # None among them is an undefined tensor.
    recorded: tuple[Sequence[Tensor | None], Sequence[Tensor | None]] | None = None
    # Where ProcessGroupNCCL makes a batch of it, the tensor of each call in that batch.
    pieces: list[Tensor] = field(default_factory=list)
    gpu: int | None = None  # the one that a barrier names


class Arguments(NamedTuple):
    """An operator's arguments. Of an operator with one list, that list is inputs and outputs."""

    outputs: list[Tensor]
    inputs: list[Tensor]
    rank: int
    size: int
    peer: int = 0  # or the root
    op: str = "sum"
    factor: float | None = 1.0
    splits: tuple[Sequence[int], Sequence[int]] = ((), ())  # of the output, and of the input
    device_ids: Sequence[int] = ()


def flat(value: Any) -> list[Tensor]:
    return [t for inner in value for t in flat(inner)] if isinstance(value, list) else [value]


def _raw(tensor: Tensor) -> Span:
    """Take a tensor as the calls do that never look at its strides."""
    if tensor.layout is not torch.strided:
        raise as_on_gpu(ValueError("Tensors must be CUDA and dense"))
    is_hollow = marks.is_hollow(tensor) and not host.thread.sends_objects
    return memory.block_of(tensor, is_hollow or host.is_large(tensor))


def _dense(tensor: Tensor, who: str) -> Span:
    span = _raw(tensor)
    if memory.extent_of(tensor).size != span.size:
        raise as_on_gpu(ValueError(f"{who} must be non-overlapping and dense"))
    return span


def _span(tensor: Tensor) -> Span:
    span = _raw(tensor)
    if not any(tensor.is_contiguous(memory_format=each) for each in _FORMATS):
        raise as_on_gpu(ValueError("Tensors must be contiguous"))
    return span


def _staged(tensors: list[Tensor]) -> list[Span]:
    """Take a list that the backend copies to or from one buffer, so that any strides are right."""
    spans = []
    for tensor in tensors:
        span = _raw(tensor)
        spans += [span] if span.is_large or tensor.is_contiguous() else memory.runs_of(tensor)
    return spans


def _primitive(
    kind: Kind,
    sources: Sequence[Tensor | Span] = (),
    targets: Sequence[Tensor | Span] = (),
    peer: int | None = None,
    reduction: Reduction | None = None,
) -> Primitive:
    def spans(side: Sequence[Tensor | Span]) -> list[Span]:
        return [each if isinstance(each, Span) else _span(each) for each in side]

    contents = [Contents(span, bytearray()) for span in spans(sources)]
    return Primitive(kind, contents, spans(targets), peer, reduction)


def _reduction(a: Arguments, tensor: Tensor) -> Reduction:
    dtype = str(tensor.dtype.to_real()).removeprefix("torch.")
    if a.op not in REDUCE_OPS:
        raise as_on_gpu(ValueError(f"Cannot use ReduceOp.{a.op.upper()} with NCCL"))
    if dtype not in REDUCE_DTYPES:
        raise as_on_gpu(
            TypeError(f"Input tensor data type is not supported for NCCL process group: {dtype}")
        )
    return Reduction(a.op, dtype, a.factor)


def _single(tensors: list[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise as_on_gpu(RuntimeError("Expecting one tensor only but got multiple"))
    return tensors[0]


def _one_for_each_rank(a: Arguments, tensors: list[Tensor]) -> list[Tensor]:
    if len(tensors) != a.size:
        raise as_on_gpu(
            ValueError(f"Expected {a.size} tensors, one for each rank, but got {len(tensors)}")
        )
    return tensors


def _check_share(a: Arguments, whole: Tensor, share: Tensor) -> None:
    if whole.dtype != share.dtype:
        raise as_on_gpu(TypeError("output tensor must have the same type as input tensor"))
    if whole.numel() != share.numel() * a.size:
        raise as_on_gpu(
            ValueError(f"{whole.numel()} elements are not world_size times {share.numel()}")
        )


def _stacked(tensors: list[Tensor]) -> Tensor:
    return torch.empty(len(tensors), *tensors[0].shape, dtype=tensors[0].dtype, device="meta")


def _all_reduces(a: Arguments, take: Callable[[Tensor], Span]) -> list[Primitive]:
    return [
        _primitive("all_reduce", [span], [span], None, _reduction(a, t))
        for t in a.inputs
        for span in [take(t)]
    ]


def _all_reduce(a: Arguments) -> Request:
    _single(a.inputs)
    names = Names("all_reduce", "all_reduce", "ALLREDUCE")
    return Request(names, _all_reduces(a, _span), a.inputs, a.outputs)


def _all_reduce_coalesced(a: Arguments) -> Request:
    names = Names("allreduce_coalesced", "allreduce_coalesced", "COALESCED")
    return Request(names, _all_reduces(a, lambda t: _dense(t, "Tensors")), a.inputs, a.outputs)


def _barrier(a: Arguments) -> Request:
    zero = [_ZERO]
    names = Names("all_reduce_barrier", "barrier", "ALLREDUCE")
    primitive = _primitive("all_reduce", zero, reduction=Reduction("sum", "float32"))
    return Request(names, [primitive], zero, zero, gpu=next(iter(a.device_ids), None))


def _broadcast(a: Arguments) -> Request:
    tensors, is_root = [_single(a.inputs)], a.rank == a.peer
    sides = (tensors, []) if is_root else ([], tensors)
    names = Names("broadcast", "broadcast", "BROADCAST")
    return Request(names, [_primitive("broadcast", *sides, a.peer)], tensors, tensors)


def _reduce(a: Arguments) -> Request:
    tensor = _single(a.inputs)
    targets = [tensor] if a.rank == a.peer else []
    primitive = _primitive("reduce", [tensor], targets, a.peer, _reduction(a, tensor))
    return Request(Names("reduce", "reduce", "REDUCE"), [primitive], a.inputs, a.outputs)


def _all_gather(a: Arguments) -> Request:
    mine, outputs = _single(a.inputs), _one_for_each_rank(a, a.outputs)
    if len({output.shape for output in outputs}) == 1:
        names = Names("all_gather", "all_gather", "ALLGATHER")
        primitives = [_primitive("all_gather", [mine], _staged(outputs))]
        return Request(names, primitives, [mine], outputs, ([mine], [_stacked(outputs)]))
    primitives = [
        _primitive("broadcast", [mine] if root == a.rank else [], [_raw(output)], root)
        for root, output in enumerate(outputs)
    ]
    names = Names("_broadcast_oop", "all_gather", "ALLGATHER")
    return Request(names, primitives, [mine], outputs, pieces=outputs)


def _all_gathers(names: Names, take: Callable[[Tensor], Span]) -> Callable[[Arguments], Request]:
    def build(a: Arguments) -> Request:
        primitives = []
        for whole, share in zip(a.outputs, a.inputs, strict=True):
            _check_share(a, whole, share)
            primitives.append(_primitive("all_gather", [take(share)], [take(whole)]))
        return Request(names, primitives, a.inputs, a.outputs)

    return build


def _reduce_scatter(a: Arguments) -> Request:
    mine, inputs = _single(a.outputs), _one_for_each_rank(a, a.inputs)
    how = _reduction(a, mine)
    if len({tensor.shape for tensor in inputs}) == 1:
        names = Names("reduce_scatter", "reduce_scatter", "REDUCE_SCATTER")
        primitives = [_primitive("reduce_scatter", _staged(inputs), [mine], None, how)]
        return Request(names, primitives, inputs, [mine], ([_stacked(inputs)], [mine]))
    primitives = [
        _primitive("reduce", [_raw(tensor)], [mine] if root == a.rank else [], root, how)
        for root, tensor in enumerate(inputs)
    ]
    names = Names("_reduce_oop", "reduce_scatter", "REDUCE_SCATTER")
    return Request(names, primitives, inputs, [mine], pieces=inputs)


def _reduce_scatters(names: Names) -> Callable[[Arguments], Request]:
    def build(a: Arguments) -> Request:
        primitives = []
        for share, whole in zip(a.outputs, a.inputs, strict=True):
            _check_share(a, whole, share)
            how = _reduction(a, whole)
            primitives.append(_primitive("reduce_scatter", [_raw(whole)], [_raw(share)], None, how))
        return Request(names, primitives, a.inputs, a.outputs)

    return build


def _sends(sources: Sequence[Tensor | Span]) -> list[Primitive]:
    return [_primitive("send", [source], [], peer) for peer, source in enumerate(sources)]


def _receives(targets: Sequence[Tensor | Span]) -> list[Primitive]:
    return [_primitive("recv", [], [target], peer) for peer, target in enumerate(targets)]


def _gather(a: Arguments) -> Request:
    primitives = [_primitive("send", [_raw(_single(a.inputs))], [], a.peer)]
    if a.rank == a.peer:
        primitives += _receives([_raw(t) for t in _one_for_each_rank(a, a.outputs)])
    recorded = a.inputs, a.outputs or [None]
    return Request(Names("gather", "gather", "GATHER"), primitives, a.inputs, a.outputs, recorded)


def _gather_single(a: Arguments) -> Request:
    primitives = [_primitive("send", [_single(a.inputs)], [], a.peer)]
    if a.rank == a.peer:
        _check_share(a, a.outputs[0], a.inputs[0])
        whole = _span(a.outputs[0])
        size = whole.size // a.size
        starts = (whole.start + rank * size for rank in range(a.size))
        primitives += _receives([whole._replace(start=start, size=size) for start in starts])
    return Request(Names("gather", "gather_single", "GATHER"), primitives, a.inputs, a.outputs)


def _scatter(a: Arguments) -> Request:
    primitives = [_primitive("recv", [], [_raw(_single(a.outputs))], a.peer)]
    if a.rank == a.peer:
        primitives += _sends([_raw(t) for t in _one_for_each_rank(a, a.inputs)])
    recorded = a.outputs, a.inputs or [None]  # upstream has them the wrong way round
    names = Names("scatter", "scatter", "SCATTER")
    return Request(names, primitives, a.inputs, a.outputs, recorded)


def _all_to_all(a: Arguments) -> Request:
    inputs, outputs = (_one_for_each_rank(a, side) for side in (a.inputs, a.outputs))
    names = Names("all_to_all", "all_to_all", "ALLTOALL")
    return Request(names, _sends(inputs) + _receives(outputs), inputs, outputs)


def _split(tensor: Tensor, rows: Sequence[int], size: int) -> list[Span]:
    whole, total = _span(tensor), tensor.shape[0]
    if not rows and total % size:
        raise as_on_gpu(RuntimeError("Tensor's dim 0 does not divide equally across group size"))
    if rows and (len(rows) != size or sum(rows) != total):
        raise as_on_gpu(RuntimeError("Split sizes doesn't match total dim 0 size"))
    spans, start, row = [], whole.start, whole.size // max(total, 1)
    for count in rows or [total // size] * size:
        spans.append(whole._replace(start=start, size=count * row))
        start += count * row
    return spans


def _all_to_all_single(a: Arguments) -> Request:
    receives = _receives(_split(a.outputs[0], a.splits[0], a.size))
    sends = _sends(_split(a.inputs[0], a.splits[1], a.size))
    names = Names("all_to_all", "all_to_all_single", "ALLTOALL_BASE")
    return Request(names, sends + receives, a.inputs, a.outputs)


def _send(a: Arguments) -> Request:
    primitive = _primitive("send", [_dense(_single(a.inputs), "Tensors for P2P")], [], a.peer)
    title = f"send {a.rank}->{a.peer}"
    return Request(Names(title, title, "SEND"), [primitive], a.inputs, [], (a.inputs, a.inputs))


def _receive(a: Arguments) -> Request:
    primitive = _primitive("recv", [], [_dense(_single(a.inputs), "Tensors for P2P")], a.peer)
    title = f"recv {a.rank}<-{a.peer}"
    return Request(Names(title, title, "RECV"), [primitive], [], a.outputs, (a.outputs, a.outputs))


# NCCL has no receive from any source, no monitored barrier and no coalesced gather into lists.
BUILDERS: dict[str, Callable[[Arguments], Request]] = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce_coalesced,
    "barrier": _barrier,
    "broadcast_": _broadcast,
    "reduce_": _reduce,
    "allgather_": _all_gather,
    "_allgather_base_": _all_gathers(
        Names("_all_gather_base", "_all_gather_base", "_ALLGATHER_BASE"), _span
    ),
    "allgather_into_tensor_coalesced_": _all_gathers(
        Names("all_gather_into_tensor_coalesced", "all_gather_into_tensor_coalesced", "COALESCED"),
        _raw,
    ),
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": _reduce_scatters(
        Names("_reduce_scatter_base", "_reduce_scatter_base", "_REDUCE_SCATTER_BASE")
    ),
    "reduce_scatter_tensor_coalesced_": _reduce_scatters(
        Names("reduce_scatter_tensor_coalesced", "reduce_scatter_tensor_coalesced", "COALESCED")
    ),
    "gather_": _gather,
    "gather_into_tensor_": _gather_single,
    "scatter_": _scatter,
    "alltoall_": _all_to_all,
    "alltoall_base_": _all_to_all_single,
    "send": _send,
    "recv_": _receive,
}
