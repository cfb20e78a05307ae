"""Makes a timeline fit to replay: one thread for each rank, one clock, and steps."""

from dataclasses import dataclass
from dataclasses import replace as with_fields

from msgspec.structs import replace

from commsan.analysis.describe import is_setup
from commsan.analysis.slowness.clocks import clock_offsets
from commsan.analysis.slowness.matching import Parties, operations
from commsan.analysis.slowness.replay import Replay
from commsan.analysis.slowness.rounds import LEAST_STEPS, inferred_step_ends
from commsan.model.tracks import Timeline, Track

_WARMING_UP = 1  # the step after the first may still allocate, compile and sort buckets


@dataclass
class Prepared:
    timeline: Timeline
    matched: list[Parties]
    offsets: dict[int, int]  # of the ranks' clocks
    is_inferred: bool

    def replay(self, first_step: int) -> Replay | None:
        """Return the latest steps that every track has, none of them before `first_step`."""
        tracks = self.timeline.tracks.values()
        if len(tracks) < 2 or not self.matched:
            return None
        common = set.intersection(*(set(track.step_ends) for track in tracks))
        last = first = max(common, default=0)
        while first - 1 in common and first > max(first_step - 1, _WARMING_UP):
            first -= 1
        if last - first <= LEAST_STEPS:
            return None
        return Replay(self.timeline, self.matched, self.offsets, range(first + 1, last + 1))


def prepare(timeline: Timeline) -> Prepared:
    tracks = {rank: _main_calls(track) for rank, track in sorted(timeline.tracks.items())}
    messages = timeline.messages or {
        (rank, call.op.peer or 0)
        for rank, track in tracks.items()
        for call in track.calls
        if call.op.kind == "send" and not timeline.knows_messages
    }
    timeline = with_fields(timeline, tracks=tracks, messages=messages)
    matched = operations(timeline)
    clocks = clock_offsets(timeline, matched)
    tracks = {rank: track for rank, track in tracks.items() if track.clock in clocks}
    offsets = {rank: clocks[track.clock] for rank, track in tracks.items()}
    is_inferred = bool(tracks) and not any(len(track.step_ends) > 1 for track in tracks.values())
    if is_inferred:
        ends = inferred_step_ends(with_fields(timeline, tracks=tracks), offsets)
        tracks = {rank: replace(tracks[rank], step_ends=each) for rank, each in ends.items()}
    tracks = {rank: track for rank, track in tracks.items() if len(track.step_ends) > 1}
    if len(tracks) < len(timeline.tracks):
        timeline = with_fields(timeline, tracks=tracks)
        matched = operations(timeline)
    return Prepared(with_fields(timeline, tracks=tracks), matched, offsets, is_inferred)


def _main_calls(track: Track) -> Track:
    """While another thread waits, the one that trains goes on working."""
    calls = [call for call in track.calls if not is_setup(call.op.group)]
    return replace(track, calls=[call for call in calls if not call.is_background] or calls)
