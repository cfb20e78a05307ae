"""Keeps the verdict on a world's slowness up to date, and reads segments only when needed."""

from collections.abc import Callable, Mapping
from statistics import fmean

from msgspec.structs import replace

from commsan.analysis.recordings.device_times import device_paces, in_global_ranks
from commsan.analysis.recordings.stall_history import stall_key
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.analysis.slowness.choice import MOST_CALLS, MOST_RANKS, excess_work, ranks_to_replay
from commsan.analysis.slowness.history import StepHistory, recent_work
from commsan.analysis.slowness.onset import slowed
from commsan.analysis.slowness.overview import timing_of
from commsan.analysis.slowness.slow_ranks import LEAST_EXCESS
from commsan.analysis.slowness.uneven import JITTER_S
from commsan.analysis.slowness.verdict import LEAST_LOST_S, SlownessVerdict, explain_slowness
from commsan.model.finding import Finding
from commsan.model.lanes import is_connection
from commsan.model.pace import Pace, column
from commsan.model.recording import ANY_TAG, NodeState, RankSummary
from commsan.model.timing import TimeSource, Timing
from commsan.model.tracks import Timeline, Track

FetchTrack = Callable[[NodeState, RankSummary, int, TimeSource], Track | None]  # from a step on

_FIRST_LOOK_S, _LOOK_EVERY_S = 3.0, 60.0
_REST_FOR_A_CALL_S = 0.001  # so replaying takes about a hundredth of one processor
_CALLS_OF_A_RANK = 10_000
_FEWEST_STEPS, _ENOUGH_STEPS, _ENOUGH_S = 10, 200, 60.0
_FEWEST_RANKS = 16
_PAST_KEPT = 4
_IS_PAST = "this was found earlier in the run, and not in its last steps"


class SlownessReview:
    def __init__(self, fetch: FetchTrack) -> None:
        self._fetch = fetch
        self._verdict = SlownessVerdict([], None)
        self._seen: dict[object, tuple[Finding, range]] = {}
        self._began: float | None = None
        self._due = self._timing_due = 0.0
        self._judged_at = -1
        self.timing: Timing | None = None

    def update(
        self, recorded: RecordedWorld, now: float, final: bool, has_error: bool
    ) -> list[Finding]:
        """With an error in the world, slowness is not reported, and only the times are kept."""
        # A server's workers wait for requests by design.
        if any(summary.worker for summary in recorded.ranks.values()):
            return []
        if self._began is None:
            self._began, self._due = now, now + _FIRST_LOOK_S
        if final or now >= self._timing_due:
            self._timing_due = now + recorded.size / 500
            is_due = not has_error and (final or now >= self._due)
            self._refresh(recorded, now, final, is_due)
        return [*self._verdict.findings, *self._past()]

    def _refresh(self, recorded: RecordedWorld, now: float, final: bool, is_due: bool) -> None:
        paces, source = _best_paces(recorded)
        progress = sum(summary.progress for summary in recorded.ranks.values())
        if paces and is_due and (final or progress != self._judged_at):
            timeline = self._device_timeline(recorded, paces, final) if source == "device" else None
            replayed = paces if timeline else _host_paces(recorded)
            timeline = timeline or self._timeline(recorded, replayed, _source(recorded), final)
            self._verdict, self._judged_at = explain_slowness(timeline, replayed), progress
            for finding in self._verdict.findings:
                if finding.severity == "warning":
                    self._seen[stall_key(finding)] = finding, self._verdict.steps
            calls = sum(len(track.calls) for track in timeline.tracks.values())
            rest = min(max((now - (self._began or 0.0)) / 2, _FIRST_LOOK_S), _LOOK_EVERY_S)
            self._due = now + max(rest, calls * _REST_FOR_A_CALL_S)
        judged = self._verdict.timing
        if judged and (
            progress == self._judged_at or judged.is_inferred or judged.source != source
        ):
            self.timing = judged
        elif timing := timing_of(paces, source, self._verdict.transfers):
            self.timing = replace(timing, slowdown=judged.slowdown if judged else None)

    def _past(self) -> list[Finding]:
        """What was told of stays in the report. If its steps were judged anew, it is a note."""
        present, steps = self._verdict.findings, self._verdict.steps
        keys, blamed = set(map(stall_key, present)), {r for each in present for r in each.ranks}
        past = []
        for key, (finding, then) in self._seen.items():
            if key not in keys:
                stands = (
                    bool(then and steps)
                    and then[-1] < steps[0]
                    and blamed.isdisjoint(finding.ranks)
                )
                severity = finding.severity if stands else "note"
                past.append(replace(finding, severity=severity, context=(_IS_PAST,), fallout=()))
        return past[-_PAST_KEPT:]

    def _device_timeline(
        self, recorded: RecordedWorld, paces: Mapping[int, Pace], final: bool
    ) -> Timeline | None:
        has_steps = any(pace.totals for pace in paces.values())
        return in_global_ranks(
            self._timeline(recorded, paces, "device", final), recorded, has_steps
        )

    def _timeline(
        self, recorded: RecordedWorld, paces: Mapping[int, Pace], source: TimeSource, final: bool
    ) -> Timeline:
        timeline = Timeline(
            source,
            {},
            {key: group.ranks for key, group in recorded.groups.items()},
            {rank: summary.host for rank, summary in recorded.ranks.items()},
            _messages(recorded),
            recorded.attempt,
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
            if track := self._fetch(recorded.nodes[rank], summary, first_step, source):
                track.rank, track.host, track.meetings = rank, summary.host, meetings_of(summary)
                if source != "device":
                    track.clock = recorded.nodes[rank].node
                    track.calls = [c for c in track.calls if recorded.is_counted(c.op.group)]
                timeline.tracks[rank] = track
        return timeline


def latest_timing(recorded: RecordedWorld, judged: Timing | None) -> Timing | None:
    """Bring an earlier timing up to date from the summaries, unless it needed the records."""
    paces, source = _best_paces(recorded)
    if judged and (judged.is_inferred or judged.source != source):
        return judged
    hides_waits = any(pace.hides_waits for pace in paces.values())
    timing = timing_of(paces, "launch" if hides_waits else source)
    return timing and replace(timing, source=source, slowdown=judged.slowdown if judged else None)


def meetings_of(summary: RankSummary) -> dict[str, int]:
    """Return when a rank finished connecting to each group, which all its members did at once."""
    return {
        f"{lane.key.group}/{lane.departure[0]}": lane.departure[1]
        for lane in summary.lanes
        if lane.departure and is_connection(lane.key.group)
    }


def _best_paces(recorded: RecordedWorld) -> tuple[dict[int, Pace], TimeSource]:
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

    The last report also needs it to tell transfer from waiting.
    """
    if len(paces) < 2:
        return False
    active_s = max(pace.active_s for pace in paces.values())
    hides_waits = timeline.source == "launch" or any(pace.hides_waits for pace in paces.values())
    if hides_waits or (final and any(pace.totals for pace in paces.values())):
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
