"""Work that differs from step to step and from rank to rank."""

from collections import defaultdict
from collections.abc import Collection
from statistics import fmean, median_low

from commsan.analysis.slowness.cause import Cause
from commsan.analysis.slowness.lines import line_of
from commsan.analysis.slowness.replay import Event
from commsan.analysis.slowness.window import Average, Window
from commsan.model.sampling import noticed_between

JITTER_S = 0.02
_LEAST_UNEVEN_STEPS, _LEAST_UNEVEN_SHARE = 5, 0.2


def _evened(window: Window, sets: dict[int, int], average: Average = fmean) -> list[float]:
    means, steps = window.mean_by_place(sets, average), set(window.steps)

    def evened(event: Event) -> float:
        return means[sets[event.rank], event.place] if event.step in steps else event.work

    return list(map(evened, window.events))


def uneven_work(window: Window, slow: Collection[int]) -> Cause | None:
    """Each step waits for whichever rank has the most to do in it."""
    sets = {r: -1 - r if r in slow else window.stage_of[r] for r in window.timeline.tracks}
    saved, _ = window.saved(_evened(window, sets))
    if saved < max(JITTER_S, *map(window.starved_s, sets)):
        return None
    means = {rank: window.mean_work(rank) for rank in sets}
    busiest: dict[int, list[int]] = defaultdict(list)  # steps by rank
    idlest: dict[int, list[int]] = defaultdict(list)
    for step in window.steps:
        excess = {rank: window.work[rank][step] - mean for rank, mean in means.items()}
        most, least = max(excess, key=excess.__getitem__), min(excess, key=excess.__getitem__)
        if excess[most] - excess[least] > max(JITTER_S, saved / 2):
            busiest[most].append(step)
            idlest[least].append(step)
    count = sum(map(len, busiest.values()))
    if count < max(_LEAST_UNEVEN_STEPS, _LEAST_UNEVEN_SHARE * len(window.steps)):
        return None
    busy, idle = (
        [sample.frames for rank, steps in each.items() for sample in window.samples(rank, steps)]
        for each in (busiest, idlest)
    )
    frames = line_of(window, busy, idle, 1.0)
    collected = [sum(_collects(window, r, s) for r in e for s in e[r]) for e in (busiest, idlest)]
    if collected[0] >= 0.7 * count and collected[1] <= 0.3 * count:
        saved, _ = window.saved(_evened(window, sets, median_low))  # such work need not be shared
        return Cause("pause", (), saved, saved, frames=frames, is_collector=True)
    return Cause("uneven", (), saved, saved, frames=frames)


def _collects(window: Window, rank: int, step: int) -> bool:
    track = window.timeline.tracks[rank]
    times = (sample.time for sample in track.samples if sample.has_collected)
    return noticed_between(times, track.step_ends[step - 1], track.step_ends[step])


def slowdown_of(window: Window) -> float:
    """Return how many times as long a step takes as with all work spread evenly."""
    means = {n: fmean(map(window.mean_work, ranks)) for n, ranks in window.stages.items()}
    factors = {number: fmean(means.values()) / (mean or 1.0) for number, mean in means.items()}
    evened = _evened(window, {rank: window.stage_of[rank] for rank in window.timeline.tracks})
    pairs = zip(evened, window.events, strict=True)
    saved, _ = window.saved([own * factors[window.stage_of[event.rank]] for own, event in pairs])
    return max(window.step_s / max(window.step_s - saved, 1e-9), 1.0)
