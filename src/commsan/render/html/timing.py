"""Lays out a run's step times, who waited in which steps, and each rank's average step.

Positions are percentages, so that the pictures stretch to any width while their text does not.
"""

import math
from collections.abc import Collection, Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from commsan.model.finding import Finding
from commsan.model.ranks import name_ranks
from commsan.model.report import Report
from commsan.model.timing import RankTiming, Timing
from commsan.model.words import duration
from commsan.render import phrases
from commsan.render.html.chart import Axis
from commsan.render.html.standings import warned_ranks

T = TypeVar("T")

SHADES = 10
MOST_COLUMNS, MOST_ROWS = 512, 128
_TALLEST_ROW, _LABEL, _HEIGHT = 26, 15, 400  # pixels
_MOST_MARKS = 3
_MARK_ROOM = 40  # per cent of the width that a mark's label needs on a phone
_LONGEST_S = 1e9
_FULL_SCALES = (0.2, 0.5, 1.0)  # a small share of waiting must still show its differences


class Column(NamedTuple):
    """Some neighbouring entries of a `Timing`."""

    entries: range
    left: float
    right: float


class Mark(NamedTuple):
    """The step of a finding."""

    x: float
    finding: Finding
    tier: int  # labels that would meet are set one above the other


class Row(NamedTuple):
    """One rank or several. `parts` are the widths of its work, waiting and transfer."""

    label: str  # empty where there is no room
    is_slow: bool
    parts: tuple[float, ...]
    work: str
    title: str


class StepChart(NamedTuple):
    """Step time over the run."""

    path: str  # SVG
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[Mark]
    steps_per_column: int
    shows_peaks: bool  # a column has several entries, and shows the longest


class Waiting(NamedTuple):
    """The heat map, and beside it the average steps."""

    rows: list[Row]
    row_height: int
    shades: dict[int, str]  # an SVG path for each shade, one unit high for each row
    full_scale: float  # the share of time that the strongest shade stands for
    has_slow: bool
    has_gaps: bool
    has_transfer: bool
    ranks_per_row: int


class TimingView(NamedTuple):
    """`waiting` is None where no rank's could be timed."""

    chart: StepChart
    waiting: Waiting | None


def timing_view(report: Report) -> TimingView | None:
    timing = report.timing
    if timing is None or not (timing.steps and timing.step_s):
        return None
    last = timing.steps[: len(timing.step_s)][-1]
    x = Axis(timing.first_step - 0.5, max(last, timing.first_step) + 0.5, 0, 100, digits=2)
    ends = [timing.first_step - 1, *timing.steps]
    columns = [
        Column(range(e[0], e[-1] + 1), *(x.position(ends[i] + 0.5) for i in (e[0], e[-1] + 1)))
        for e in _split(range(min(len(timing.steps), len(timing.step_s))), MOST_COLUMNS)
    ]
    findings = [each for each in phrases.by_importance(report) if not each.suppressed]
    slow = warned_ranks(each for each in findings if each.cause == "process.slow")
    return TimingView(_chart(timing, columns, x, findings), _waiting(timing, columns, slow))


def _split(items: Sequence[T], most: int) -> list[Sequence[T]]:
    size = math.ceil(len(items) / most) or 1
    return [items[start : start + size] for start in range(0, len(items), size)]


def _seconds(value: float | None) -> float:
    return min(value, _LONGEST_S) if value and value > 0 else 0.0


def _chart(
    timing: Timing, columns: Sequence[Column], x: Axis, findings: Sequence[Finding]
) -> StepChart:
    peaks = [_seconds(max(timing.step_s[index] for index in each.entries)) for each in columns]
    y = Axis(0, max(*peaks, 1e-6) * 1.06, 100, 0)
    stairs = (f"V{y.position(s)}H{each.right}" for s, each in zip(peaks, columns, strict=True))
    scale, unit = (1, "s") if y.high >= 0.1 else (1000, "ms")
    most_ticks = 5 if x.high < 10_000 else 3  # their labels must fit a phone
    return StepChart(
        path=f"M0 {y.position(peaks[0])}{''.join(stairs)}",
        x_ticks=[(x.position(tick), f"{tick:,.0f}") for tick in x.ticks(1, most_ticks)],
        y_ticks=[(y.position(tick), f"{tick * scale:,g} {unit}") for tick in y.ticks(0, most=5)],
        marks=_marks(findings, x),
        steps_per_column=round((x.high - x.low) / len(columns)),
        shows_peaks=len(columns[0].entries) > 1,
    )


def _marks(findings: Sequence[Finding], x: Axis) -> list[Mark]:
    """The step in which a job failed never ended, so it is marked at the end of the axis."""
    marks: list[Mark] = []
    for finding in findings:
        if finding.step is not None and x.low <= finding.step <= x.high + 1:
            at = x.position(min(finding.step, x.high))
            near = (each.tier for each in marks if abs(at - each.x) < _MARK_ROOM)
            marks.append(Mark(at, finding, max(near, default=-1) + 1))
    return marks[:_MOST_MARKS]


def _waiting(timing: Timing, columns: Sequence[Column], slow: Collection[int]) -> Waiting | None:
    rows = [_joined(some) for some in _split([r for r in timing.ranks if r.ranks], MOST_ROWS)]
    if timing.source == "launch" or all(row.waiting_s is None for row in rows):
        return None
    shares = [[_share(row, column) for column in columns] for row in rows]
    most = max(share or 0 for row in shares for share in row)
    full_scale = next(scale for scale in _FULL_SCALES if most <= scale)
    height = min(_HEIGHT // len(rows), _TALLEST_ROW)
    is_slow = [any(rank in slow for rank in row.ranks) for row in rows]
    labelled = _labelled(is_slow, math.ceil(_LABEL / height))
    longest = max(sum(_parts(row)) for row in rows) or 1
    return Waiting(
        rows=[
            Row(
                label=_label(row) if index in labelled else "",
                is_slow=is_slow[index],
                parts=tuple(round(100 * part / longest, 1) for part in _parts(row)),
                work=duration(_seconds(row.work_s)),
                title=_title(row),
            )
            for index, row in enumerate(rows)
        ],
        row_height=height,
        shades=_shades(shares, columns, full_scale),
        full_scale=full_scale,
        has_slow=any(is_slow),
        has_gaps=any(None in row for row in shares),
        has_transfer=any(row.transfer_s is not None for row in rows),
        ranks_per_row=max(len(row.ranks) for row in rows),
    )


def _joined(rows: Sequence[RankTiming]) -> RankTiming:
    """The one that waits least stands for all, as an average would hide one slow rank."""
    least = min(rows, key=lambda row: (row.waiting_s is None, sum(_parts(row)[1:])))
    return replace(least, ranks=tuple(rank for row in rows for rank in row.ranks))


def _share(row: RankTiming, column: Column) -> float | None:
    entries = row.blocked[column.entries.start : column.entries.stop]
    known = [min(_seconds(share), 1) for share in entries if share is not None]
    return fmean(known) if known else None


def _shades(
    shares: Sequence[Sequence[float | None]], columns: Sequence[Column], full_scale: float
) -> dict[int, str]:
    paths: dict[int, list[str]] = {}
    for y, row in enumerate(shares):
        shades = (None if s is None else min(int(s / full_scale * SHADES), SHADES - 1) for s in row)
        for shade, cells in groupby(zip(shades, columns, strict=True), key=lambda cell: cell[0]):
            run = [column for _, column in cells]
            if shade is not None:
                left, right = run[0].left, run[-1].right
                paths.setdefault(shade, []).append(f"M{left} {y}H{right}v1H{left}")
    return {shade: "".join(parts) for shade, parts in sorted(paths.items())}


def _labelled(is_slow: Sequence[bool], rows_per_label: int) -> set[int]:
    """Return the rows whose labels fit, preferring the slow ones."""
    spacing = 1 if rows_per_label == 1 else 1 << rows_per_label.bit_length()
    slow = [index for index, each in enumerate(is_slow) if each]
    chosen: set[int] = set()
    for index in (*slow, *range(0, len(is_slow), spacing)):
        if all(abs(index - other) >= rows_per_label for other in chosen):
            chosen.add(index)
    return chosen


def _parts(row: RankTiming) -> tuple[float, ...]:
    """Where waiting was not seen, the whole step has counted as work."""
    parts = row.work_s, row.waiting_s, row.transfer_s
    return () if row.waiting_s is None else tuple(map(_seconds, parts))


def _label(row: RankTiming) -> str:
    first, last = min(row.ranks), max(row.ranks)
    return f"rank {first}" if first == last else f"{first}-{last}"


def _title(row: RankTiming) -> str:
    parts = {"own work": row.work_s, "waiting": row.waiting_s, "transfer": row.transfer_s}
    known = (f"{name} {duration(_seconds(s))}" for name, s in parts.items() if s is not None)
    times = "waiting not seen" if row.waiting_s is None else ", ".join(known)
    return f"{name_ranks(row.ranks)}: {times}"
