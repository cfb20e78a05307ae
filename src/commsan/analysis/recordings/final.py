"""The final report on a run: its recordings, with what was seen live, its dumps and its output."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.crossings.wording import CAUSE as CROSSED
from commsan.analysis.dry_run.coverage import with_coverage
from commsan.analysis.dry_run.cuts import cuts_of
from commsan.analysis.dump_times.slowness import with_slowness
from commsan.analysis.dumps import explain_dumps
from commsan.analysis.findings import errors_in, names_a_branch
from commsan.analysis.logs.report import explain_logs
from commsan.analysis.recordings.analyzer import AnalysisResult
from commsan.analysis.recordings.server_logs import with_engines_errors
from commsan.analysis.recordings.silent_nodes import with_silent_nodes
from commsan.analysis.recordings.stall_history import has_ended, stall_key
from commsan.analysis.recordings.worlds import former_ranks, left_behind, recorded_worlds
from commsan.analysis.shortfalls.logged import review_logged
from commsan.analysis.verdict.causality import explains, without_covered_warnings
from commsan.analysis.verdict.merge import merge_reports
from commsan.analysis.verdict.observation import (
    Facts,
    Kind,
    Observation,
    SourceReport,
    findings_of,
    first_error,
    kind_of,
    observe,
)
from commsan.analysis.verdict.rules import SYMPTOM
from commsan.model.dumped import Dumped
from commsan.model.finding import Finding
from commsan.model.logs import JobLogs
from commsan.model.recording import LeaderMessage, NodeState
from commsan.model.report import Report

_OUTPUTS_READ = 16
# Where the records name a root cause, they have seen all that a log could say of these.
_RECORDED = (
    "collective.",
    "p2p.",
    "group.",
    "deadlock.",
    "timeout.",
    "peer.",
    "error.",
    "process.terminated",
)
# A log warns of these because it cannot tell whether they ended the job.
_SETTLED_BY_STATUS = ("process.exception", "process.terminated", "peer.lost")


class FinalAnalysis:
    """Says which further evidence of a run is worth reading, and joins it to the recordings'."""

    def __init__(
        self, result: AnalysisResult, nodes: Sequence[NodeState], messages: Sequence[LeaderMessage]
    ) -> None:
        self._result, self._nodes = result, nodes
        self._observations = _with_what_was_seen_live(result.found, nodes, messages)
        # A wrong result does not say why the job ended.
        error = first_error(e for e in self._observations if e.kind is not Kind.WRONG_RESULT)
        self._root = error.finding if error else None

    def needs_dumps(self) -> bool:
        is_unexplained = self._root is not None and kind_of(self._root) in {Kind.HANG, *SYMPTOM}
        return self._result.uses_nccl and is_unexplained and _dumps_can_be_paired(self._nodes)

    def needs_device_times(self) -> bool:
        """After a restart, the dumps may be those of an attempt that is over."""
        timing = self._result.report.timing
        if self._nodes[0].dry_run:
            return False
        if not self._result.uses_nccl or (timing and timing.source != "launch"):
            return False
        has_restarted = any(recorded.attempt for recorded in recorded_worlds(self._nodes))
        return not has_restarted and _dumps_can_be_paired(self._nodes)

    def outputs_to_read(self) -> list[NodeState]:
        """Return the nodes of the blamed ranks first, and then those that failed."""
        node, known = self._nodes[0], self._result.report.dry_run
        if node.dry_run and (cuts_of(node) or (known and known.gap) or not node.status):
            return []  # it would only tell of this machine, or of how we ended the job
        blamed = set(self._root.ranks if self._root else ())

        def key(node: NodeState) -> tuple[bool, bool, int]:
            ranks = [summary.rank for summary in node.ranks]
            return blamed.isdisjoint(ranks), not node.status, min(ranks, default=0)

        return sorted(self._nodes, key=key)[:_OUTPUTS_READ]

    def report(
        self, dumps: Dumped | None, output: JobLogs | None, running: Sequence[NodeState]
    ) -> Report:
        added = [explain_dumps(dumps.worlds, None)] if dumps and self.needs_dumps() else []
        observations = self._observations
        if output:
            logged = explain_logs(output, self._result.report.versions)
            worlds = recorded_worlds(self._nodes)
            observations, rest = with_engines_errors(worlds, observations, logged.observations)
            added.append(logged._replace(observations=self._not_yet_known(rest)))
        # The recordings' own gaps and scope say what was seen of the run.
        added = [
            each._replace(overview=replace(each.overview, gaps=(), scope="")) for each in added
        ]
        recorded = SourceReport(observations, self._result.found.overview)
        report = merge_reports([recorded, *added])
        if dumps and self.needs_device_times():
            report = with_slowness(report, dumps.times, attempt=0)
        if output and self._nodes[0].dry_run:
            report = review_logged(report, findings_of(observations), output)
        report = with_silent_nodes(report, self._nodes, running)
        return with_coverage(report, self._nodes, final=True)

    def _not_yet_known(self, logged: Sequence[Observation]) -> list[Observation]:
        """A job that succeeds may print errors that it got over, and the records know settings."""
        summaries = [summary for node in self._nodes for summary in node.ranks]
        failed = {node.node for node in self._nodes if node.status}
        worlds = recorded_worlds(self._nodes)
        has_failed = bool(failed and failed - left_behind(worlds))
        renumbered = {
            (error.cause, rank)
            for error in errors_in(each.finding for each in self._observations)
            for recorded in worlds
            for rank in former_ranks(recorded, error.ranks).values()
        }
        is_explained = self._root is not None and self._root.certainty != "possible"
        # A log cannot tell that such a crash came after the rank had left.
        crashed_late = any(s.ending and s.ending.at_shutdown for s in summaries)
        warned = {each.finding.cause for each in self._observations if not each.is_error}
        if any(summary.stopped_for for summary in summaries):
            warned.add("process.terminated")  # that was us

        def is_new(seen: Observation) -> bool:
            cause = seen.finding.cause
            if self._root and crashed_late and cause == "process.crash":
                return False
            if any((cause, rank) in renumbered for rank in seen.finding.ranks):
                return False
            if seen.is_error:
                return has_failed and not (is_explained and cause.startswith(_RECORDED))
            if not has_failed and cause in _SETTLED_BY_STATUS:
                return False
            return cause not in warned and not (
                self._result.survived_errors and seen.kind in SYMPTOM
            )

        return list(filter(is_new, logged))


def _dumps_can_be_paired(nodes: Sequence[NodeState]) -> bool:
    """Two worlds of one node write to the same files, and dumps miss uncounted calls as we do."""
    for node in nodes:
        writers = {(summary.rank, summary.generation, summary.pid) for summary in node.ranks}
        is_shared = len(writers) > len({(rank, generation) for rank, generation, _ in writers})
        if is_shared or any(summary.uncounted for summary in node.ranks):
            return False
    return True


def _with_what_was_seen_live(
    found: SourceReport, nodes: Sequence[NodeState], messages: Sequence[LeaderMessage]
) -> list[Observation]:
    """Add what only the leader could know, or what it proved from records that are now gone."""
    best_first = sorted(messages, key=lambda m: (-len(m.finished_nodes), m.lowest_rank))
    seen = [finding for message in best_first for finding in message.findings]
    is_cut_short = any(not node.is_finished or cuts_of(node) for node in nodes)
    was_stopped = any(node.is_finished and node.status is None for node in nodes)
    last = [
        m for m in best_first[:1] if m.finished_nodes or is_cut_short or (m.stop and was_stopped)
    ]
    errors = errors_in(finding for message in last for finding in message.findings)
    observations = _as_read_in_the_source(found.observations, errors)
    root = first_error(observations)
    proof = next((finding for finding in errors if finding.certainty == "proven"), None)
    is_proven = root is not None and root.finding.certainty == "proven"
    if proof and not is_proven and not _was_survived(proof, observations):
        live = observe(proof, facts=Facts(seen_live=True))
        rest = (each for each in observations if not explains(live, observe(each.finding)))
        observations = [live, *rest]
    elif root is None and was_stopped and errors and not cuts_of(nodes[0]):
        observations[:0] = map(observe, errors)
    elif root is None and not found.overview.groups:
        observations += [observe(f) for f in seen if f.cause == "rendezvous.incomplete"][:1]
    if not any(each.kind is Kind.CROSSED_CALLS for each in observations):
        told = (finding for message in last for finding in message.findings)
        observations += [observe(f) for f in told if f.cause == CROSSED and f.severity == "warning"]
    keys = {stall_key(each.finding) for each in observations}
    for finding in seen:
        is_straggler = finding.cause == "process.slow" and not finding.sides
        if (is_straggler or has_ended(finding)) and stall_key(finding) not in keys:
            keys.add(stall_key(finding))
            observations.append(observe(finding))
    return observations


def _as_read_in_the_source(
    found: Sequence[Observation], errors: Sequence[Finding]
) -> list[Observation]:
    """Take the leader's word on calls and waits, if it read source that is now changed or gone."""
    kinds = (Kind.MISMATCH, Kind.HANG)
    ours = [e for e in found if e.is_error and (e.kind in kinds or e.facts.in_cleanup)]
    theirs = [observe(error) for error in errors if kind_of(error) in kinds]

    def depth(observations: Sequence[Observation]) -> tuple[bool, bool]:
        findings = findings_of(observations)
        is_out_of_step = any(each.cause == "collective.op-mismatch" for each in findings)
        return any(map(names_a_branch, findings)), is_out_of_step

    if not ours or depth(ours)[0] or depth(ours) >= depth(theirs):
        return list(found)
    first = found.index(ours[0])
    rest = (each for each in found[first:] if each not in ours)
    return without_covered_warnings([*found[:first], *theirs, *rest])


def _was_survived(proof: Finding, observations: Sequence[Observation]) -> bool:
    """The same proof is there as a warning where the job was restarted and then finished."""
    key = proof.cause, proof.attempt, "proven"
    return any(
        (e.finding.cause, e.finding.attempt, e.finding.certainty) == key for e in observations
    )
