"""The verdict on a run, from its supervisors' states: live, at its end, or long afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.describe import distinct
from commsan.analysis.hangs.search import hang_fallout
from commsan.analysis.matching.faults import find_mismatches
from commsan.analysis.overview import overview
from commsan.analysis.recordings import failures
from commsan.analysis.recordings.backends import review_backends
from commsan.analysis.recordings.comparison import Comparison, Fetch
from commsan.analysis.recordings.cross_world import CrossWorldGroup, cross_world_groups
from commsan.analysis.recordings.fingerprints.review import FetchFingerprints, FingerprintReview
from commsan.analysis.recordings.gaps import recording_gaps
from commsan.analysis.recordings.hazards import HazardReview, lost_messages
from commsan.analysis.recordings.states import world_of
from commsan.analysis.recordings.stragglers import Stragglers
from commsan.analysis.recordings.waiting import is_stuck, review_waiting
from commsan.analysis.recordings.worlds import (
    RecordedWorld,
    has_caught_its_error,
    has_ended_well,
    has_failed,
    left_behind,
    lost_its_peers,
    recorded_worlds,
)
from commsan.analysis.settings.review import review_settings
from commsan.knowledge.known_bugs.catalogue import advice_for
from commsan.model.config import JobConfig, Setting
from commsan.model.finding import Fallout, Finding
from commsan.model.grades import SEVERITIES
from commsan.model.ops import World
from commsan.model.recording import Limits, NodeState, StopReason
from commsan.model.report import Report

OUTLIVED = "The launcher restarted the job, which then finished."
_SILENT_AFTER_S = 10.0
_CONFIRMING_BEATS = 2
_LAUNCHERS_TURN_S = 10.0


@dataclass
class AnalysisResult:
    report: Report
    stop: dict[str, StopReason] = field(default_factory=dict)  # the ranks that will never finish
    is_stalled: bool = False
    uses_nccl: bool = False


class _Look(NamedTuple):
    limits: Limits
    now: float
    final: bool
    succeeded: bool
    stale: set[str]
    waiting_across: set[str]  # the recordings of ranks that wait in a group that spans worlds


class _Case:
    """What is remembered of one world between two looks."""

    def __init__(self, fetch: Fetch, fetch_fingerprints: FetchFingerprints) -> None:
        self.comparison = Comparison(fetch)
        self.hazards = HazardReview(fetch)
        self.fingerprints = FingerprintReview(fetch_fingerprints)
        self.stragglers = Stragglers()
        self.positions: dict[int, int] = {}
        self.beats: dict[str, int] = {}
        self.first_death: float | None = None
        self.closed: tuple[World, list[Finding]] | None = None


class Analyzer:
    def __init__(self, fetch: Fetch, fetch_fingerprints: FetchFingerprints) -> None:
        self._fetchers = fetch, fetch_fingerprints
        self._cases: dict[str, _Case] = {}
        self._heard: dict[str, tuple[int, float]] = {}

    def examine(
        self, nodes: Sequence[NodeState], now: float, final: bool = False
    ) -> AnalysisResult:
        """`now` is in seconds by any one clock. With `final`, no more news is to come."""
        stale = self._stale(nodes, now, final)
        worlds = recorded_worlds(nodes)
        gone = left_behind(worlds) if final else set()
        statuses = {node.status for node in nodes if node.is_finished and node.node not in gone}
        succeeded = final and statuses == {0}
        look = _Look(nodes[0].limits, now, final, succeeded, stale, set())
        ruling = AnalysisResult(Report(), uses_nccl=any(recorded.runs_ahead for recorded in worlds))
        across = cross_world_groups(nodes)
        every = [*worlds, *(group.recorded for group in across)]
        self._cases = {c.name: self._cases.get(c.name) or _Case(*self._fetchers) for c in every}
        for recorded in every:
            recorded.stale = stale
            recorded.may_succeed = succeeded or not final or has_ended_well(recorded)
        spanning = [
            group.translated(finding)
            for group in across
            if not group.is_ambiguous
            for finding in _judge_across(self._cases[group.recorded.name], group, look, ruling)
        ]
        judged: list[tuple[RecordedWorld, World, list[Finding]]] = []
        for recorded in worlds:
            case = self._cases[recorded.name]
            if case.closed and not final:
                world, findings = case.closed
            else:
                mismatches = find_mismatches(case.comparison.update(recorded, now, final))
                recorded.mismatched_at = (
                    case.comparison.mismatched_at(recorded) if _errors(mismatches) else {}
                )
                world = world_of(recorded)
                findings = _judge(case, recorded, world, mismatches, look, ruling)
                is_over = all(summary.ending for summary in recorded.ranks.values())
                case.closed = (
                    (world, findings) if is_over and len(world.ranks) == recorded.size else None
                )
            lost_a_node = any(node.node in gone for node in recorded.nodes.values())
            if succeeded and (lost_a_node or _was_restarted(recorded, worlds)):
                findings = [_outlived(finding) for finding in findings]
            judged.append((recorded, world, findings))
        gaps = recording_gaps(nodes, worlds, stale)
        for recorded in worlds:
            case = self._cases[recorded.name]
            gaps += [*case.comparison.gaps(recorded), *case.fingerprints.gaps(recorded)]
        gaps += [gap for group in across for gap in group.gaps()]
        report = _report(judged, spanning) if judged else Report(scope="no ranks")
        groups = (*report.groups, *(group.listed() for group in across))
        ruling.report = replace(report, groups=groups, gaps=distinct([*report.gaps, *gaps]))
        return ruling

    def _stale(self, nodes: Sequence[NodeState], now: float, final: bool) -> set[str]:
        """Return the nodes whose news is old. Their clocks differ, so only ours is used."""
        for node in nodes:
            if self._heard.get(node.node, (-1, 0))[0] != node.beat:
                self._heard[node.node] = node.beat, now
        return {
            node.node
            for node in nodes
            if not node.is_finished and not any(rank.stopped_for for rank in node.ranks[-1:])
            if final or now - self._heard[node.node][1] > _SILENT_AFTER_S
        }


def _judge(
    case: _Case,
    recorded: RecordedWorld,
    world: World,
    mismatches: list[Finding],
    look: _Look,
    ruling: AnalysisResult,
) -> list[Finding]:
    limits, now, final, succeeded, stale, waiting_across = look
    is_confirmed = _confirm(case, recorded, world) or final
    hazards = case.hazards.findings(recorded, world)
    data = case.fingerprints.findings(recorded, world, now, final)
    away = [rank for rank, summary in recorded.ranks.items() if summary.recording in waiting_across]
    waiting = review_waiting(recorded, world, limits, is_confirmed, set() if final else stale, away)
    waiting.findings = [_or_doubtful_mismatch(case, recorded, each) for each in waiting.findings]
    misuse, hangs = _errors([*hazards, *mismatches]), _errors(waiting.findings)
    suspects = {rank for finding in (*_errors(mismatches), *hangs) for rank in finding.ranks}
    handled = failures.handled_out_of_step(recorded, world, suspects)
    own = failures.own_failures(recorded, world, handled)
    own = own or failures.signalled_alone(recorded, world, hangs)
    has_victims = any(
        lost_its_peers(summary)
        and not (final and recorded.may_succeed and has_caught_its_error(summary))
        for summary in recorded.ranks.values()
    )
    if (succeeded or not final) and not has_victims and not hangs:
        # Servers and Ray end their workers with SIGKILL, and nothing is wrong.
        crashes = (f for f in own if f.cause == "process.crash")
        harmless = [f for f in crashes if succeeded or f.certainty == "possible"]
        own = [finding for finding in own if finding not in harmless]
    if handled:
        misuse = _errors(hazards)

    errors = _in_causal_order(recorded, world, misuse or _errors(data), own, hangs)
    if misuse:
        spoiled = (Fallout(summary=finding.summary) for finding in _errors(data))
        evidence = (each for finding in _errors(data) for each in finding.evidence)
        errors[0] = replace(
            errors[0],
            fallout=(*spoiled, *errors[0].fallout),
            evidence=(*errors[0].evidence, *evidence),
        )
    if not errors and final and not succeeded:
        last = failures.crashed_at_shutdown(recorded, world) or failures.bare_symptom(
            recorded, world
        )
        errors = [_or_doubtful_mismatch(case, recorded, last)] if last else []
    lesser = [f for f in (*hazards, *mismatches, *data, *waiting.findings) if f.severity != "error"]
    if errors:
        lesser = [f for f in lesser if f.cause != "process.slow" and f.cause != errors[0].cause]
    findings = [
        *errors,
        *review_backends(recorded, limits),
        *lesser,
        *case.stragglers.update(recorded),
    ]

    ruling.is_stalled |= waiting.is_stalled
    is_hung = waiting.is_hung or (
        is_confirmed
        and bool(recorded.mismatched_at or any(lost_messages(recorded, world)))
        and is_stuck(recorded, world)
    )
    if (is_hung or waiting.is_past_limit) and not _is_launchers_turn(case, recorded, now):
        _order_stop(recorded, "stall" if waiting.is_past_limit else "hang", ruling)
    return findings


def _judge_across(
    case: _Case, group: CrossWorldGroup, look: _Look, ruling: AnalysisResult
) -> list[Finding]:
    """Judge only the calls. Each member's own world tells of its exceptions and its end."""
    recorded = group.recorded
    mismatches = find_mismatches(case.comparison.update(recorded, look.now, look.final))
    world = world_of(recorded)
    misuse = [*case.hazards.findings(recorded, world), *mismatches]
    states = world.ranks.values()
    if not any(state.blocked_in for state in states) or any(s.status == "died" for s in states):
        return misuse
    look.waiting_across.update(recorded.ranks[s.rank].recording for s in states if s.blocked_in)
    waiting = review_waiting(
        recorded, world, look.limits, False, set() if look.final else look.stale
    )
    ruling.is_stalled |= waiting.is_stalled
    if waiting.is_past_limit:
        _order_stop(recorded, "stall", ruling)
    return misuse if _errors(misuse) else [*waiting.findings, *misuse]


def _order_stop(recorded: RecordedWorld, reason: StopReason, ruling: AnalysisResult) -> None:
    for rank, summary in recorded.ranks.items():
        ruling.stop[summary.addressee(recorded.nodes[rank].node)] = reason


def _or_doubtful_mismatch(case: _Case, recorded: RecordedWorld, finding: Finding) -> Finding:
    """Where nothing else explains a wait, offer a difference that uncounted calls could explain."""
    if finding.cause != "timeout.unexplained":
        return finding
    for mismatch in _errors(find_mismatches(case.comparison.doubtful(recorded)))[-1:]:
        doubt = "Graph replays or other calls that are not counted may explain this difference."
        context = (*mismatch.context, doubt)
        return replace(mismatch, severity=finding.severity, certainty="possible", context=context)
    return finding


def _errors(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def _confirm(case: _Case, recorded: RecordedWorld, world: World) -> bool:
    """Nodes speak at different moments, so a hang counts once all have spoken again, unmoved."""
    positions = {r: recorded.ranks[r].position for r, s in world.ranks.items() if s.blocked_in}
    if positions != case.positions:
        case.positions = positions
        case.beats = {recorded.nodes[rank].node: recorded.nodes[rank].beat for rank in positions}
    nodes = (recorded.nodes[rank] for rank in positions)
    return all(n.is_finished or n.beat >= case.beats[n.node] + _CONFIRMING_BEATS for n in nodes)


def _is_launchers_turn(case: _Case, recorded: RecordedWorld, now: float) -> bool:
    """Once a rank has failed, it is for the launcher to end or restart the job."""
    dead = [s for s in recorded.ranks.values() if has_failed(s) or s.exit_code]
    if not dead:
        return False
    case.first_death = now if case.first_death is None else case.first_death
    may_restart = any(s.ending and s.restart < s.max_restarts for s in dead)
    return may_restart or now - case.first_death < _LAUNCHERS_TURN_S


def _in_causal_order(
    recorded: RecordedWorld,
    world: World,
    misuse: list[Finding],
    own: list[Finding],
    hangs: list[Finding],
) -> list[Finding]:
    """Return the errors that stand alone, with what followed from the first folded under it."""
    roots = list(misuse)
    effects: list[Finding] = []
    for finding in own:
        # Wrong data crashes its receiver, or fails an assertion there, within a few calls.
        lines = {(site.file, site.line) for root in misuse for site in root.sites}
        recent = (op for rank in finding.ranks for op in recorded.ranks[rank].recent)
        is_near = any((f.file, f.line) in lines for op in recent for f in op.frames)
        follows = bool(misuse) and (finding.cause == "process.crash" or is_near)
        (effects if follows else roots).append(finding)
    if not roots:
        roots, hangs = hangs, []
    if not roots:
        return []
    root = roots[0]
    fallout = [*(root.fallout or hang_fallout(world, root.ranks))]
    fallout += [Fallout(summary=effect.summary) for effect in effects]
    told = {rank for each in fallout for rank in each.ranks}
    told.update(rank for finding in (*effects, *roots) for rank in finding.ranks)
    fallout += failures.suffering(recorded, told)
    unexplained = [hang for hang in hangs if told.isdisjoint(hang.ranks) and not misuse]
    return [replace(root, fallout=tuple(fallout)), *roots[1:], *unexplained]


def _was_restarted(recorded: RecordedWorld, worlds: Sequence[RecordedWorld]) -> bool:
    def restarts(each: RecordedWorld) -> int:
        return max(summary.restart for summary in each.ranks.values())

    return any(restarts(other) > restarts(recorded) for other in worlds)


def _outlived(finding: Finding) -> Finding:
    if finding.severity != "error":
        return finding
    return replace(finding, severity="warning", context=(*finding.context, OUTLIVED))


def _report(
    judged: list[tuple[RecordedWorld, World, list[Finding]]], spanning: list[Finding]
) -> Report:
    ranked = sorted(judged, key=lambda each: -each[0].attempt)
    widest = max(ranked, key=lambda each: (each[0].attempt, each[0].size))
    recorded, world, _ = next((each for each in ranked if _errors(each[2])), widest)
    first = recorded.ranks[min(recorded.ranks)]
    config = JobConfig(
        variables={name: Setting(value) for name, value in first.variables.items()},
        versions={name: Setting(value) for name, value in first.versions.items()},
        arguments=tuple(map(Setting, first.arguments)),
        nodes=len({summary.host for summary in recorded.ranks.values()}),
        complete=True,
    )
    once: dict[object, Finding] = {}
    for each, _, findings in ranked:
        for finding in findings:
            key = finding.summary, finding.sites[:1], finding.severity == "error" and each.attempt
            once.setdefault(key, _completed(finding, each, config))
    # The job is running, so a setting that cannot work is evidently not fatal to it.
    settings = [
        replace(finding, severity="warning") if finding.severity == "error" else finding
        for finding in (review_settings(config) if first.variables else ())
    ]
    ordered = sorted(
        [*spanning, *once.values(), *settings], key=lambda f: SEVERITIES.index(f.severity)
    )
    return replace(overview(world, ordered), versions=first.versions, settings=first.variables)


def _completed(finding: Finding, recorded: RecordedWorld, config: JobConfig) -> Finding:
    culprits = [recorded.ranks[rank] for rank in finding.ranks if rank in recorded.ranks]
    files = {site.file for site in finding.sites}
    files.update(frame.file for each in culprits[:4] for op in each.recent for frame in op.frames)
    return replace(
        finding,
        pods=distinct(summary.pod for summary in culprits if summary.pod),
        fix=(*advice_for(finding.cause, config, files), *finding.fix),
    )
