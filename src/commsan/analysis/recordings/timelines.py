"""Chooses which ranks and steps of a recorded world to replay, and fetches their tracks."""

from collections.abc import Callable, Mapping
from statistics import fmean

from commsan.analysis.recordings.device_times import device_paces, in_global_ranks
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.analysis.slowness.choice import MOST_CALLS, MOST_RANKS, excess_work, ranks_to_replay
from commsan.analysis.slowness.history import StepHistory, recent_work
from commsan.analysis.slowness.onset import slowed
from commsan.analysis.slowness.slow_ranks import LEAST_EXCESS
from commsan.analysis.slowness.uneven import JITTER_S
from commsan.analysis.slowness.verdict import LEAST_LOST_S
from commsan.model.lanes import is_connection
from commsan.model.pace import Pace, column
from commsan.model.recording import ANY_TAG, NodeState, RankSummary
from commsan.model.timing import TimeSource
from commsan.model.tracks import Timeline, Track

FetchTrack = Callable[[NodeState, RankSummary, int, TimeSource], Track | None]  # from a step on

_CALLS_OF_A_RANK = 10_000
_FEWEST_STEPS, _ENOUGH_STEPS, _ENOUGH_S = 10, 200, 60.0
_FEWEST_RANKS = 16


def timeline_of(
    fetch: FetchTrack, recorded: RecordedWorld, final: bool
) -> tuple[Timeline, dict[int, Pace]]:
    """Return the devices' times if they are known, or else the hosts', with the paces to match."""
    if paces := device_paces(recorded):
        has_steps = any(pace.totals for pace in paces.values())
        timeline = _timeline(fetch, recorded, paces, "device", final)
        if renumbered := in_global_ranks(timeline, recorded, has_steps):
            return renumbered, paces
    paces = _host_paces(recorded)
    return _timeline(fetch, recorded, paces, _source(recorded), final), paces


def _timeline(
    fetch: FetchTrack,
    recorded: RecordedWorld,
    paces: Mapping[int, Pace],
    source: TimeSource,
    final: bool,
) -> Timeline:
    timeline = Timeline(
        source,
        {},
        {key: group.ranks for key, group in recorded.groups.items()},
        {rank: summary.host for rank, summary in recorded.ranks.items()},
        _messages(recorded),
        recorded.attempt,
        knows_messages=True,
    )
    if not _is_worth_replaying(timeline, paces, final):
        return timeline
    step = min(pace.step for pace in paces.values())
    calls = max(_calls_made(recorded.ranks[r], source) for r in paces) / max(step, 1) + 1
    most = int(min(max(MOST_CALLS / calls / _FEWEST_STEPS, _FEWEST_RANKS), MOST_RANKS))
    work = _work(paces, timeline)
    ranks = ranks_to_replay(work, timeline.groups, timeline.messages, most)
    step_s = fmean(column(paces[ranks[0]].recent, "took") or [1.0]) or 1.0
    affordable = min(_CALLS_OF_A_RANK, MOST_CALLS / len(ranks)) / calls
    steps = max(min(affordable, max(_ENOUGH_STEPS, _ENOUGH_S / step_s)), _FEWEST_STEPS)
    for rank in ranks:
        summary = recorded.ranks[rank]
        first_step = step and max(step - int(steps), 1)
        if track := fetch(recorded.nodes[rank], summary, first_step, source):
            track.rank, track.host, track.meetings = rank, summary.host, meetings_of(summary)
            if source != "device":
                track.clock = recorded.nodes[rank].node
                track.calls = [c for c in track.calls if recorded.is_counted(c.op.group)]
            timeline.tracks[rank] = track
    return timeline


def meetings_of(summary: RankSummary) -> dict[str, int]:
    """Return when a rank finished connecting to each group, which all its members did at once."""
    return {
        f"{lane.key.group}/{lane.departure[0]}": lane.departure[1]
        for lane in summary.lanes
        if lane.departure and is_connection(lane.key.group)
    }


def best_paces(recorded: RecordedWorld) -> tuple[dict[int, Pace], TimeSource]:
    if devices := device_paces(recorded):
        return devices, "device"
    return _host_paces(recorded), _source(recorded)


def _host_paces(recorded: RecordedWorld) -> dict[int, Pace]:
    return {rank: summary.pace for rank, summary in recorded.ranks.items() if summary.pace}


def _source(recorded: RecordedWorld) -> TimeSource:
    return "launch" if recorded.runs_ahead else "host"


def _messages(recorded: RecordedWorld) -> set[tuple[int, int]]:
    """A few messages at the start, or for a checkpoint, make no pipeline."""
    steps = max((s.pace.step for s in recorded.ranks.values() if s.pace), default=0)
    return {
        (rank, key.peer)
        for key, lanes in recorded.lanes.items()
        if key.direction == "send"
        for rank, lane in lanes.items()
        if lane.count >= max(steps / 2, 2)
    }


def _calls_made(summary: RankSummary, source: TimeSource) -> int:
    if source == "device" and summary.kernels:
        return max(summary.kernels.count, 0)
    return sum(lane.count for lane in summary.lanes if lane.key.tag != ANY_TAG)


def _work(paces: Mapping[int, Pace], timeline: Timeline) -> dict[int, list[float]]:
    """Return what marks a rank as a suspect in a large world, the larger the more."""
    recent = recent_work(paces)
    if timeline.source != "launch" and len(recent) == len(paces):
        return recent
    if timeline.source != "launch":
        return {rank: [-pace.long_waits_s] for rank, pace in paces.items()}
    # Where no wait is seen, it is how late a rank ended a step that all have ended.
    step = min(pace.step for pace in paces.values())
    return {
        rank: [pace.ended_ns / 1e9 - sum(column(pace.recent, "took")[::-1][: pace.step - step])]
        for rank, pace in paces.items()
    }


def _is_worth_replaying(timeline: Timeline, paces: Mapping[int, Pace], final: bool) -> bool:
    """Tell from the summaries alone whether a replay could find anything.

    The last report also needs it to tell transfer from waiting, and for steps that are inferred.
    """
    if len(paces) < 2:
        return False
    active_s = max(pace.active_s for pace in paces.values())
    hides_waits = timeline.source == "launch" or any(pace.hides_waits for pace in paces.values())
    if hides_waits or final:
        return active_s >= LEAST_LOST_S
    if slowed(StepHistory(paces), sees_waits=True):
        return True
    waits = [pace.long_waits_s for pace in paces.values()]
    if max(waits) < LEAST_LOST_S:
        return False
    if max(waits) - min(waits) > LEAST_EXCESS * active_s:
        return True
    work = recent_work(paces)
    if len(work) < len(paces) or timeline.messages or len(set(timeline.hosts.values())) > 1:
        return True
    step_s = fmean(column(next(iter(paces.values())).recent, "took"))
    excess = excess_work(work, dict.fromkeys(work, 0))
    spread = fmean(map(max, zip(*excess.values(), strict=True)))
    return spread > JITTER_S or max(map(fmean, excess.values())) > LEAST_EXCESS * step_s
