"""Ranks that steadily work longer than others of their stage."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import accumulate, islice
from math import sqrt
from statistics import fmean, median, median_low, stdev

from commsan.analysis.slowness.cause import Cause
from commsan.analysis.slowness.lines import late_at, line_of
from commsan.analysis.slowness.replay import ISSUE
from commsan.analysis.slowness.rounds import LEAST_STEPS
from commsan.analysis.slowness.window import Window
from commsan.model.frames import path_of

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
    return _without_held(window, slow) if window.timeline.source == "device" else slow


def _without_held(window: Window, slow: dict[int, float]) -> dict[int, float]:
    """Leave out the ranks that a slower one holds back in a group of their own.

    The ranks outside it get ahead and compute while their kernels wait, and so seem to work less.
    """
    tracked, held = window.timeline.tracks.keys(), set[int]()
    for members in window.timeline.groups.values() if len(slow) > 1 else ():
        if (ranks := tracked & set(members)) and ranks <= slow.keys():
            least = max(map(slow.__getitem__, ranks)) - LEAST_EXCESS * window.step_s
            held.update(rank for rank in ranks if slow[rank] < least)
    return {rank: extra for rank, extra in slow.items() if rank not in held}


def is_steady(window: Window, ranks: Sequence[int], others: Sequence[int]) -> bool:
    excess = _excess(window, ranks, others)
    return fmean(excess) > _SIGMAS * stdev(excess) / sqrt(len(excess))


def _excess(window: Window, ranks: Sequence[int], others: Sequence[int]) -> list[float]:
    def work(some: Sequence[int], step: int) -> float:
        return fmean(window.work[rank][step] for rank in some)

    return [work(ranks, step) - work(others, step) for step in window.steps]


def _phase(window: Window, excess: list[float]) -> tuple[int, int, float] | None:
    """Return the steps that have nearly all the excess, and its mean there, if they are over."""
    mean = fmean(excess)
    half = median([each for each in excess if each >= mean] or [mean]) / 2
    sums = [0.0, *accumulate(each - half for each in excess)]
    lowest = list(accumulate(sums, min))
    end = max(range(len(sums)), key=lambda at: sums[at] - lowest[at])
    start = sums.index(lowest[end])
    inside, outside = excess[start:end], excess[:start] + excess[end:]
    if min(len(inside), len(excess) - end) < LEAST_STEPS or fmean(outside) > fmean(inside) / 10:
        return None
    return window.steps[start], window.steps[end - 1], fmean(inside)


def _peers(window: Window, rank: int, slow: Collection[int]) -> list[int]:
    return [each for each in window.stages[window.stage_of[rank]] if each not in slow]


def _sets(window: Window, slow: dict[int, float]) -> Iterator[list[int]]:
    """Ranks that are about equally slow are one cause, unless each has a line of its own."""
    left = sorted(slow, key=lambda rank: -slow[rank])
    while left:
        ranks = [rank for rank in left if slow[rank] >= slow[left[0]] / 2]
        left = left[len(ranks) :]
        if 1 < len(ranks) <= _MOST_SETS and _differ(window, ranks, slow):
            yield from ([rank] for rank in ranks)
        else:
            yield ranks


def _differ(window: Window, ranks: list[int], slow: Collection[int]) -> bool:
    """Tell whether each rank is slow at one line, against its peers and the other slow ranks."""
    for rank in ranks:
        own = window.stacks([rank])
        sides = [_peers(window, rank, slow), *([each] for each in ranks if each != rank)]
        lines = {line_of(window, own, window.stacks(each), 1 / len(each)) for each in sides}
        if len(lines) > 1 or () in lines:
            return False
    return True


def slow_rank_causes(window: Window, slow: dict[int, float]) -> Iterator[Cause]:
    for ranks in islice(_sets(window, slow), _MOST_SETS):
        peers = _peers(window, ranks[0], slow)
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
            phase=_phase(window, _excess(window, alike, peers)),
            work=work,
            late_at=late_at(window, work),
            is_starved=is_starved(window, ranks, peers, extra),
        )


def _like_their_peers(window: Window, ranks: set[int], slow: Collection[int]) -> list[float]:
    stage_of = window.stage_of
    stages = {stage_of[rank] for rank in ranks}
    # Ranks that pass their messages in another order have their work at other places.
    orders: dict[int, list[Hashable]] = defaultdict(list)
    for event in window.events:
        call = event.call if event.kind == ISSUE and event.step == window.steps[0] else None
        if call and call.op.is_p2p:
            orders[event.rank].append((call.op.kind, path_of(call.frames)))
    roles = {rank: hash((stage_of[rank], *orders[rank])) for rank in window.timeline.tracks}
    shared = {role for rank, role in roles.items() if rank not in slow}
    seen: dict[Hashable, list[float]] = defaultdict(list)
    for event in window.events:
        if event.rank not in slow and stage_of[event.rank] in stages:
            seen[roles[event.rank], event.step, event.place].append(event.work)
    work = [event.work for event in window.events]
    totals: dict[tuple[int, int], float] = defaultdict(float)
    changed = [(at, event) for at, event in enumerate(window.events) if event.rank in ranks]
    for at, event in changed:
        if roles[event.rank] in shared:
            work[at] = median_low(seen[roles[event.rank], event.step, event.place] or [0.0])
        totals[event.rank, event.step] += work[at]
    # The peers may divide their work at other calls.
    factors = {}
    for (rank, step), total in totals.items():
        peers = _peers(window, rank, slow)
        factors[rank, step] = median(window.work[each][step] for each in peers) / (total or 1.0)
    for at, event in changed:
        work[at] *= factors[event.rank, event.step]
    return work


def is_starved(window: Window, ranks: Sequence[int], peers: Sequence[int], extra: float) -> bool:
    """Some of a peer's time without a processor falls in its waits, so only half is set off."""
    own, theirs = (fmean(map(window.starved_s, each)) for each in (ranks, peers))
    return own - min(own, theirs) / 2 > 0.6 * extra
