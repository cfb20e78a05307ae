"""Puts the excerpts of all hosts on one clock."""

from collections.abc import Sequence

from commsan.analysis.recordings.timelines import meetings_of
from commsan.analysis.slowness.clocks import clock_offsets
from commsan.analysis.trace.excerpt import Excerpt
from commsan.model.tracks import Timeline, Track

_MOST_CALLS = 100_000  # of a world; more would add nothing


def align(worlds: Sequence[Sequence[Excerpt]]) -> None:
    """Set each excerpt's offset. A host that two worlds share ties one to the other."""
    known: dict[str, int] = {}
    left = sorted(map(_offsets, worlds), key=len, reverse=True)
    while tied := next((each for each in left if not known or known.keys() & each), None):
        left.remove(tied)
        shift = next((known[host] - tied[host] for host in tied if host in known), 0)
        known = {host: offset + shift for host, offset in tied.items()} | known
    for excerpt in (excerpt for excerpts in worlds for excerpt in excerpts):
        excerpt.offset = known.get(excerpt.summary.host)


def _offsets(excerpts: Sequence[Excerpt]) -> dict[str, int]:
    """Return those of the largest set of hosts that are tied to each other."""
    drawn = [each for each in excerpts if not each.is_empty]
    if len(hosts := {each.summary.host for each in drawn}) < 2:
        return dict.fromkeys(hosts, 0)
    tracks = [_track(each, _MOST_CALLS // len(drawn) + 1) for each in drawn]
    best: dict[str, int] = {}
    while len({each.clock for each in tracks}) > len(best):
        tied = clock_offsets(Timeline("host", {each.rank: each for each in tracks}, {}))
        best = max(best, tied, key=len)
        tracks = [each for each in tracks if each.clock not in tied]
    return best


def _track(excerpt: Excerpt, most: int) -> Track:
    summary, world = excerpt.summary, excerpt.world
    calls = [
        call
        for call in excerpt.calls[-most:]
        if world.is_counted(call.op.group) and excerpt.place_in(call.op) is None
    ]
    return Track(rank=summary.rank, clock=summary.host, calls=calls, meetings=meetings_of(summary))
