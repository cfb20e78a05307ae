"""Steps for a job whose optimizer was not seen: the rounds in which its calls repeat."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import cache
from itertools import pairwise
from statistics import fmean, median

from commsan.analysis.slowness.activities import activity_of
from commsan.model.frames import path_of
from commsan.model.hot_lines import Path
from commsan.model.ops import SYNCHRONISING
from commsan.model.tracks import TimedCall, Timeline, Track

LEAST_STEPS = 5
_LONGEST_PATTERN = 512


def inferred_step_ends(timeline: Timeline, offsets: dict[int, int]) -> dict[int, dict[int, int]]:
    """Return each rank's ends of steps, numbered alike. A rank whose calls do not repeat has none.

    `offsets` are those of the ranks' clocks.
    """
    of_pauses = _calls_of_pauses(timeline)
    ends = {
        rank: _round_ends(track, timeline, of_pauses) for rank, track in timeline.tracks.items()
    }
    ends = {rank: times for rank, times in ends.items() if times}
    if not ends:
        return {}
    # A pipeline's last stage may do the same for every microbatch, and so show no round's end.
    lengths = {rank: (times[-1] - times[0]) / (len(times) - 1) for rank, times in ends.items()}
    longest = max(lengths.values())
    for rank, length in lengths.items():
        count = round(longest / length) if length else 1
        if count > 1 and len(ends[rank]) // count > LEAST_STEPS:
            ends[rank] = ends[rank][count - 1 :: count]
    first = min(ends)
    reference = [time - offsets[first] for time in ends[first]]
    numbered = {}
    for rank, times in ends.items():
        shifts = Counter(
            _nearest(reference, time - offsets[rank]) - at for at, time in enumerate(times)
        )
        shift, agreeing = shifts.most_common(1)[0]
        # A host that runs ahead can be several rounds early, so equal counts say more than times.
        if len(times) == len(reference) and timeline.source == "launch":
            shift = 0
        elif agreeing < min(len(times), len(reference)) / 2:
            continue
        numbered[rank] = {at: time for at, time in enumerate(times, shift + 1) if at > 0}
    # Tracks begin at different calls, and their steps are compared from a common start.
    starts = (min(times) for times in numbered.values() if times)
    start = max((each for each in starts if each <= len(reference) / 2), default=0)
    burst = _burst_length(reference)
    return {
        rank: {at // burst: time for at, time in times.items() if at >= start and not at % burst}
        for rank, times in numbered.items()
    }


def _burst_length(times: list[int]) -> int:
    """Return how many like calls come one upon the other in each round, as a model's buckets do."""
    gaps = [later - earlier for earlier, later in pairwise(times)]
    mean = fmean(gaps)
    long = [at for at, gap in enumerate(gaps) if gap > mean]
    if len(long) <= LEAST_STEPS or median(gaps) > mean / 10:
        return 1
    length, count = Counter(b - a for a, b in pairwise(long)).most_common(1)[0]
    return length if count >= 0.7 * len(long) else 1


def _calls_of_pauses(timeline: Timeline) -> set[Path]:
    """Return the lines whose calls are in a checkpoint or an evaluation, or mostly follow one."""
    is_pause, found = cache(activity_of), set()
    for track in timeline.tracks.values():
        times = [call.issued for call in track.calls]
        nexts = {bisect_left(times, each.time) for each in track.samples if is_pause(each.frames)}
        following = Counter(track.calls[at].frames for at in nexts if at < len(times))
        for frames, count in Counter(call.frames for call in track.calls).items():
            if is_pause(frames) or following[frames] > count / 2:
                found.add(path_of(frames))
    return found


def _round_ends(track: Track, timeline: Timeline, of_pauses: set[Path]) -> list[int]:
    """Most calls of a loop come once in each round. Ranks that are alike choose the same one."""
    alike: dict[Hashable, list[TimedCall]] = defaultdict(list)
    for call in track.calls:
        op = call.op
        key = op.kind, op.group, op.peer, op.subject, op.inputs, op.outputs, call.frames
        alike[key].append(call)
    repeated = [calls for calls in alike.values() if len(calls) > LEAST_STEPS]
    if not repeated:  # sizes may differ in every round
        alike.clear()
        for call in track.calls:
            alike[call.op.kind, call.op.group, call.op.peer, call.frames].append(call)
        repeated = [calls for calls in alike.values() if len(calls) > LEAST_STEPS]
    # Ranks that only ever receive a broadcast are waiting for requests, and nobody is late.
    if all(calls[0].op.kind == "broadcast" for calls in repeated):
        return []
    repeated = [
        calls for calls in repeated if path_of(calls[0].frames) not in of_pauses
    ] or repeated

    def preference(calls: list[TimedCall]) -> tuple[bool, int, str]:
        op = calls[0].op
        name = repr((op.kind, path_of(calls[0].frames), op.inputs))
        return op.kind in SYNCHRONISING, len(timeline.groups.get(op.group, ())), name

    while repeated:
        fewest = min(map(len, repeated))
        chosen = max((calls for calls in repeated if len(calls) <= fewest + 1), key=preference)
        count = _count_in_a_round(track, chosen, repeated)
        if len(chosen) // count > LEAST_STEPS:
            return sorted(call.ended or call.issued for call in chosen)[count - 1 :: count]
        if chosen[0].op.is_p2p:
            break
        repeated = [calls for calls in repeated if calls is not chosen]  # as of a rare evaluation
    return []


def _count_in_a_round(
    track: Track, chosen: list[TimedCall], repeated: list[list[TimedCall]]
) -> int:
    """Return after how many of the chosen calls the order of all repeats, as microbatches do."""
    sorts = {id(call): sort for sort, calls in enumerate(repeated) for call in calls}
    order = [sorts[id(call)] for call in track.calls if id(call) in sorts]
    places = [at for at, sort in enumerate(order) if repeated[sort] is chosen]
    between = [hash(tuple(order[earlier:later])) for earlier, later in pairwise(places)]
    counts = range(1, min((len(between) + 1) // 2, _LONGEST_PATTERN) + 1)
    return next((count for count in counts if between[count:] == between[:-count]), 1)


def _nearest(times: list[int], time: int) -> int:
    after = bisect_left(times, time)
    around = range(max(after - 1, 0), min(after + 1, len(times)))
    return min(around, key=lambda at: abs(times[at] - time))
