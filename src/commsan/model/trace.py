"""A recording as rows of slices in time, ready to be drawn. Times are whole microseconds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from commsan.model.report import Report

Category = Literal["step", "call", "wait", "stack", "mark"]


class Slice(Struct, gc=False):
    """A stretch of time. A call lasts at least a microsecond, or no arrow could lie within it."""

    category: Category
    name: str
    start: int
    end: int
    details: Mapping[str, str | int] = {}
    sends: int = 0  # the number of the arrow that leaves at its start
    receives: int = 0  # the number of the arrow that arrives in its last microsecond


class Row(NamedTuple):
    """Slices in the order of time, none of which overlap. A mark may lie within one."""

    name: str
    slices: list[Slice]


class RankRows(NamedTuple):
    number: int  # the rank, but for those of a second world, which follow the first's
    name: str
    rows: Sequence[Row]


class Trace(NamedTuple):
    """`ranks` is drawn as it is consumed, so that only one rank's slices are in memory."""

    report: Report
    ranks: Iterable[RankRows]
    began_ns: int  # the time of day at 0, by the first host's clock
