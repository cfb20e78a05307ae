"""Analyses a run from its nodes' states: live, at its end, or long afterwards."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.branches.hangs import with_branch
from commsan.analysis.describe import distinct
from commsan.analysis.dry_run.states import without_side_effects
from commsan.analysis.findings import errors_in
from commsan.analysis.matching.faults import find_mismatches
from commsan.analysis.recordings.backends import review_backends
from commsan.analysis.recordings.comparison import Comparison, Fetch
from commsan.analysis.recordings.cross_world import CrossWorldGroup, cross_world_groups
from commsan.analysis.recordings.direct_calls import (
    allowing_for_graphs,
    fetching_direct_calls,
    with_direct_calls,
)
from commsan.analysis.recordings.fingerprints.review import FetchFingerprints, FingerprintReview
from commsan.analysis.recordings.gaps import recording_gaps
from commsan.analysis.recordings.hazards import HazardReview, lost_messages
from commsan.analysis.recordings.observations import (
    WorldFindings,
    observe_world,
    or_doubtful_mismatch,
)
from commsan.analysis.recordings.replicas.coverage import coverage
from commsan.analysis.recordings.replicas.records import Records
from commsan.analysis.recordings.replicas.review import ReplicaReview
from commsan.analysis.recordings.report import AnalysedWorld, report_on
from commsan.analysis.recordings.servers import review_workers
from commsan.analysis.recordings.sites import SiteReview
from commsan.analysis.recordings.slowness import SlownessReview
from commsan.analysis.recordings.states import world_of
from commsan.analysis.recordings.steps.uneven import with_uneven_steps
from commsan.analysis.recordings.steps.unreduced import unreduced_gradients
from commsan.analysis.recordings.timelines import FetchTrack
from commsan.analysis.recordings.waiting import is_stuck, review_waiting
from commsan.analysis.recordings.worlds import (
    RecordedWorld,
    has_ended_well,
    has_failed,
    left_behind,
    recorded_worlds,
)
from commsan.analysis.shortfalls.review import ShortfallReview, with_shortfalls
from commsan.analysis.verdict.observation import (
    Observation,
    SourceReport,
    findings_of,
    first_error,
    observe,
)
from commsan.model.finding import Finding
from commsan.model.ops import World
from commsan.model.python_source import ReadPython
from commsan.model.recording import Limits, NodeState, StopReason
from commsan.model.report import Report

_SILENT_AFTER_S = 10.0
_CONFIRMING_BEATS = 2
_LAUNCHERS_TURN_S = 10.0

_Analysis = tuple[World, list[Observation]]


@dataclass
class AnalysisResult:
    """What one round of analysis found, and what the supervisor is to do about it."""

    found: SourceReport = field(default_factory=lambda: SourceReport((), Report()))
    stop: dict[str, StopReason] = field(default_factory=dict)  # the ranks that will never finish
    is_stalled: bool = False
    uses_nccl: bool = False
    survived_errors: bool = False  # the launcher restarted the job, which then finished

    @property
    def report(self) -> Report:
        return self.found.report


class _Round(NamedTuple):
    """What holds for every world in one round of analysis."""

    limits: Limits
    now: float
    final: bool
    succeeded: bool
    stale: set[str]  # the nodes whose waits cannot be timed; at the end, all count as they stand
    waiting_across: set[str]  # the recordings of ranks that wait in a group that spans worlds
    result: AnalysisResult


class _WorldState:
    """What is remembered of one world between two rounds."""

    def __init__(
        self,
        fetch: Fetch,
        fetch_fingerprints: FetchFingerprints,
        records: Records,
        fetch_track: FetchTrack,
    ) -> None:
        self.comparison = Comparison(fetch)
        self.sites = SiteReview(fetch)
        self.hazards = HazardReview(fetch)
        self.fingerprints = FingerprintReview(fetch_fingerprints)
        self.replicas = ReplicaReview(records)
        self.slowness = SlownessReview(fetch_track)
        self.positions: dict[int, int] = {}
        self.beats: dict[str, int] = {}
        self.first_death: float | None = None
        self.closed: _Analysis | None = None


class Analyzer:
    """Turns the nodes' states into findings, and reads only what is new since its last round."""

    def __init__(
        self,
        fetch: Fetch,
        fetch_fingerprints: FetchFingerprints,
        records: Records,
        read_python: ReadPython,
        fetch_track: FetchTrack,
    ) -> None:
        self._fetchers = fetching_direct_calls(fetch), fetch_fingerprints, records, fetch_track
        self._read_python = read_python
        self._states: dict[str, _WorldState] = {}
        self._beats: dict[str, int] = {}
        self._heard_at: dict[str, float] = {}

    def examine(
        self,
        nodes: Sequence[NodeState],
        now: float,
        final: bool = False,
        running: Collection[NodeState] = (),
    ) -> AnalysisResult:
        """`now` is in seconds by any one clock.

        With `final`, no more news is to come, although the `running` nodes have not ended.
        """
        stale = self._stale(nodes, now, final)
        nodes = with_direct_calls(without_side_effects(nodes))
        worlds = recorded_worlds(nodes)
        gone = left_behind(worlds) if final else set()
        statuses = {node.status for node in nodes if node.is_finished and node.node not in gone}
        succeeded = final and statuses == {0}
        result = AnalysisResult(uses_nccl=any(recorded.runs_ahead for recorded in worlds))
        untimed = set() if final else stale
        this = _Round(nodes[0].limits, now, final, succeeded, untimed, set(), result)
        across = cross_world_groups(nodes)
        every = [*worlds, *(group.recorded for group in across)]
        self._states = {
            each.name: self._states.get(each.name) or _WorldState(*self._fetchers) for each in every
        }
        for recorded in every:
            recorded.stale, recorded.read_python = stale, self._read_python
            recorded.may_succeed = succeeded or not final or has_ended_well(recorded)
        spanning = [
            observe(group.translated(finding))
            for group in across
            if not group.is_ambiguous
            for finding in _analyse_across(self._states[group.recorded.name], group, this)
        ]
        analysed, shortfalls = [], []
        for recorded in worlds:
            world, found = _analyse_if_open(self._states[recorded.name], recorded, this)
            if recorded.is_dry_run:
                shortfalls.append(ShortfallReview(recorded, world))
                found = shortfalls[-1].kept(found)
            lost_a_node = any(node.node in gone for node in recorded.nodes.values())
            if succeeded and (lost_a_node or _was_restarted(recorded, worlds)):
                result.survived_errors |= first_error(found) is not None
                found = [_survived(each) if each.is_error else each for each in found]
            timing = self._states[recorded.name].slowness.timing
            analysed.append(AnalysedWorld(recorded, world, found, timing))
        gaps = recording_gaps(nodes, worlds, stale, running, final)
        for recorded in worlds:
            state = self._states[recorded.name]
            gaps += [*state.comparison.gaps(recorded), *state.fingerprints.gaps(recorded)]
            gaps += [*state.sites.gaps(recorded), *state.slowness.gaps]
        gaps += [gap for group in across for gap in group.gaps()]
        observations, report = report_on(analysed, spanning)
        groups = (*report.groups, *(group.listed() for group in across))
        reviews = [(recorded, self._states[recorded.name].replicas) for recorded in worlds]
        stages, uncompared = coverage(reviews, report.findings) if final else ([], [])
        gaps = [*report.gaps, *gaps, *uncompared]
        report = replace(report, groups=groups, gaps=distinct(gaps), stages=tuple(stages))
        result.found = SourceReport(observations, with_shortfalls(report, shortfalls, final))
        return result

    def _stale(self, nodes: Sequence[NodeState], now: float, final: bool) -> set[str]:
        """Return the nodes whose news is old. Their clocks differ, so only ours is used."""
        for node in nodes:
            if self._beats.get(node.node) != node.beat:
                self._beats[node.node], self._heard_at[node.node] = node.beat, now
        return {
            node.node
            for node in nodes
            if not node.is_finished and not any(rank.stopped_for for rank in node.ranks[-1:])
            if final or now - self._heard_at[node.node] > _SILENT_AFTER_S
        }


def _analyse_if_open(state: _WorldState, recorded: RecordedWorld, this: _Round) -> _Analysis:
    """A world whose ranks have all ended is analysed again only for the final report."""
    if state.closed and not this.final:
        return state.closed
    world, found = _analyse(state, recorded, this)
    is_over = all(summary.ending for summary in recorded.ranks.values())
    state.closed = (world, found) if is_over and len(world.ranks) == recorded.size else None
    return world, found


def _analyse(state: _WorldState, recorded: RecordedWorld, this: _Round) -> _Analysis:
    differing = state.comparison.update(recorded, this.now, this.final)
    mismatches = allowing_for_graphs(find_mismatches(differing), differing, recorded)
    crossed = state.sites.observations(recorded, this.now, this.final)
    if errors_in(mismatches):
        recorded.mismatched_at = state.comparison.mismatched_at(recorded)
    world = world_of(recorded)
    is_confirmed = _confirm(state, recorded, world) or this.final
    hazards = state.hazards.findings(recorded, world)
    data = state.fingerprints.findings(recorded, world, this.now, this.final)
    away = [rank for rank, s in recorded.ranks.items() if s.recording in this.waiting_across]
    waiting = review_waiting(recorded, world, this.limits, is_confirmed, this.stale, away)
    waiting = review_workers(recorded, world, waiting, this.limits, this.final)
    waits = [
        with_branch(world, or_doubtful_mismatch(state.comparison, recorded, each))
        for each in waiting.findings
    ]
    mismatches, waits = (
        [with_uneven_steps(recorded, world, each) for each in kind] for kind in (mismatches, waits)
    )
    found = WorldFindings(hazards, mismatches, data, waits, crossed, differing)
    observed = observe_world(recorded, world, found, state.comparison, this.final, this.succeeded)
    errors = [each for each in observed if each.is_error]
    unreduced = unreduced_gradients(recorded, world, this.final)
    misuse = errors_in([*hazards, *mismatches, *findings_of(crossed), *data, *unreduced])
    observations = [
        *errors,
        *map(observe, unreduced),
        *map(observe, state.replicas.findings(recorded, world, misuse, this.final)),
        *map(observe, review_backends(recorded, this.limits)),
        *observed[len(errors) :],
        *map(observe, state.slowness.update(recorded, this.now, this.final, bool(errors))),
    ]

    this.result.is_stalled |= waiting.is_stalled
    is_hung = waiting.is_hung or (
        is_confirmed
        and bool(recorded.mismatched_at or any(lost_messages(recorded, world)))
        and is_stuck(recorded, world)
    )
    if (is_hung or waiting.is_past_limit) and not _is_launchers_turn(state, recorded, this.now):
        _order_stop(recorded, "stall" if waiting.is_past_limit else "hang", this.result)
    return world, observations


def _analyse_across(state: _WorldState, group: CrossWorldGroup, this: _Round) -> list[Finding]:
    """Analyse only the calls. Each member's own world tells of its exceptions and its end."""
    recorded = group.recorded
    mismatches = find_mismatches(state.comparison.update(recorded, this.now, this.final))
    world = world_of(recorded)
    misuse = [*state.hazards.findings(recorded, world), *mismatches]
    ranks = world.ranks.values()
    if not any(each.blocked_in for each in ranks) or any(each.status == "died" for each in ranks):
        return misuse
    this.waiting_across.update(recorded.ranks[s.rank].recording for s in ranks if s.blocked_in)
    waiting = review_waiting(recorded, world, this.limits, False, this.stale)
    this.result.is_stalled |= waiting.is_stalled
    if waiting.is_past_limit:
        _order_stop(recorded, "stall", this.result)
    return misuse if errors_in(misuse) else [*waiting.findings, *misuse]


def _order_stop(recorded: RecordedWorld, reason: StopReason, result: AnalysisResult) -> None:
    for rank, summary in recorded.ranks.items():
        result.stop[summary.addressee(recorded.nodes[rank].node)] = reason


def _confirm(state: _WorldState, recorded: RecordedWorld, world: World) -> bool:
    """Nodes speak at different moments, so a hang counts once all have spoken again, unmoved."""
    positions = {r: recorded.ranks[r].progress for r, s in world.ranks.items() if s.blocked_in}
    if positions != state.positions:
        state.positions = positions
        state.beats = {recorded.nodes[rank].node: recorded.nodes[rank].beat for rank in positions}
    nodes = (recorded.nodes[rank] for rank in positions)
    return all(n.is_finished or n.beat >= state.beats[n.node] + _CONFIRMING_BEATS for n in nodes)


def _is_launchers_turn(state: _WorldState, recorded: RecordedWorld, now: float) -> bool:
    """Once a rank has failed, it is for the launcher to end or restart the job."""
    dead = [s for s in recorded.ranks.values() if has_failed(s) or s.exit_code]
    if not dead:
        return False
    state.first_death = now if state.first_death is None else state.first_death
    may_restart = any(s.ending and s.restart < s.max_restarts for s in dead)
    return may_restart or now - state.first_death < _LAUNCHERS_TURN_S


def _was_restarted(recorded: RecordedWorld, worlds: Sequence[RecordedWorld]) -> bool:
    restart = max(summary.restart for summary in recorded.ranks.values())
    return any(summary.restart > restart for each in worlds for summary in each.ranks.values())


def _survived(error: Observation) -> Observation:
    note = "The launcher restarted the job, which then finished."
    return error.amended(severity="warning", context=(*error.finding.context, note))
