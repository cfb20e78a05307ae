"""The first step at which two curves differ."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from commsan.analysis.compare.curves.points import Axis, Point, Sample, Span

NEAR = 20  # steps on each side of the first difference that a report keeps exactly

SETTLED = 5  # shared steps in a row that must agree for a difference to be over
MOST_STRETCHES = 1000

_FLOAT32_ROUNDING = 2.0**-24
_FEWEST_ROUNDED_DIGITS = 3  # "2.5" is more likely exact than rounded
_FLOAT32_ERROR = 1e-6
_MOST_WINDOW_POINTS = 200_000
_NO_STEPS = Span(0, 0)


class Tolerance(NamedTuple):
    """Two values agree within `atol`, plus `rtol` times the larger of them."""

    rtol: float = 0.0
    atol: float = 0.0

    @property
    def is_exact(self) -> bool:
        return not (self.rtol or self.atol)

    def allowed(self, larger: float) -> float:
        return self.atol + self.rtol * larger


class Difference(NamedTuple):
    """Two runs' values at one step, which do not agree."""

    a: Sample
    b: Sample
    since: int | None = None  # the values are means of the steps after this one
    ranks: tuple[int, ...] = ()  # those whose values differ, where others' agree

    @property
    def relative(self) -> float:
        a, b = self.a.value, self.b.value
        return abs(a - b) / max(abs(a), abs(b)) if math.isfinite(a - b) and a != b else math.inf


@dataclass
class Stretch:
    """Steps that differ, with too few equal ones between them to call the difference over."""

    first: Difference
    last: Difference
    differing: int = 0
    b_higher: int = 0
    equal_after: int = 0

    @property
    def is_over(self) -> bool:
        return self.equal_after >= SETTLED


@dataclass
class Comparison:
    """One metric of two runs, over the steps that both logged."""

    a: Axis
    b: Axis
    excused_until: int = -1  # differences up to this step are blips, which are reported apart
    shared: int = 0
    span: Span = _NO_STEPS
    differing: int = 0
    first: Difference | None = None
    widest: Difference | None = None
    last_differing: int | None = None
    last_equal: int | None = None  # before `first`
    both_non_finite: Sample | None = None  # from which on, to the end
    stretches: list[Stretch] = field(default_factory=list)  # past the limit, the last takes all
    # The shared steps around `first`.
    before: deque[int] = field(default_factory=lambda: deque(maxlen=NEAR + 1))
    after: list[int] = field(default_factory=list)

    @property
    def first_step(self) -> int | None:
        return self.first.a.step if self.first else None

    def note(self, step: int, difference: Difference | None) -> None:
        difference = difference if step > self.excused_until else None
        self.span = Span(self.span.first if self.shared else step, step)
        self.shared += 1
        if self.first is None:
            self.before.append(step)
        elif len(self.after) < NEAR:
            self.after.append(step)
        if difference is None:
            self.last_equal = self.last_equal if self.first else step
            if self.stretches:
                self.stretches[-1].equal_after += 1
            return
        if not self.stretches or (
            self.stretches[-1].is_over and len(self.stretches) < MOST_STRETCHES
        ):
            self.stretches.append(Stretch(difference, difference))
        stretch = self.stretches[-1]
        stretch.last, stretch.equal_after = difference, 0
        stretch.differing += 1
        stretch.b_higher += difference.b.value > difference.a.value
        self.differing += 1
        self.first = self.first or difference
        self.last_differing = step
        if self.widest is None or difference.relative > self.widest.relative:
            self.widest = difference


class _Window:
    """One run's points since the last step that both runs logged."""

    def __init__(self, axis: Axis) -> None:
        self._points = axis.points()
        self._interval = axis.interval
        self._end: int | None = None
        self.starts: list[int] = []  # each value is the mean of the steps after its start
        self.totals: list[float] = []
        self.point: Point | None = None
        self.advance()

    def advance(self) -> None:
        self.point = next(self._points, None)
        if self.point:
            step = self.point.step
            start = max(step - self._interval, 0) if self._end is None else self._end
            self.starts.append(start)
            self.totals.append(self.point.samples[0].value * (step - start))
            self._end = step
            if len(self.starts) > _MOST_WINDOW_POINTS:
                half = _MOST_WINDOW_POINTS // 2
                del self.starts[:half], self.totals[:half]

    def close(self) -> None:
        self.starts.clear()
        self.totals.clear()
        self.advance()

    def mean_after(self, start: int, sample: Sample) -> Sample:
        total = sum(self.totals[bisect_left(self.starts, start) :])
        return sample._replace(value=total / (sample.step - start))


def compare_axes(a: Axis, b: Axis, tolerance: Tolerance, excused_until: int = -1) -> Comparison:
    result, matcher = Comparison(a, b, excused_until), _Matcher(a, b, tolerance)
    doubtful: Difference | None = None
    for ours, theirs, x, y in _shared_steps(a, b):
        difference = matcher.of_points(x, y)
        if difference and (a.series.averaged or b.series.averaged):
            if ours.starts[-1] != theirs.starts[-1]:
                starts = [s for s in set(ours.starts).intersection(theirs.starts) if s < x.step]
                if not starts:
                    continue
                since = min(starts)
                mean_a = ours.mean_after(since, x.samples[0])
                mean_b = theirs.mean_after(since, y.samples[0])
                agree = matcher.agree(mean_a.value, mean_b.value, computed=True)
                difference = None if agree else Difference(mean_a, mean_b, since)
            # The first mean after a restart covers fewer steps. Only the next one can tell.
            if difference and not doubtful and matcher.may_be_partial(x.step, ours, theirs):
                doubtful = difference
                continue
        if doubtful:
            result.note(doubtful.a.step, doubtful if difference else None)
            doubtful = None
        result.note(x.step, difference)
        finite = any(math.isfinite(sample.value) for sample in (x.samples[0], y.samples[0]))
        result.both_non_finite = None if finite else result.both_non_finite or y.samples[0]
    if doubtful:
        result.note(doubtful.a.step, doubtful._replace(since=doubtful.a.step - a.interval))
    return result


def _shared_steps(a: Axis, b: Axis) -> Iterator[tuple[_Window, _Window, Point, Point]]:
    ours, theirs = _Window(a), _Window(b)
    while ours.point and theirs.point:
        if ours.point.step == theirs.point.step:
            yield ours, theirs, ours.point, theirs.point
            ours.close()
            theirs.close()
        else:
            (ours if ours.point.step < theirs.point.step else theirs).advance()


class _Matcher:
    """Decides whether values agree, given the tolerance and the digits that were printed."""

    def __init__(self, a: Axis, b: Axis, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self._precisions = (a.series.precision, b.series.precision)
        self._rounding = _FLOAT32_ROUNDING * (a.series.float32 != b.series.float32)
        self._restarts = {
            step * axis.scale + axis.offset for axis in (a, b) for step in axis.series.resumed_at
        }
        self._restarts.update(axis.span.first for axis in (a, b) if axis.span.first > axis.interval)

    def may_be_partial(self, step: int, *windows: _Window) -> bool:
        return step in self._restarts and any(step - window.starts[-1] > 1 for window in windows)

    def of_points(self, x: Point, y: Point) -> Difference | None:
        """Each value of the run that logged fewer must be among the other's.

        Ranks print in any order, and one log may hold more of them than the other.
        """
        if len(x.samples) == len(y.samples) == 1:
            a, b = x.samples[0], y.samples[0]
            return None if self.agree(a.value, b.value) else Difference(a, b)
        ours, theirs = (deque(sorted(point.samples, key=_ascending)) for point in (x, y))
        only_ours: list[Sample] = []
        only_theirs: list[Sample] = []
        while ours and theirs:
            if self.agree(ours[0].value, theirs[0].value):
                del ours[0], theirs[0]
            elif _ascending(ours[0]) < _ascending(theirs[0]):
                only_ours.append(ours.popleft())
            else:
                only_theirs.append(theirs.popleft())
        only_ours.extend(ours)
        only_theirs.extend(theirs)
        if not (only_ours and only_theirs):
            return None
        by_rank = {sample.rank: sample for sample in only_theirs}
        twins = [
            (a, by_rank[a.rank]) for a in only_ours if a.rank is not None and a.rank in by_rank
        ]
        some_agree = len(only_ours) < len(x.samples)
        ranks = tuple(a.rank for a, _ in twins if a.rank is not None and some_agree)
        a, b = twins[0] if twins else (only_ours[0], only_theirs[0])
        return Difference(a, b, ranks=ranks)

    def agree(self, a: float, b: float, computed: bool = False) -> bool:
        if a == b:
            return True
        if not (math.isfinite(a) and math.isfinite(b)):
            return math.isfinite(a) == math.isfinite(b)
        size = max(abs(a), abs(b))
        ours, theirs = (precision.resolution(size) for precision in self._precisions)
        allowed = self._tolerance.allowed(size) + self._rounding * size
        if computed:
            allowed += (ours + theirs) / 2 + _FLOAT32_ERROR * size
        elif ours != theirs and min(p.digits for p in self._precisions) >= _FEWEST_ROUNDED_DIGITS:
            allowed += max(ours, theirs) / 2  # one run printed more digits than the other
        return abs(a - b) <= allowed * (1 + 1e-9)


def _ascending(sample: Sample) -> float:
    return sample.value if math.isfinite(sample.value) else math.inf
