"""How far the ranks' clocks are apart, going by moments that they must have shared."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median_low

from commsan.analysis.slowness.matching import Parties, operations, waited_long, was_held
from commsan.model.backends import traits_of
from commsan.model.ops import SYNCHRONISING
from commsan.model.tracks import Timeline

_Moment = list[tuple[int, int]]  # ranks, each with its own reading of the time
_COLLECTIVE, _MESSAGE, _MEETING = range(3)  # the most exact first


def clock_offsets(timeline: Timeline, matched: Sequence[Parties] | None = None) -> dict[str, int]:
    """Return what to subtract from each clock's times, for those that can be tied to the first."""
    clock_of = {rank: track.clock for rank, track in timeline.tracks.items()}
    offsets = dict.fromkeys(clock_of.values(), 0)
    if len(offsets) < 2:
        return offsets
    leads: dict[tuple[int, str, str], list[int]] = defaultdict(list)
    for grade, ((first, then), *others) in _moments(timeline, matched or operations(timeline)):
        for rank, time in others:
            if clock_of[rank] != clock_of[first]:
                leads[grade, clock_of[first], clock_of[rank]].append(time - then)
    tied = {clock: [clock] for clock in offsets}
    for grade, one, other in sorted(leads, key=lambda pair: (pair[0], -len(leads[pair]))):
        if tied[one] is tied[other]:
            continue
        lead = median_low(leads[grade, one, other])
        if back := leads.get((grade, other, one)):  # a message's transfer cancels out
            lead = (lead - median_low(back)) // 2
        shift = offsets[one] + lead - offsets[other]
        for clock in tied[other]:
            offsets[clock] += shift
            tied[one].append(clock)
            tied[clock] = tied[one]
    base = next(iter(offsets))
    return {clock: offsets[clock] - offsets[base] for clock in tied[base]}


def _moments(timeline: Timeline, matched: Sequence[Parties]) -> Iterator[tuple[int, _Moment]]:
    for parties in matched:
        op = parties[0][1].op
        if timeline.source != "device" and traits_of(op.backend).runs_ahead:
            continue
        if op.kind in SYNCHRONISING:
            if ends := [(rank, call.ended) for rank, call in parties if was_held(call)]:
                yield _COLLECTIVE, ends
        elif op.is_p2p and any(waited_long(call) for _, call in parties):
            ends = [(rank, c.ended if was_held(c) else c.issued) for rank, c in parties]
            yield _MESSAGE, ends if op.kind == "send" else ends[::-1]
    meetings: dict[str, _Moment] = defaultdict(list)
    for rank, track in timeline.tracks.items():
        for key, time in track.meetings.items():
            meetings[key].append((rank, time))
    yield from ((_MEETING, moment) for moment in meetings.values())
