"""Outputs that share memory with each other, with an input, or with a pending receive."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

from ...model.backends import Accesses
from ..async_ops.buffers import Span
from ..async_ops.pending import PendingOp
from ..misuses import Flaw
from ..writer.journal import OpRef
from .strides import is_expanded

Range = tuple[int, int]


def among_outputs(outputs: list[Any]) -> Flaw | None:
    if expanded := [("output", tensor) for tensor in outputs if is_expanded(tensor)]:
        return Flaw("expanded", tuple(expanded[:1]))
    spans = sorted(map(Span, outputs), key=lambda span: span.start)
    clashes = [(one, other) for one, other in pairwise(spans) if one.surely_overlaps(other)]
    if not clashes:
        return None
    # A job may send all the pieces that it does not want to one tensor.
    is_scratch = spans[0].start != spans[-1].start and all(a.start == b.start for a, b in clashes)
    return Flaw("scratch" if is_scratch else "shared")


def with_inputs(
    fields: dict[str, Any], accesses: Accesses, inputs: list[Any], outputs: list[Any], member: int
) -> Flaw | None:
    """Find memory that is written while it is still being sent. `member` is the group rank."""
    if accesses[:2] != ("memory", "memory"):
        return None
    kind = fields["kind"]
    if kind == "all_to_all":
        sent = _pieces(inputs, fields["sends"], member)
        is_wrong = _intersect(sent, _pieces(outputs, fields["receives"], member))
    elif kind in ("all_gather", "reduce_scatter"):
        shares, wholes = (inputs, outputs) if kind == "all_gather" else (outputs, inputs)
        pairs = zip(map(Span, shares), map(Span, wholes), strict=False)
        is_wrong = any(
            share.surely_overlaps(whole)
            and share.start != whole.start + member * (share.end - share.start)
            for share, whole in pairs
        )
    else:
        return None
    return Flaw("in_place") if is_wrong else None


def _pieces(tensors: list[Any], elements: list[int], member: int) -> list[Range]:
    """Return the addresses of an all_to_all's pieces for the other ranks."""
    if len(tensors) == 1:
        sizes = (count * tensors[0].element_size() for count in elements)
        pieces = list(pairwise(accumulate(sizes, initial=tensors[0].data_ptr())))
    else:
        pieces = [(t.data_ptr(), t.data_ptr() + t.numel() * t.element_size()) for t in tensors]
    return [piece for at, piece in enumerate(pieces) if at != member and piece[0] < piece[1]]


def _intersect(ones: list[Range], others: list[Range]) -> bool:
    reach = [0, 0]
    both = [(*piece, side) for side, pieces in enumerate((ones, others)) for piece in pieces]
    for start, end, side in sorted(both):
        if start < reach[1 - side]:
            return True
        reach[side] = max(reach[side], end)
    return False


def with_receives(ref: OpRef, tensor: Any, earlier: Iterable[PendingOp]) -> Flaw | None:
    """Where the host waits for its receives, `async_ops.watch` finds this fault."""
    if not ref.signature.traits.runs_ahead or tensor.numel() == 1:  # as in a handshake
        return None
    span = Span(tensor)
    for op in earlier:
        if op.fields["kind"] == "recv" and op.ref is not ref and not op.is_dropped:
            overlaps = any(not b.is_freed and b.span.surely_overlaps(span) for b in op.buffers)
            if overlaps and not op.device_has_finished():
                return Flaw("same_buffer", other=op.ref.stack)
    return None
