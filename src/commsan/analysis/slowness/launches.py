"""A slow host, where no wait is seen: it issues its calls late, and from a line of its own.

Lateness alone proves nothing. A host that runs ahead of its device may lead another for ever.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from statistics import median, median_low

from commsan.analysis.slowness.cause import Cause
from commsan.analysis.slowness.lines import awaits_device, line_of
from commsan.analysis.slowness.matching import Parties
from commsan.analysis.slowness.window import Window

_LEAST_LATE_S, _LEAST_LATE_SHARE, _MOST_SHARE = 0.02, 0.1, 0.9
_SAMPLING_ERROR = 1.25


def late_host(window: Window, matched: Sequence[Parties], offsets: dict[int, int]) -> Cause | None:
    late = _lateness(window, matched, offsets)
    least = max(_LEAST_LATE_S, _LEAST_LATE_SHARE * window.step_s, max(late.values(), default=0) / 2)
    stage = window.stage_of[max(late, key=late.__getitem__)] if late else None
    ranks = [rank for rank in late if late[rank] >= least and window.stage_of[rank] == stage]
    if stage is None or not ranks:
        return None
    peers = [rank for rank in window.stages[stage] if rank not in ranks]
    own, usual = window.stacks(ranks), window.stacks(peers)
    frames = line_of(window, own, usual, len(ranks) / len(peers)) if peers and usual else ()
    if not frames or awaits_device(frames):
        return None
    # A lambda shares its line with its caller, which the peers are in too.
    place = attrgetter("file", "line", "function")
    own_share, usual_share = (
        sum(place(frames[0]) in map(place, stack) for stack in each) / len(each)
        for each in (own, usual)
    )
    sampled = (own_share - usual_share) * window.step_s
    extra = min(
        median(late[r] for r in ranks), _SAMPLING_ERROR * sampled, _MOST_SHARE * window.step_s
    )
    is_starved = min(map(window.starved_s, ranks)) > 0.6 * extra
    blamed = tuple(sorted(ranks))
    return Cause(
        "rank", blamed, extra, extra, extra, frames, is_starved=is_starved, is_estimate=True
    )


def _lateness(
    window: Window, matched: Sequence[Parties], offsets: dict[int, int]
) -> dict[int, float]:
    """Return how far behind its stage each rank is at its worst in a typical step."""
    tracks, steps = window.timeline.tracks, window.replay.steps
    ends = {
        rank: [track.step_ends[n] for n in (steps[0] - 1, *steps)] for rank, track in tracks.items()
    }
    worst: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for parties in matched:
        if len(parties) < 2 or len({window.stage_of[rank] for rank, _ in parties}) > 1:
            continue
        usual = median_low([call.issued - offsets[rank] for rank, call in parties])
        for rank, call in parties:
            step = steps[0] - 1 + bisect_left(ends[rank], call.issued)
            worst[rank][step] = max(worst[rank][step], (call.issued - offsets[rank] - usual) / 1e9)
    return {rank: median(each[step] for step in window.steps) for rank, each in worst.items()}
