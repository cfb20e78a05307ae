"""Lays out the curves of one metric."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from commsan.model.report import Curve
from commsan.render.curves import difference_table, first_difference

LEFT, RIGHT, TOP, BOTTOM = 60, 628, 26, 236
_BUCKETS = 400
_LARGEST = 1e300  # the span between two values must still be a float


class Point(NamedTuple):
    """A logged value, or None for NaN and infinity."""

    step: int
    value: float | None


class Line(NamedTuple):
    """One run's curve, as an SVG path."""

    run: str
    path: str
    non_finite: list[float]  # where along the axis the run logged NaN or infinity


class Chart(NamedTuple):
    """The curves and axes of one metric, in SVG coordinates."""

    metric: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    parting_step: int | None
    parting_x: float
    table: list[list[str]]


class Axis(NamedTuple):
    """Maps values from `low` to `high` onto coordinates from `start` to `end`."""

    low: float
    high: float
    start: int
    end: int
    digits: int = 1

    def position(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(self.start + share * (self.end - self.start), self.digits)

    def ticks(self, finest: float, most: int = 6) -> list[float]:
        rough = max((self.high - self.low) / most, finest)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
        first, last = math.ceil(self.low / step), math.floor(self.high / step)
        return [index * step for index in range(first, last + 1)] or [self.low]


def chart(runs: Sequence[Curve]) -> Chart:
    points = [_thinned(run) for run in runs[:2]]
    parting = first_difference(runs)
    steps = [step for line in points for step, _ in line] + ([] if parting is None else [parting])
    values = [value for line in points for _, value in line if value is not None] or [0.0]
    x = Axis(min(steps), max(steps), LEFT, RIGHT)
    y = Axis(min(values), max(values), BOTTOM - 8, TOP + 8)
    finest = max(abs(y.low), abs(y.high), 1e-30) * 1e-5
    return Chart(
        metric=runs[0].metric,
        lines=[_line(run.run, line, x, y) for run, line in zip(runs, points, strict=False)],
        x_ticks=[(x.position(tick), f"{tick:,.0f}") for tick in x.ticks(1)],
        y_ticks=[(y.position(tick), f"{tick:g}") for tick in y.ticks(finest)],
        parting_step=parting,
        parting_x=x.position(parting or 0),
        table=difference_table(runs, context=3),
    )


def _thinned(run: Curve) -> list[Point]:
    """Keep the extremes of each bucket of a long run, so that no spike is lost."""
    points = [
        Point(step, value if value is not None and abs(value) < _LARGEST else None)
        for step, value in zip(run.steps, run.values, strict=False)
    ]
    size = math.ceil(len(points) / _BUCKETS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), size):
        bucket = points[start : start + size]
        finite = sorted((p for p in bucket if p.value is not None), key=lambda p: p.value or 0)
        kept.update(finite[:1], finite[-1:], [p for p in bucket if p.value is None][:1])
    return sorted(kept, key=lambda point: point.step)


def _line(run: str, points: Sequence[Point], x: Axis, y: Axis) -> Line:
    path, joined = [], False
    for step, value in points:
        if value is not None:  # "h0" makes a lone point visible
            at = f"{x.position(step)} {y.position(value)}"
            path.append(f"L{at}" if joined else f"M{at}h0")
        joined = value is not None
    marks = {x.position(step) // 12: x.position(step) for step, v in reversed(points) if v is None}
    return Line(run, "".join(path), sorted(marks.values()))
