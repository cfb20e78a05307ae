"""What a rank asks of its device."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Kind = Literal["all_reduce", "reduce", "reduce_scatter", "all_gather", "broadcast", "send", "recv"]


class Span(NamedTuple):
    """Bytes of one of a rank's buffers."""

    buffer: int
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size

    def overlaps(self, other: Span) -> bool:
        shared = min(self.end, other.end) - max(self.start, other.start)
        return self.buffer == other.buffer and shared > 0


class Contents(NamedTuple):
    span: Span
    data: bytearray

    def update(self, write: Contents) -> None:
        """Take on whatever part of a write falls within this span."""
        if self.span.overlaps(write.span):
            ours, theirs = self.span, write.span
            start, end = max(ours.start, theirs.start), min(ours.end, theirs.end)
            written = write.data[start - theirs.start : end - theirs.start]
            self.data[start - ours.start : end - ours.start] = written


class Reduction(NamedTuple):
    op: str  # sum, avg, product, min, max or premul_sum
    dtype: str  # as torch spells it
    factor: float = 1.0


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

    def read(self) -> bytes:
        return b"".join(source.data for source in self.sources)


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
