"""How much of a rank's extra work is certain, where its peers may compute as their kernels wait.

A device that is ahead goes on computing beside the kernel in which it waits. That work is not seen,
and the same lead is counted again at each kernel, until the device really has to wait.
"""

from collections import defaultdict
from collections.abc import Sequence

from commsan.analysis.slowness.replay import END, Event

_SEEN_WHOLE = 0.02  # the share of a step's work that is taken to lie beside no kernel


def cautious_work(events: Sequence[Event], work: Sequence[float]) -> list[float]:
    """Limit what `work` takes from the stretches that follow such kernels, in each rank's step.

    That is their longest single delay, or else as large a share as where the rank is least slow.
    """
    stretches: dict[tuple[int, int], list[int]] = defaultdict(list)
    doubtful, overlaps = set(), dict[int, bool]()
    for at, event in enumerate(events):
        if event.work > 0:
            stretches[event.rank, event.step].append(at)
            if overlaps.get(event.rank):
                doubtful.add(at)
        if event.kind == END and event.call:
            overlaps[event.rank] = event.call.may_overlap
    limited = list(work)
    for own in stretches.values():
        if not (unsure := [at for at in own if at in doubtful]):
            continue
        factor = _mildest_factor([(events[at].work, work[at]) for at in own])
        longest = max(unsure, key=lambda at: events[at].work - work[at])
        share = (1 - factor) * sum(events[at].work for at in unsure)
        if events[longest].work - work[longest] > share:
            factor = 1.0
            unsure.remove(longest)
        for at in unsure:
            limited[at] = max(work[at], events[at].work * factor)
    return limited


def _mildest_factor(stretches: list[tuple[float, float]]) -> float:
    """Take pairs of a recorded time and a new one."""
    enough = _SEEN_WHOLE * sum(old for old, _ in stretches)
    before = after = 0.0
    for old, new in sorted(stretches, key=lambda pair: -pair[1] / pair[0]):
        before, after = before + old, after + min(new, old)
        if before >= enough:
            break
    return after / before
