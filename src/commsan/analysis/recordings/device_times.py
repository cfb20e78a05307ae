"""Fits the devices' times, which know only NCCL's communicators, into their world."""

from collections.abc import Mapping, Sequence
from dataclasses import replace as with_fields
from functools import cache

from msgspec.structs import replace

from commsan.analysis.recordings.direct_calls import outside_binding, places_in
from commsan.analysis.recordings.unmatchable import unmatchable
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.analysis.slowness.lines import awaits_device
from commsan.model.backends import traits_of
from commsan.model.lanes import GRAPH_REPLAYS
from commsan.model.ops import Op
from commsan.model.pace import Pace, Pause
from commsan.model.tracks import Timeline, Track


def device_paces(recorded: RecordedWorld) -> dict[int, Pace]:
    """Return none unless the device of every rank that uses NCCL was timed."""
    paces = {}
    for rank, summary in recorded.ranks.items():
        if summary.kernels and (pace := summary.kernels.pace):
            hosts = summary.pace.pauses if summary.pace else ()
            paces[rank] = replace(pace, pauses=tuple(_with_line(p, hosts) for p in pace.pauses))
        elif any(traits_of(lane.backend).runs_ahead for lane in summary.lanes):
            return {}
    # NCCL 2.27 does not say which kernels are replays, and a replay's step is not known.
    has_graphs = any(GRAPH_REPLAYS in summary.unseen for summary in recorded.ranks.values())
    if has_graphs or not all(pace.totals for pace in paces.values()):
        return {r: Pace(active_s=p.active_s, long_waits_s=p.long_waits_s) for r, p in paces.items()}
    return paces


def _with_line(pause: Pause, hosts: Sequence[Pause]) -> Pause:
    """What a host does after its step's last call delays the device's next step."""
    for own in hosts:
        if 0 <= pause.step - own.step <= 1 and not awaits_device(own.frames):
            return replace(own, step=pause.step, extra_s=pause.extra_s)
    return pause


def in_global_ranks(
    timeline: Timeline, recorded: RecordedWorld, has_steps: bool
) -> Timeline | None:
    """Return None unless each track has a kernel whose other parties are known."""
    places = places_in(recorded)
    sizes = {c.key: c.size for summary in recorded.ranks.values() for c in summary.communicators}
    doubtful = unmatchable(recorded.ranks.values(), places)
    members: dict[str, Sequence[int]] = {
        key: [at[place] for place in sorted(at)]
        for key, at in places.items()
        if len(at) == sizes[key] and key not in doubtful
    }
    tracks = {rank: _placed(track, members, has_steps) for rank, track in timeline.tracks.items()}
    if all(any(call.op.group in members for call in each.calls) for each in tracks.values()):
        # NCCL makes messages of every gather, scatter and all-to-all.
        return with_fields(timeline, tracks=tracks, groups=members)
    return None


def _placed(track: Track, members: Mapping[str, Sequence[int]], has_steps: bool) -> Track:
    @cache
    def placed(op: Op) -> Op:
        ranks = members.get(op.group, ())
        if not 0 <= (op.peer or 0) < len(ranks):
            # The device was still blocked in it, but it must match no other rank's call.
            return replace(op, group=f"{op.group} of rank {track.rank}, peer {op.peer}", peer=None)
        return op if op.peer is None else replace(op, peer=ranks[op.peer])

    callers = cache(outside_binding)
    return replace(
        track,
        calls=[replace(c, op=placed(c.op), frames=callers(c.frames)) for c in track.calls],
        step_ends=track.step_ends if has_steps else {},
        # Where a host waits for its slow device is not where the time goes.
        samples=[s._replace(frames=()) if awaits_device(s.frames) else s for s in track.samples],
    )
