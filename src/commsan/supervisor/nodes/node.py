"""One supervisor's share of a run: it publishes its ranks, and leads or follows the leader."""

import math
import threading
import time

from msgspec.structs import replace

from commsan.analysis.recordings.worlds import has_caught_its_error
from commsan.model.backends import traits_of
from commsan.model.recording import LeaderMessage, NodeState, RankSummary, StopReason
from commsan.model.report import Report
from commsan.readers.recording.reader import Recorded
from commsan.recorder import flight_recorder
from commsan.supervisor.job.process import JobProcess
from commsan.supervisor.job.rendezvous_watch import RendezvousWatch
from commsan.supervisor.nodes.election import Leadership
from commsan.supervisor.nodes.leader import EVERY_WORLD, SILENT_S, Leader, lowest_rank
from commsan.supervisor.nodes.publisher import Publisher
from commsan.supervisor.nodes.run_folder import RunFolder
from commsan.supervisor.notifier import Notifier
from commsan.supervisor.options import RunOptions
from commsan.supervisor.ranks.spool import Spool

_SHORTEST_BEAT_S, _LONGEST_BEAT_S = 0.3, 2.0
_CALM_BEAT_S = 1.8
_SMALL_WORLD = 16
_RENDEZVOUS_EVERY_S = 1.0
_LONGEST_DUMP_S = 5.0
_OTHERS_FINISH_S = 8.0
_OTHERS_FAIL_S = 3.0  # a scheduler is waiting for this node's status to end the rest
_WHY = {"hang": "it can never finish", "stall": "--stall-limit has passed", "error": "--halt"}


def beat_period(size: int) -> float:
    return min(_SHORTEST_BEAT_S * max(math.sqrt(size / 16), 1), _LONGEST_BEAT_S)


def rest_after(work_s: float, size: int, stall_in_s: float) -> float:
    """Keep to the period, but leave the job and our own draining some of the time.

    A long round is not begun just before the nodes' states would show a stall.
    """
    rest_s = max(beat_period(size) - work_s, min(work_s / 2, _LONGEST_BEAT_S))
    shown_in_s = stall_in_s + beat_period(size)
    return shown_in_s if 0 <= shown_in_s < rest_s + work_s else rest_s


class Node:
    """The loop of one node's supervisor, from its first rank to the final report."""

    def __init__(
        self, name: str, options: RunOptions, spool: Spool, job: JobProcess | None
    ) -> None:
        self._options, self._spool, self._job = options, spool, job
        self.notifier = Notifier(options, job.output.bytes_so_far if job else lambda: None)
        self.publisher = Publisher(name, options, spool, job, self.notifier.say)
        self._leader = Leader(options, self.publisher, self.notifier)
        self._leadership = Leadership()
        self._rendezvous, self._rendezvous_due = RendezvousWatch(), 0.0
        self._findings = 0
        self._was_stalled = self._has_told_settings = False

    @property
    def was_stopped(self) -> bool:
        """Tell whether it was we who ended the job."""
        return bool(self._job and self._job.was_stopped)

    def watch(self, done: threading.Event) -> None:
        pause, calm_until = _SHORTEST_BEAT_S, 0.0
        while not done.wait(pause):
            began = time.monotonic()
            if began < calm_until and self._spool.is_calm:
                continue
            self._beat(began)
            calm_until = began + _CALM_BEAT_S * self._may_skip_beats(began)
            pause = rest_after(time.monotonic() - began, self._size, self._leader.stall_in_s())

    def watch_dry_run(self, done: threading.Event) -> None:
        if self._options.dry_run and self._job:
            self._options.dry_run.watch(lambda: self.publisher.state, self._spool, self._job, done)

    def end(self, status: int | None) -> None:
        """Take in the last records. This touches no shared disk."""
        self._spool.drain()
        self.publisher.refresh()
        state = self.publisher.state
        if status is None:
            status = _likely_status(state.ranks)
        self.publisher.state = replace(
            state, is_finished=True, status=None if self.was_stopped else status
        )

    def finish(self) -> Report:
        """Publish this node's last state, and return the report on the whole run."""
        self.publisher.publish(with_output=True)
        state, folder = self.publisher.state, self.publisher.folder
        patience = (_OTHERS_FAIL_S if state.status else _OTHERS_FINISH_S) + 2 * self._period
        deadline = time.monotonic() + patience
        if folder and (report := self._await_leader(folder, deadline)):
            self.notifier.refer(report, folder.path.parent)
            return report
        self._leader.claim()
        states, first_read = self._leader.states(), time.monotonic()
        deadline = max(deadline, first_read + _OTHERS_FAIL_S)
        while time.monotonic() < deadline and self._is_awaiting(states, first_read):
            time.sleep(_SHORTEST_BEAT_S)
            states = self._leader.states()
        running = self._leader.heard_since(first_read, states)
        report = self._leader.close(states, running)
        if running and folder and not report.root_cause:
            self.notifier.say(f"the last node to end writes the report in {folder.path.parent}")
        else:
            self.notifier.conclude(report, self._leader.reports.whereabouts)
        return report

    def finish_from_memory(self) -> Report:
        """Report on this node alone, without touching --out."""
        leader = Leader(self._options, self.publisher.without_folder(), self.notifier)
        report = leader.concluded(Recorded([self.publisher.state], [], lambda node: {}))
        self.notifier.conclude(report, "")
        return report

    @property
    def _size(self) -> int:
        return max((summary.size for summary in self.publisher.state.ranks), default=1)

    @property
    def _period(self) -> float:
        return beat_period(self._size)

    def _may_skip_beats(self, now: float) -> bool:
        """A job that fills its cores pays for each beat, and no other node needs this one's."""
        living = [summary for summary in self.publisher.state.ranks if not summary.ending]
        return (
            not self._options.halt
            and self._size <= _SMALL_WORLD
            and self._spool.holds_whole_world
            and self._leader.is_at_rest(now)
            and not any(summary.waited_s for summary in living)
        )

    def _await_leader(self, folder: RunFolder, deadline: float) -> Report | None:
        """Return its last report, or the latest if it still runs, or None if it falls to us."""
        state = self.publisher.state
        while state.ranks and not self._leads():
            message, leader = self._leadership.message, self._leadership.leader
            if message and leader:
                is_running = not message.finished_nodes and self._leadership.heard_at > deadline
                is_final = state.node in message.finished_nodes
                report = folder.report_of(leader) if is_running or is_final else None
                if report or is_final:
                    return report
            time.sleep(_SHORTEST_BEAT_S)
        return None

    def _is_awaiting(self, states: list[NodeState], now: float) -> bool:
        """In a short job, a node may not even have made its folder yet."""
        ranks = {summary.rank for state in states for summary in state.ranks}
        may_come = time.monotonic() - now < 1 + self._period and 0 < len(ranks) < self._size
        return may_come or bool(self._leader.heard_since(now - SILENT_S, states))

    def _beat(self, now: float) -> None:
        self.publisher.refresh()
        if not self.publisher.state.ranks:
            self._watch_rendezvous(now)
            return
        self._tell_settings()
        if not self.publisher.publish():
            return
        if message := self._leader.tick(now) if self._leads() else self._leadership.message:
            self._obey(message)

    def _watch_rendezvous(self, now: float) -> None:
        if self._job and now > self._rendezvous_due:
            self._rendezvous_due = now + _RENDEZVOUS_EVERY_S
            wait = None if self._options.dry_run else self._rendezvous.poll(self._job.processes())
            message = self._leader.tick_without_ranks(wait, now)
            self.publisher.publish_start(message)
            if message.stop:
                self._stop(self._job, "stall", [], message)

    def _leads(self) -> bool:
        lowest, before = lowest_rank(self.publisher.state), self._leadership.message
        leads = self._leadership.is_ours(
            lowest, self._size, self.publisher.folder, time.monotonic()
        )
        if (message := self._leadership.message) and message is not before:
            self._leader.take_over(message)
        return leads

    def _tell_settings(self) -> None:
        torchs = (s for s in self.publisher.state.ranks if s.recorder != "plugin")
        first = next((s for s in torchs if s.rank == 0 and s.variables), None)
        if first and self._job and not self._has_told_settings and not self._options.dry_run:
            self._has_told_settings = True
            self.notifier.say(flight_recorder.describe(first.variables))

    def _obey(self, message: LeaderMessage) -> None:
        if len(message.findings) > self._findings:
            self.publisher.pin()
        if message.stalled and not self._was_stalled:
            self._spool.request_dumps()
            self.publisher.publish(with_output=True)  # a stalled job is often killed next
        self._findings, self._was_stalled = len(message.findings), message.stalled
        state = self.publisher.state
        living = [s for s in state.ranks if not s.ending and not s.stopped_for]
        reasons = (message.stop.get(summary.addressee(state.node)) for summary in living)
        reason = next(filter(None, reasons), None) or message.stop.get(EVERY_WORLD)
        if reason and self._job and not self._job.was_stopped:
            self._stop(self._job, reason, living, message)

    def _stop(
        self, job: JobProcess, reason: StopReason, living: list[RankSummary], message: LeaderMessage
    ) -> None:
        self._spool.freeze(reason)
        self.publisher.refresh()
        self.publisher.publish()
        may_restart = EVERY_WORLD not in message.stop and any(
            summary.restart < summary.max_restarts for summary in living
        )
        errors = [finding for finding in message.findings if finding.severity == "error"]
        if may_restart:
            self.notifier.tell(errors)
        else:
            self.notifier.headline(errors[:1])
        what = "the ranks, for the launcher to restart" if may_restart else "the job"
        self.notifier.say(f"stopping {what}: {_WHY[reason]}")
        # Other nodes must hear of it before their ranks lose ours, or they would blame the loss.
        is_alone = self._spool.holds_whole_world or self._options.dry_run
        delay = 0.0 if is_alone or not living else 1 + 2 * self._period
        if any(traits_of(lane.backend).runs_ahead for each in living for lane in each.lanes):
            delay = max(delay - self._await_dumps(), 0.0)
        if may_restart:
            time.sleep(delay)
            job.stop_ranks(summary.pid for summary in living)
        else:
            job.stop(delay)

    def _await_dumps(self) -> float:
        """Have the ranks write Flight Recorder's dumps, and return the seconds that this took."""
        asked_ns = time.monotonic_ns()
        self._spool.request_dumps(is_stopping=True)
        while (taken_s := (time.monotonic_ns() - asked_ns) / 1e9) < _LONGEST_DUMP_S:
            if not self._spool.is_dumping(asked_ns):
                break
            time.sleep(0.05)
        return taken_s


def _likely_status(ranks: tuple[RankSummary, ...]) -> int:
    """For a process that we did not start. Ray and servers end healthy ones with SIGKILL."""
    return int(
        any(
            rank.failure
            or rank.exit_code
            or (rank.ending and rank.ending.how == "crashed")
            or (
                any(op.state == "failed" for op in rank.recent[-1:])
                and not has_caught_its_error(rank)
            )
            for rank in ranks
        )
    )
