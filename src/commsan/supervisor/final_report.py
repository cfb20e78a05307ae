"""The last word on a run: its recordings, joined with its own output and its dumps."""

import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from commsan.analysis.dumps import explain_dumps
from commsan.analysis.logs.report import explain_logs
from commsan.analysis.recordings.analyzer import OUTLIVED, Analyzer
from commsan.analysis.recordings.lost_nodes import with_running, with_silence
from commsan.analysis.recordings.stall_history import ENDED, place_of
from commsan.analysis.recordings.worlds import left_behind, recorded_worlds
from commsan.analysis.verdict.causality import HANGS, is_symptom
from commsan.analysis.verdict.merge import merge_reports
from commsan.model.finding import Finding, Gap
from commsan.model.ops import Op
from commsan.model.recording import LaneKey, NodeState, RankSummary
from commsan.model.report import Report
from commsan.readers.dumps.reader import DumpReader
from commsan.readers.logs.reader import LogReader
from commsan.readers.recording import stored
from commsan.readers.recording.fingerprints.log import fingerprint_fetcher
from commsan.readers.recording.reader import Recorded
from commsan.readers.source import HEAD_BYTES, Reader, Source, Unreadable

_OUTPUTS_READ = 16
# Where the records name a root cause, they have seen all that a log could say of these.
_RECORDED = re.compile(r"^(collective|p2p|group|deadlock|timeout|peer|error)\.|terminated$")


def judge_of(files: stored.Files, read_source: bool = False) -> Analyzer:
    def fetch(
        node: NodeState, summary: RankSummary, after: Mapping[LaneKey, int]
    ) -> tuple[list[Op], dict[int, int]]:
        segments = stored.segments_of(files(node.node), summary.recording)
        return stored.read_ops(segments, after, read_source)

    return Analyzer(fetch, fingerprint_fetcher(files, read_source))


def conclude(
    recorded: Recorded,
    judge: Analyzer | None = None,
    now: float = 0.0,
    running: Sequence[NodeState] = (),
) -> Report:
    """`judge` is the one that watched the run, if it is still at hand.

    Nodes that have not finished are taken to have gone silent, unless they are among `running`.
    """
    nodes = recorded.nodes
    ruling = (judge or judge_of(recorded.files)).examine(nodes, now, final=True)
    report = _with_what_was_seen_live(ruling.report, recorded)
    parts = [report]
    root = report.root_cause
    is_unexplained = root is not None and (root.cause in HANGS or is_symptom(root))
    if ruling.uses_nccl and is_unexplained and _dumps_can_be_paired(nodes):
        dumps = DumpReader()
        _feed(dumps, recorded, nodes)
        if dumped := dumps.finish([]):
            parts.append(replace(explain_dumps(dumped, None), gaps=(), scope=""))
    logs = LogReader()
    _feed(logs, recorded, _most_telling(nodes, report), only=stored.OUTPUT_FILE)
    gaps: list[Gap] = []
    if logged := logs.finish(gaps):
        parts.append(_what_output_adds(explain_logs(logged), report, nodes))
    return with_running(with_silence(merge_reports(parts), nodes, running), running)


def _dumps_can_be_paired(nodes: Sequence[NodeState]) -> bool:
    """Two worlds of one node write to the same files, and dumps miss uncounted calls as we do."""
    for node in nodes:
        writers = {(summary.rank, summary.generation, summary.pid) for summary in node.ranks}
        is_shared = len(writers) > len({writer[:2] for writer in writers})
        if is_shared or any(summary.uncounted for summary in node.ranks):
            return False
    return True


def _with_what_was_seen_live(report: Report, recorded: Recorded) -> Report:
    """Add what only a judge that watched could know, or proved from records that are now gone."""
    best_first = sorted(recorded.verdicts, key=lambda v: (-len(v.finished_nodes), v.lowest_rank))
    seen = [finding for verdict in best_first for finding in verdict.findings]
    findings, root = list(report.findings), report.root_cause
    is_cut_short = not all(node.is_finished for node in recorded.nodes)
    was_stopped = any(node.is_finished and node.status is None for node in recorded.nodes)
    last_words = [
        v for v in best_first[:1] if v.finished_nodes or is_cut_short or (v.stop and was_stopped)
    ]
    errors = [f for verdict in last_words for f in verdict.findings if f.severity == "error"]
    proof = next((finding for finding in errors if finding.certainty == "proven"), None)
    if proof and (root is None or root.certainty != "proven") and not _was_outlived(proof, report):
        findings = [proof, *(f for f in findings if not _is_weaker_view(f, proof))]
    elif root is None and was_stopped and errors:
        findings = [*errors, *findings]
    elif root is None and not report.groups:
        findings += [finding for finding in seen if finding.cause == "rendezvous.incomplete"][:1]
    places = {place_of(finding) for finding in findings}
    for finding in seen:
        is_straggler = finding.cause == "process.slow" and not finding.sides
        if (is_straggler or ENDED in finding.context) and place_of(finding) not in places:
            places.add(place_of(finding))
            findings.append(finding)
    return replace(report, findings=tuple(findings))


def _was_outlived(proof: Finding, report: Report) -> bool:
    return any(
        (finding.cause, finding.attempt, finding.certainty)
        == (proof.cause, proof.attempt, "proven")
        for finding in report.findings
    )


def _is_weaker_view(finding: Finding, proof: Finding) -> bool:
    is_about_waiting = finding.cause in (*HANGS, "process.slow") or is_symptom(finding)
    return finding.attempt == proof.attempt and (finding.cause == proof.cause or is_about_waiting)


def _most_telling(nodes: Sequence[NodeState], report: Report) -> list[NodeState]:
    blamed = set(report.root_cause.ranks if report.root_cause else ())

    def dullness(node: NodeState) -> tuple[bool, bool, int]:
        ranks = [summary.rank for summary in node.ranks]
        return blamed.isdisjoint(ranks), not node.status, min(ranks, default=0)

    return sorted(nodes, key=dullness)[:_OUTPUTS_READ]


def _what_output_adds(logged: Report, recorded: Report, nodes: Sequence[NodeState]) -> Report:
    """A job that succeeds may print errors that it got over, and the records know the settings."""
    failed = {node.node for node in nodes if node.status}
    has_failed = bool(failed and failed - left_behind(recorded_worlds(nodes)))
    known = {finding.cause for finding in recorded.findings if finding.severity != "error"}
    if any(summary.stopped_for for node in nodes for summary in node.ranks):
        known.add("process.terminated")  # that was us
    if any(OUTLIVED in finding.context for finding in recorded.findings):
        known.update(finding.cause for finding in logged.findings if is_symptom(finding))
    root = recorded.root_cause
    is_known = root is not None and root.certainty != "possible"
    # A log cannot tell that such a crash came after the rank had left.
    crashed_late = any(s.ending and s.ending.at_shutdown for node in nodes for s in node.ranks)
    findings = tuple(
        finding
        for finding in logged.findings
        if (has_failed if finding.severity == "error" else finding.cause not in known)
        if not (is_known and finding.severity == "error" and _RECORDED.search(finding.cause))
        if not (root and crashed_late and finding.cause == "process.crash")
    )
    return replace(logged, findings=findings, gaps=(), scope="")


def _feed(reader: Reader, recorded: Recorded, nodes: Iterable[NodeState], only: str = "") -> None:
    for node in nodes:
        for name, kept in recorded.files(node.node).items():
            if name.endswith(".segment") or only not in ("", name):
                continue
            try:
                with kept.open("rb") if isinstance(kept, Path) else io.BytesIO(kept) as stream:
                    head = stream.read(HEAD_BYTES)
                    stream.seek(0)
                    path = kept if isinstance(kept, Path) else None
                    source = Source(str(path or f"{node.node}/{name}"), head, stream, path)
                    if reader.accepts(source):
                        reader.read(source)
            except (OSError, Unreadable):
                continue  # these only add to the recordings
