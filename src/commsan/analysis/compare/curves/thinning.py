"""A curve small enough for a report."""

import math
from collections import deque

from commsan.analysis.compare.curves.first_difference import NEAR, Comparison
from commsan.analysis.compare.curves.points import Axis, Point
from commsan.model.report import Curve

MAX_POINTS = 500  # besides those around the first difference


def thinned(axis: Axis, comparison: Comparison) -> Curve:
    """Keep evenly spaced points, the ends, and every point near the first difference."""
    first = comparison.first_step
    shared = {*comparison.before, *comparison.after} if comparison.first else set()
    spaced: list[Point] = []
    near: list[Point] = []
    latest: deque[Point] = deque(maxlen=NEAR + 1)
    stride, since_first = 1, 0
    for index, point in enumerate(axis.points()):
        latest.append(point)
        if index % stride == 0:
            spaced.append(point)
            if len(spaced) > MAX_POINTS:
                spaced, stride = spaced[::2], 2 * stride
        since_first += first is not None and point.step >= first
        if since_first == 1:
            near += latest
        elif 1 < since_first <= NEAR + 1 or point.step in shared:
            near.append(point)
    kept = {point.step: _value(point) for point in (*spaced, *near, latest[-1])}
    steps = sorted(kept)
    return Curve(
        run=axis.run.name,
        metric=axis.series.metric,
        steps=tuple(steps),
        values=tuple(kept[step] for step in steps),
        parting_step=first,
    )


def _value(point: Point) -> float | None:
    own = [sample.value for sample in point.samples]
    value = own[0] if len(set(own)) == 1 else sum(own) / len(own)
    return value if math.isfinite(value) else None
