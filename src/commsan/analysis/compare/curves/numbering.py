"""Two ways of logging may number the same step differently: Lightning's loggers count from 0."""

from collections.abc import Iterator
from dataclasses import replace

from commsan.analysis.compare.curves.first_difference import (
    SETTLED,
    Comparison,
    Tolerance,
    compare_axes,
)
from commsan.analysis.compare.curves.points import Axis


def lined_up(pairs: list[tuple[Axis, Axis]], tolerance: Tolerance) -> Iterator[Comparison]:
    """Compare each pair. If the first needs its steps shifted by one, so do the others."""
    offset: int | None = None
    for a, b in pairs:
        may_shift = a.series.from_tracker != b.series.from_tracker or (
            a.series.counts_calls != b.series.counts_calls
        )
        if offset is None:
            offset = _offset(a, b) if may_shift else 0
        yield compare_axes(a, replace(b, offset=offset * may_shift), tolerance)


def _offset(a: Axis, b: Axis) -> int:
    """Shift only where that makes the first steps equal, as chance would not."""
    for offset in (0, 1, -1):
        found = compare_axes(a, replace(b, offset=offset), Tolerance())
        # `before` ends with the first difference.
        if len(found.before) - bool(found.first) >= SETTLED:
            return offset
    return 0
