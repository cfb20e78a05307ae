"""Whether one run's steps take longer than another's, for good.

Times are paired step by step, and judged by medians and counts, so that warm-up, checkpoints,
evaluation and noise, which make some steps slow and leave the rest alone, do not count.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import median, quantiles
from typing import NamedTuple

from commsan.analysis.compare.curves.points import Axis, common_axes
from commsan.analysis.compare.curves.thinning import MAX_POINTS
from commsan.model.curves import CLOCK, STEP_TIME, THROUGHPUT, TIMINGS, TrainingRun
from commsan.model.report import Curve

LEAST_RATIO = 1.1  # the same job on other nodes is often a few percent slower
FEWEST = 10  # pairs of times

_WARM_UP = 2  # pairs
_LEAST_SHARE = 0.15  # of the pairs; a shorter slow end may be a passing disturbance
_LEAST_SIGMAS = 3
_MOST_PAIRS = 20_000
_CLOCK_TICKS = 20  # in one interval, so that a clock that shows whole seconds errs by 5% at most


class _Interval(NamedTuple):
    """The steps after `start`, up to `end`, and the time that each took."""

    start: int
    end: int
    time: float


class Pair(NamedTuple):
    """The time for a step in each run, at about one step."""

    step: int
    a: float
    b: float


class Slowdown(NamedTuple):
    """The steps from which one run stays slower, and the medians there."""

    slow: Axis
    fast: Axis
    first_step: int
    last_step: int
    from_start: bool
    slow_time: float
    fast_time: float
    slower_pairs: int
    pairs: int


class Speed(NamedTuple):
    """Two runs' times, past the warm-up."""

    a: Axis
    b: Axis
    pairs: list[Pair]

    @property
    def slowdown(self) -> Slowdown | None:
        swapped = [Pair(step, b, a) for step, a, b in self.pairs]
        return _slowdown(self.a, self.b, self.pairs) or _slowdown(self.b, self.a, swapped)

    def as_logged(self, time: float) -> float:
        return 1 / time if self.a.series.metric == THROUGHPUT else time

    def curves(self) -> list[Curve]:
        kept = self.pairs[:: math.ceil(len(self.pairs) / MAX_POINTS)]
        steps, ours, theirs = zip(*kept, strict=True)
        metric = THROUGHPUT if self.a.series.metric == THROUGHPUT else STEP_TIME
        return [
            Curve(
                run=axis.run.name,
                metric=metric,
                steps=steps,
                values=tuple(map(self.as_logged, times)),
            )
            for axis, times in ((self.a, ours), (self.b, theirs))
        ]


def compare_speed(a: TrainingRun, b: TrainingRun) -> Speed | None:
    """Use the best measure that both runs have often enough, or return None."""
    for metric in TIMINGS:
        if axes := common_axes(a, b, metric):
            pairs = _spread(_paired(*axes))[_WARM_UP:]
            if len(pairs) >= FEWEST and not _is_a_total(pairs):
                return Speed(*axes, pairs)
    return None


def _spread(pairs: Iterator[Pair]) -> list[Pair]:
    """Keep a bounded number, as medians of neighbours: a stride could fall on each checkpoint."""
    kept: list[Pair] = []
    group: list[Pair] = []
    size = 1
    for pair in pairs:
        group.append(pair)
        if len(group) == size:
            kept.append(_middle(group))
            group = []
        if len(kept) == _MOST_PAIRS:
            kept = [_middle(kept[at : at + 5]) for at in range(0, _MOST_PAIRS, 5)]
            size *= 5
    return kept


def _middle(pairs: list[Pair]) -> Pair:
    if len(pairs) == 1:
        return pairs[0]
    return Pair(pairs[0].step, median(p.a for p in pairs), median(p.b for p in pairs))


def _is_a_total(pairs: list[Pair]) -> bool:
    """A script may print the time since its start under the name of a step's."""
    return all(later.a > earlier.a and later.b > earlier.b for earlier, later in pairwise(pairs))


def _intervals(axis: Axis) -> Iterator[_Interval]:
    if axis.series.metric == CLOCK:
        yield from _clock_intervals(axis)
        return
    start = axis.span.first - 1
    for step, samples in axis.points():
        # Zero is a timer that was off.
        if values := [each.value for each in samples if 1e-30 < each.value < 1e30]:
            value = median(values)
            yield _Interval(start, step, 1 / value if axis.series.metric == THROUGHPUT else value)
        start = step


def _clock_intervals(axis: Axis) -> Iterator[_Interval]:
    # At least a second, as a buffer may give several steps one time.
    shortest = _CLOCK_TICKS if axis.series.precision.decimals <= 0 else 1
    start, began, latest = 0, math.inf, math.inf
    for step, samples in axis.points():
        now = max(each.value for each in samples)
        if now < latest:  # the first, or the clock started again
            start, began = step, now
        elif now - began >= shortest:
            yield _Interval(start, step, (now - began) / (step - start))
            start, began = step, now
        latest = now


def _paired(a: Axis, b: Axis) -> Iterator[Pair]:
    """Pair the times over the longer of the runs' intervals, so that both hold the same pauses."""
    runs = _intervals(a), _intervals(b)
    ours, theirs = (next(run, None) for run in runs)
    steps, totals = 0, [0.0, 0.0]
    ended = [False, False]
    while ours and theirs:
        end = min(ours.end, theirs.end)
        if (shared := end - max(ours.start, theirs.start)) > 0:
            steps += shared
            totals = [totals[0] + shared * ours.time, totals[1] + shared * theirs.time]
        ended = [ended[0] or ours.end == end, ended[1] or theirs.end == end]
        if all(ended) and steps:
            yield Pair(end, totals[0] / steps, totals[1] / steps)
            steps, totals, ended = 0, [0.0, 0.0], [False, False]
        ours = next(runs[0], None) if ours.end == end else ours
        theirs = next(runs[1], None) if theirs.end == end else theirs


def _slowdown(fast: Axis, slow: Axis, pairs: list[Pair]) -> Slowdown | None:
    """`b` in each pair is the time of the run that may be slow."""
    ratios = [pair.b / pair.a for pair in pairs]
    onset = _onset(ratios, LEAST_RATIO)
    onset = _onset(ratios, max(median(ratios[onset:]), LEAST_RATIO))
    tail = pairs[onset:]
    if len(tail) < max(FEWEST, _LEAST_SHARE * len(pairs)):
        return None
    ours, theirs = quantiles([p.a for p in tail]), quantiles([p.b for p in tail])
    slower = sum(ratio > 1 for ratio in ratios[onset:])
    if (
        # The quickest quarter of the steps too: pauses in most intervals would move the median.
        min(theirs[0] / ours[0], theirs[1] / ours[1], median(ratios[onset:])) < LEAST_RATIO
        or 2 * slower - len(tail) < _LEAST_SIGMAS * math.sqrt(len(tail))
        or 4 * slower < 3 * len(tail)
        # A long warm-up has ended by then.
        or median(ratios[-max(FEWEST // 2, len(tail) // 10) :]) < math.sqrt(LEAST_RATIO)
    ):
        return None
    from_start = onset <= max(_WARM_UP, len(pairs) // 50)
    span = tail[0].step, tail[-1].step
    return Slowdown(slow, fast, *span, from_start, theirs[1], ours[1], slower, len(tail))


def _onset(ratios: Sequence[float], slowed: float) -> int:
    """Return the index from which the most ratios, on balance, are nearer to `slowed` than to 1."""
    middle = math.sqrt(slowed)
    votes = list(accumulate(1 if ratio > middle else -1 for ratio in reversed(ratios)))
    return len(ratios) - 1 - votes.index(max(votes))
