"""A job whose steps have taken longer from some step on."""

from itertools import accumulate
from math import log, sqrt
from statistics import fmean, median, variance

from commsan.analysis.slowness.cause import Cause
from commsan.analysis.slowness.history import StepHistory
from commsan.analysis.slowness.rounds import LEAST_STEPS

_LEAST_RATIO, _LEAST_GAP = 1.25, 1.1
_LEAST_ENTRIES = 3
_SIGMAS = 5.0  # the best of many splits is taken, so chance alone comes to three or four


def ordinary_steps(history: StepHistory) -> list[float]:
    pairs = zip(history.means("took"), history.means("paused"), strict=True)
    return [max(took - paused, 1e-9) for took, paused in pairs]


def slowed(history: StepHistory, sees_waits: bool) -> tuple[Cause, int] | None:
    """Return the cause, and the first entry of the history that is wholly slow."""
    times = ordinary_steps(history)
    least = max(-(-LEAST_STEPS // history.stride), _LEAST_ENTRIES)
    splits = range(least + 1, len(times) - least + 1)  # the first entry has the warm-up
    if not splits:
        return None
    sums = [0.0, 0.0, *accumulate(map(log, times[1:]))]

    def contrast(at: int) -> float:
        early, late = at - 1, len(times) - at
        return ((sums[-1] - sums[at]) / late - sums[at] / early) * sqrt(early * late)

    split = max(splits, key=contrast)
    before, after = sorted(times[1:split]), sorted(times[split:])
    then, now = median(before), median(after)
    is_apart = after[len(after) // 4] >= _LEAST_GAP * before[-1 - len(before) // 4]
    has_lasted = median(times[-least:]) - then >= (now - then) / 2
    if now < _LEAST_RATIO * then or not is_apart or not has_lasted:
        return None
    sides = [list(map(log, side)) for side in (before, after)]
    error = sqrt(sum(variance(side) / len(side) for side in sides))
    if fmean(sides[1]) - fmean(sides[0]) < _SIGMAS * error:
        return None
    early, late = slice(1, split), slice(split + (history.stride > 1), None)

    def growth(rank: int, field: str) -> float:
        return history.per_step(rank, field, late) - history.per_step(rank, field, early)

    grown = {r: growth(r, "took") - growth(r, "blocked") for r in history.paces if sees_waits}
    most = max(grown.values(), default=0.0)
    is_work = most >= (now - then) / 4
    ranks = tuple(rank for rank, more in grown.items() if is_work and more >= most / 2)
    starved = max(growth(rank, "starved") for rank in ranks or history.paces)
    cause = Cause(
        "slowed",
        () if len(ranks) == len(history.paces) else ranks,
        now - then,
        now - then,
        extra_s=fmean(grown[rank] for rank in ranks) if ranks else 0.0,
        is_starved=starved >= (now - then) / 4,
        is_estimate=not sees_waits,
        step=history.first_step_of(split),
        is_step_exact=history.stride == 1,
        before_s=then,
    )
    return cause, late.start
