"""Pipeline stages that have more work than the others."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from heapq import nlargest
from statistics import fmean, median_low

from commsan.analysis.slowness.cause import Cause
from commsan.analysis.slowness.lines import late_at, line_of
from commsan.analysis.slowness.replay import ISSUE
from commsan.analysis.slowness.slow_ranks import LEAST_EXCESS, is_starved, is_steady
from commsan.analysis.slowness.window import Window

_ALL = "all"


def heavy_stage(window: Window, slow: Collection[int]) -> Cause | None:
    stages = {n: [r for r in ranks if r not in slow] for n, ranks in window.stages.items()}
    means = {number: fmean(map(window.mean_work, ranks)) for number, ranks in stages.items()}
    usual, most = median_low(means.values()), max(means.values())
    light = next(stages[number] for number, mean in means.items() if mean == usual)
    heavy = [n for n, mean in means.items() if mean - usual >= (most - usual) / 2]
    ranks = [rank for number in heavy for rank in stages[number]]
    if most - usual < LEAST_EXCESS * window.step_s or not is_steady(window, ranks, light):
        return None
    extras = {number: means[number] - usual for number in heavy}
    # Nothing says in which part of its work the extra lies. A schedule runs best when it is gone.
    ways = [_without_peaks(window, extras, count) for count in {1, _microbatches(window, ranks[0])}]
    ways += _without_parts(window, extras)
    saved, work = max(((window.saved(each), each) for each in ways), key=lambda way: way[0])
    even = fmean(means.values())
    factors = {n: even / ((usual if n in heavy else mean) or 1.0) for n, mean in means.items()}
    pairs = zip(work, window.events, strict=True)
    balanced = [own * factors[window.stage_of[event.rank]] for own, event in pairs]
    extra = fmean(extras.values())
    return Cause(
        "stage",
        tuple(sorted(rank for rank, number in window.stage_of.items() if number in heavy)),
        *saved,
        extra_s=extra,
        frames=line_of(window, window.stacks(ranks), window.stacks(light), len(ranks) / len(light)),
        work=work,
        late_at=late_at(window, work),
        is_starved=is_starved(window, ranks, light, extra),
        stages=tuple(heavy),
        balanced_s=window.saved(balanced)[0],
    )


def _without_parts(window: Window, extras: dict[int, float]) -> Iterator[list[float]]:
    """Take each stage's extra from all its work alike, and then from each pass alone.

    The next message tells a forward pass from a backward pass.
    """
    passes: list[Hashable] = []
    coming: dict[int, Hashable] = {}
    for event in reversed(window.events):
        if event.kind == ISSUE and event.call and event.call.op.is_p2p:
            coming[event.rank] = event.call.op.kind, (event.call.op.peer or 0) > event.rank
        passes.append(coming.get(event.rank))
    passes.reverse()
    totals: dict[Hashable, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for event, which in zip(window.events, passes, strict=True):
        if window.stage_of[event.rank] in extras:
            for part in (_ALL, which):
                totals[part][event.rank] += event.work / len(window.replay.steps)
    for part, seconds in totals.items():
        factors = {
            rank: max(1 - extras[window.stage_of[rank]] / total, 0.0)
            for rank, total in seconds.items()
            if total
        }
        yield [
            event.work * (factors.get(event.rank, 1.0) if part in (_ALL, which) else 1.0)
            for event, which in zip(window.events, passes, strict=True)
        ]


def _without_peaks(window: Window, extras: dict[int, float], count: int) -> list[float]:
    """Take each stage's extra in equal parts from its `count` longest stretches of work."""
    stage_of = window.stage_of
    means = window.mean_by_place({rank: n for rank, n in stage_of.items() if n in extras})
    less: dict[tuple[int, int], float] = {}
    for stage, extra in extras.items():
        own = (key for key in means if key[0] == stage)
        less |= dict.fromkeys(nlargest(count, own, key=means.__getitem__), extra / count)
    return [max(e.work - less.get((stage_of[e.rank], e.place), 0.0), 0.0) for e in window.events]


def _microbatches(window: Window, rank: int) -> int:
    step = window.steps[0]
    calls = (e.call for e in window.events if (e.rank, e.step, e.kind) == (rank, step, ISSUE))
    messages = Counter((call.op.kind, call.op.peer) for call in calls if call and call.op.is_p2p)
    return max(messages.values(), default=1)
