"""Ranks that steadily work longer than others of their stage."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from math import sqrt
from statistics import fmean, median, median_low, stdev

from commsan.analysis.slowness.cause import Cause
from commsan.analysis.slowness.lines import late_at, line_of
from commsan.analysis.slowness.window import Window

LEAST_EXCESS = 0.05  # of a step
_SIGMAS, _SPREADS, _MANY_PEERS = 3.5, 5.0, 8
_MOST_SETS = 3


def slow_ranks(window: Window) -> dict[int, float]:
    """Return the ranks that steadily work longer than their peers, and by how much in a step."""
    slow = {}
    for ranks in window.stages.values():
        means = {rank: window.mean_work(rank) for rank in ranks}
        usual = median_low(means.values())
        typical = next(rank for rank in ranks if means[rank] == usual)
        spread = median(usual - mean for mean in means.values() if mean <= usual)
        least = max(LEAST_EXCESS * window.step_s, _SPREADS * spread * (len(ranks) >= _MANY_PEERS))
        for rank in ranks:
            if means[rank] - usual >= least and is_steady(window, [rank], [typical]):
                slow[rank] = means[rank] - usual
    return slow


def is_steady(window: Window, ranks: Sequence[int], others: Sequence[int]) -> bool:
    def work(some: Sequence[int], step: int) -> float:
        return fmean(window.work[rank][step] for rank in some)

    excess = [work(ranks, step) - work(others, step) for step in window.steps]
    return fmean(excess) > _SIGMAS * stdev(excess) / sqrt(len(excess))


def slow_rank_causes(window: Window, slow: dict[int, float]) -> Iterator[Cause]:
    """Ranks that are about equally slow are one cause, as only mending all of them helps."""
    left = sorted(slow, key=lambda rank: -slow[rank])
    for _ in range(_MOST_SETS):
        ranks = [rank for rank in left if slow[rank] >= slow[left[0]] / 2]
        if not ranks:
            return
        left = left[len(ranks) :]
        peers = [r for r in window.stages[window.stage_of[ranks[0]]] if r not in slow]
        alike = [rank for rank in ranks if window.stage_of[rank] == window.stage_of[ranks[0]]]
        work = _like_their_peers(window, set(ranks), slow)
        extra = fmean(slow[rank] for rank in ranks)
        yield Cause(
            "rank",
            tuple(sorted(ranks)),
            *window.saved(work),
            extra_s=extra,
            frames=line_of(
                window, window.stacks(alike), window.stacks(peers), len(alike) / len(peers)
            ),
            work=work,
            late_at=late_at(window, work),
            is_starved=is_starved(window, ranks, peers, extra),
        )


def _like_their_peers(window: Window, ranks: set[int], slow: Collection[int]) -> list[float]:
    stage_of = window.stage_of
    stages = {stage_of[rank] for rank in ranks}
    seen: dict[Hashable, list[float]] = defaultdict(list)
    for event in window.events:
        if event.rank not in slow and stage_of[event.rank] in stages:
            seen[stage_of[event.rank], event.step, event.place].append(event.work)
    work = [event.work for event in window.events]
    totals: dict[tuple[int, int], float] = defaultdict(float)
    changed = [(at, event) for at, event in enumerate(window.events) if event.rank in ranks]
    for at, event in changed:
        work[at] = median_low(seen[stage_of[event.rank], event.step, event.place] or [0.0])
        totals[event.rank, event.step] += work[at]
    # The peers may divide their work at other calls.
    factors = {}
    for (rank, step), total in totals.items():
        peers = (each for each in window.stages[stage_of[rank]] if each not in slow)
        factors[rank, step] = median(window.work[each][step] for each in peers) / (total or 1.0)
    for at, event in changed:
        work[at] *= factors[event.rank, event.step]
    return work


def is_starved(window: Window, ranks: Sequence[int], peers: Sequence[int], extra: float) -> bool:
    """Some of a peer's time without a processor falls in its waits, so only half is set off."""
    own, theirs = (fmean(map(window.starved_s, each)) for each in (ranks, peers))
    return own - min(own, theirs) / 2 > 0.6 * extra
