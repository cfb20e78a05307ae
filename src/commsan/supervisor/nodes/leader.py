"""The leading supervisor's work: it has all nodes' states analysed, and tells them what to do."""

import contextlib
import math
import time
from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.dry_run.coverage import with_coverage
from commsan.analysis.recordings.launcher import LauncherWait, explain_launcher_wait
from commsan.analysis.recordings.silent_nodes import with_silent_nodes
from commsan.analysis.recordings.stall_history import StallHistory
from commsan.analysis.verdict.action import with_action
from commsan.analysis.verdict.suppressions import suppress
from commsan.knowledge.masking import without_secrets
from commsan.model.collector import without_collector
from commsan.model.recording import LeaderMessage, NodeState, StopReason
from commsan.model.report import Report
from commsan.readers.recording.reader import Recorded
from commsan.supervisor.final_report import analyzer_for, final_report
from commsan.supervisor.nodes.publisher import Publisher
from commsan.supervisor.notifier import Notifier
from commsan.supervisor.options import RunOptions
from commsan.supervisor.report_files import ReportWriter

EVERY_WORLD = ""
NO_RANK = 1 << 20  # a node without ranks is the last to lead
SILENT_S = 10.0
_IN_FLIGHT_S = 0.5
_REPORT_EVERY_S = 30.0
_AT_REST_S = 2.0  # by then, a new finding has been told
_SETTLED_S = 10.0  # after a wait this long, no late rank is about to change the blame


class Leader:
    """Runs the analysis on the node that leads, and writes the reports."""

    def __init__(self, options: RunOptions, publisher: Publisher, notifier: Notifier) -> None:
        self._options, self._publisher, self._notifier = options, publisher, notifier
        self._analyzer = analyzer_for(publisher.files, read_source=True)
        self.reports = ReportWriter(notifier.say)
        self._stalls = StallHistory()
        self._message = LeaderMessage(lowest_rank=0, beat=0)
        self._written: object = None
        self._report_due = self._stall_due = 0.0
        self._changed_at = math.inf
        self._doubted_at: float | None = None
        self._heard: dict[str, tuple[int, float]] = {}

    def take_over(self, message: LeaderMessage) -> None:
        self._stalls.inherit(message.findings)
        self._notifier.take_as_told(message.findings)

    @without_collector()
    def tick(self, now: float) -> LeaderMessage:
        """Analyse the nodes' latest states, and publish the findings and any order to stop."""
        states, read_at = self.states(), time.monotonic()
        longest = max(summary.waited_s for state in states for summary in state.ranks)
        self._stall_due = read_at + self._options.limits.stall_after_s - longest
        result = self._analyzer.examine(states, now)
        is_worth_keeping = result.is_stalled and not self._options.dry_run
        findings = self._stalls.with_past(result.report.findings, is_worth_keeping)
        if self._message.stop and not result.report.root_cause:
            # The ranks are frozen a moment after the order, and may by then prove less.
            findings = (*(f for f in self._message.findings if f.severity == "error"), *findings)
        running = [states[0], *self.heard_since(read_at - SILENT_S, states)]
        report = with_silent_nodes(replace(result.report, findings=findings), states, running)
        report = self._prepared(with_coverage(report, states, final=False))
        steady = self._notifier.steady(report.findings, now)
        has_begun = result.is_stalled and not self._message.stalled
        if has_begun and self._options.limits.stall_after_s >= _SETTLED_S:
            steady = [finding for finding in report.findings if finding.severity != "note"]
        if self._awaits_news(report, running, read_at):
            steady = [finding for finding in steady if finding is not report.root_cause]
        stop = dict(result.stop) if report.root_cause else {}
        if (self._options.on_hang or ("report" if result.uses_nccl else "stop")) == "report":
            stop = {ranks: reason for ranks, reason in stop.items() if reason != "hang"}
        if self._options.halt and any(finding.severity == "error" for finding in steady):
            stop[EVERY_WORLD] = "error"
        if not stop:  # otherwise the final report follows at once
            self._notifier.tell(steady)
        return self._announce(report, now, stop, result.is_stalled)

    def tick_without_ranks(self, wait: LauncherWait | None, now: float) -> LeaderMessage:
        """Analyse a launcher that has started no rank. Each node does that for itself."""
        waiting = explain_launcher_wait(wait, self._options.limits) if wait else None
        findings = self._stalls.with_past([waiting] if waiting else [], bool(waiting))
        report = self._prepared(Report(findings=findings, scope="no ranks"))
        stop: dict[str, StopReason] = {EVERY_WORLD: "stall"} if report.root_cause else {}
        if waiting and not stop:
            self._notifier.tell([f for f in report.findings if f.severity == "warning"])
        return self._announce(report, now, stop, is_stalled=False)

    def stall_in_s(self) -> float:
        return self._stall_due - time.monotonic()

    def is_at_rest(self, now: float) -> bool:
        """Tell whether no other node has been heard, and the findings have stood for a while."""
        return not self._heard and now - self._changed_at > _AT_REST_S

    def claim(self) -> None:
        """Keep other nodes from stepping forward while this one concludes."""
        self._publish(self._message)

    def states(self) -> list[NodeState]:
        folder, now = self._publisher.folder, time.monotonic()
        others = folder.other_states() if folder else []
        for state in others:
            if self._heard.get(state.node, (-1,))[0] != state.beat:
                self._heard[state.node] = state.beat, now
        return [self._publisher.state, *others]

    def heard_since(self, moment: float, states: list[NodeState]) -> list[NodeState]:
        """Return the other nodes that have not finished, and have spoken since then."""
        return [s for s in states[1:] if not s.is_finished and self._heard[s.node][1] > moment]

    @without_collector()
    def close(self, states: list[NodeState], running: list[NodeState]) -> Report:
        """Write the report on the whole run."""
        folder = self._publisher.folder
        messages = [self._message, *(folder.other_messages().values() if folder else ())]
        report = self.concluded(Recorded(states, messages, self._publisher.files), running)
        if folder:
            report = self.reports.write_last(report, folder)
        finished = tuple(state.node for state in states if state.is_finished)
        self._publish(replace(self._message, findings=report.findings, finished_nodes=finished))
        return report

    def concluded(self, recorded: Recorded, running: Sequence[NodeState] = ()) -> Report:
        report = final_report(recorded, self._analyzer, time.monotonic(), running)
        status = self._publisher.state.status
        findings = self._stalls.with_past(report.findings, is_stalled=status is None)
        return self._prepared(replace(report, findings=findings))

    def _awaits_news(self, report: Report, running: list[NodeState], read_at: float) -> bool:
        """An unproven error may only be some node's old news, until all have spoken again."""
        if report.root_cause is None or report.root_cause.certainty == "proven":
            self._doubted_at = None
            return False
        self._doubted_at = self._doubted_at or read_at
        return len(self.heard_since(self._doubted_at + _IN_FLIGHT_S, running)) < len(running) - 1

    def _announce(
        self, report: Report, now: float, stop: dict[str, StopReason], is_stalled: bool
    ) -> LeaderMessage:
        shape = [
            report.scope,
            report.gaps,
            *((f.cause, f.severity, f.ranks) for f in report.findings),
        ]
        if shape != self._written:
            self._changed_at = now
        if shape != self._written or now > self._report_due:
            self._written, self._report_due = shape, now + _REPORT_EVERY_S
            if folder := self._publisher.folder:
                self.reports.write_live(report, folder)
        # An order stands, since a slow node may not have read it yet.
        stop = {**stop, **self._message.stop}
        self._publish(
            replace(self._message, findings=report.findings, stop=stop, stalled=is_stalled)
        )
        return self._message

    def _prepared(self, report: Report) -> Report:
        report = with_action(replace(report, command=self._options.command))
        return without_secrets(suppress(report, self._options.suppressions))

    def _publish(self, message: LeaderMessage) -> None:
        lowest = lowest_rank(self._publisher.state)
        self._message = replace(message, beat=message.beat + 1, lowest_rank=lowest)
        if folder := self._publisher.folder:
            with contextlib.suppress(OSError):
                folder.publish(self._message)


def lowest_rank(state: NodeState) -> int:
    """An elastic launcher assigns the ranks anew for each attempt, so only the last one counts."""
    latest = max((summary.generation for summary in state.ranks), default=0)
    ranks = [s for s in state.ranks if s.generation == latest or not s.max_restarts]
    largest = max((summary.size for summary in ranks), default=0)
    return min((summary.rank for summary in ranks if summary.size == largest), default=NO_RANK)
