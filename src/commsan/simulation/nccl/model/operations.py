"""What a rank asks of its device."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Kind = Literal["all_reduce", "reduce", "reduce_scatter", "all_gather", "broadcast", "send", "recv"]
LAUNCH_QUEUE_DEPTH = 1024
REDUCE_OPS = frozenset(("sum", "avg", "premul_sum", "product", "min", "max"))
REDUCE_DTYPES = frozenset(
    (
        *("bool", "uint8", "int8", "int32", "int64"),
        *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
    )
)


class Span(NamedTuple):
    """Bytes of one of a rank's buffers."""

    buffer: int
    start: int
    size: int
    is_large: bool = False  # only its size counts: its bytes are never read or written

    @property
    def end(self) -> int:
        return self.start + self.size

    def overlaps(self, other: Span) -> bool:
        shared = min(self.end, other.end) - max(self.start, other.start)
        return self.buffer == other.buffer and shared > 0


@dataclass
class Contents:
    span: Span
    data: bytearray  # empty if the span is large
    is_made_up: bool = False

    def update(self, write: Contents) -> None:
        """Take on whatever part of a write falls within this span."""
        ours, theirs = self.span, write.span
        if ours.overlaps(theirs) and not ours.is_large:
            start, end = max(ours.start, theirs.start), min(ours.end, theirs.end)
            written = write.data[start - theirs.start : end - theirs.start]
            self.data[start - ours.start : end - ours.start] = written
            self.is_made_up = write.is_made_up or (self.is_made_up and end - start < ours.size)


class Payload(NamedTuple):
    """What passes between devices."""

    data: bytes | None = b""  # None if any of it came from a large span
    is_made_up: bool = False

    @classmethod
    def joining(cls, parts: Sequence[Payload]) -> Payload:
        known = [part.data for part in parts if part.data is not None]
        if len(known) < len(parts):
            return UNKNOWN
        return cls(b"".join(known), any(part.is_made_up for part in parts))


UNKNOWN = Payload(None, is_made_up=True)


class Reduction(NamedTuple):
    op: str
    dtype: str  # as torch spells it
    factor: float | None = 1.0  # None if it is not known


@dataclass
class Primitive:
    """One call of NCCL's own API. Its sources are read, and its targets filled, end to end."""

    kind: Kind
    sources: list[Contents] = field(default_factory=list)
    targets: list[Span] = field(default_factory=list)
    peer: int | None = None  # or the root, as a rank of the communicator
    reduction: Reduction | None = None

    @property
    def size(self) -> int:
        spans = [source.span for source in self.sources] or self.targets
        return sum(span.size for span in spans)

    def read(self) -> Payload:
        if any(source.span.is_large for source in self.sources):
            return UNKNOWN
        data = b"".join(source.data for source in self.sources)
        return Payload(data, any(source.is_made_up for source in self.sources))


class Membership(NamedTuple):
    """A rank's place in a communicator, whose key is the same on all of its members."""

    key: Hashable
    rank: int
    size: int


@dataclass
class Launch:
    """Primitives that start together on a communicator's stream, as one kernel does."""

    number: int
    member: Membership
    primitives: list[Primitive]
    stream: str = "default"  # the caller's current stream, whose earlier work comes first
    is_async: bool = True  # otherwise later work on that stream comes after it
