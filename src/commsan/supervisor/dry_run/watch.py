"""Follows a dry run beside the analysis, and ends it at --steps or where it cannot go on."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from commsan.analysis.dry_run.coverage import coverage_of
from commsan.analysis.dry_run.cuts import cuts_of
from commsan.analysis.dry_run.devices import are_devices_stuck
from commsan.analysis.dry_run.states import standstill_s
from commsan.analysis.dry_run.step_limit import StepLimit, blocked_ranks
from commsan.analysis.dry_run.twins import shared_ranks
from commsan.analysis.recordings.worlds import main_stack
from commsan.analysis.shortfalls.endings import Excuses
from commsan.model.dry_run import Cut, DryRun, DryRunState
from commsan.model.finding import Gap
from commsan.model.ranks import name_ranks
from commsan.model.recording import NodeState, RankSummary
from commsan.readers.python_source import read_python
from commsan.recorder.crowding import slowdown
from commsan.recorder.files import write_atomically
from commsan.simulation.channel import LIMIT_FILE
from commsan.supervisor.dry_run.memory import MemoryWatch
from commsan.supervisor.dry_run.notes import cuts_in, read_notes, self_killed
from commsan.supervisor.dry_run.progress import ProgressLine
from commsan.supervisor.job.process import JobProcess
from commsan.supervisor.native.memory import spare_bytes
from commsan.supervisor.ranks.spool import Spool

_PERIOD_S = 0.2
_STUCK_S, _DUMPS_S = 4.0, 10.0


class DryRunWatch:
    """Its `state` is published with the node's."""

    def __init__(self, steps: int | None, stall_limit_s: float | None, stops_hangs: bool) -> None:
        self.state = DryRunState(step_limit=steps)
        self._steps = StepLimit(steps) if steps else None
        self._stall_limit_s, self._stops_hangs = stall_limit_s, stops_hangs
        self._memory = MemoryWatch(spare_bytes())
        self.progress = ProgressLine(sys.stderr, steps)
        self._excuses = Excuses(read_python)
        self._covered = DryRun(ending="running")
        self._beat = self._written = -1
        self._still_at = time.monotonic()

    def state_at(self, ranks: Sequence[RankSummary]) -> DryRunState:
        """A failure that is the dry run's doing is published with its cut, never before it."""
        state = self.state
        told = {rank for cut in state.cuts for rank in cut.ranks}
        excused = self._excuses.cuts(summary for summary in ranks if summary.rank not in told)
        return replace(state, cuts=(*state.cuts, *excused), self_killed=self_killed(self._spool))

    def begin(self, spool: Path, dumps: Path) -> None:
        """Call this before the job starts."""
        self._spool, self._dumps = spool, dumps
        self._write_limit()

    def watch(
        self, latest: Callable[[], NodeState], spool: Spool, job: JobProcess, done: threading.Event
    ) -> None:
        began = time.monotonic()
        try:
            while not done.wait(_PERIOD_S) and not job.was_stopped:
                if self._must_end(latest()):
                    self._end(spool, job)
                else:
                    self.progress.show(self._covered, self._memory.spare, time.monotonic() - began)
            if not job.was_stopped:  # a launcher may have ended the process that left a note
                self._add_notes(spool)
        finally:
            self.progress.erase()
            (self._spool / LIMIT_FILE).unlink(missing_ok=True)

    def _must_end(self, node: NodeState) -> bool:
        cut = self._memory.review(spare_bytes())
        is_new, self._beat = node.beat != self._beat, node.beat
        if is_new and not cut:
            self._covered = coverage_of(node, self.state)
            patience_s = _STUCK_S * slowdown(self._covered.size)
            if self._stops_hangs and are_devices_stuck(node, patience_s):
                self.state = replace(self.state, are_devices_stuck=True)
                return True
            cut = shared_ranks(node) or self._stall(node) or self._review_steps(node)
        self.state = replace(self.state, cuts=(cut,) if cut else ())
        is_shown = is_new and bool(cuts_of(node))
        return bool(cut or is_shown or self.state.has_reached_limit or read_notes(self._spool))

    def _review_steps(self, node: NodeState) -> Cut | None:
        if self._steps is None:
            return None
        self._steps.review(node)
        self.state = replace(self.state, has_reached_limit=self._steps.is_reached)
        self._write_limit()
        return self._steps.cut

    def _stall(self, node: NodeState) -> Cut | None:
        """While no rank computes, this machine's speed plays no part, and the analysis judges."""
        now, limit_s = time.monotonic(), self._stall_limit_s
        if standstill_s(node.ranks):
            self._still_at = now
        # On a busy machine, an idle rank can seem to compute for a moment.
        if limit_s and now - self._still_at < limit_s:
            return None
        late = [s for s in node.ranks if limit_s and s.waited_s >= limit_s and not s.held]
        blocked = blocked_ranks(node) if late else ()
        if not (late := [summary for summary in late if summary.recording in blocked]):
            return None
        ranks = [summary.rank for summary in late]
        summary = f"--stall-limit passed while {name_ranks(ranks)} waited for one that computes"
        gap = Gap(summary=summary, remedy="Ranks share this machine, so allow more time.")
        return Cut(gap=gap, frames=main_stack(late[0]))

    def _end(self, spool: Spool, job: JobProcess) -> None:
        spool.drain()
        spool.freeze("hang" if self.state.are_devices_stuck else "dry-run")
        self._add_notes(spool)
        if self.state.are_devices_stuck:
            self._collect_dumps(spool)
        job.kill()

    def _collect_dumps(self, spool: Spool) -> None:
        """Only they show in which order each device took its calls."""
        spool.request_dumps(is_stopping=True)
        deadline = time.monotonic() + _DUMPS_S * slowdown(self._covered.size)
        while len(list(self._dumps.glob("*[0-9]"))) < self._covered.size:
            if time.monotonic() > deadline:
                break
            time.sleep(_PERIOD_S)

    def _add_notes(self, spool: Spool) -> None:
        if notes := read_notes(self._spool):
            spool.drain()
            cuts = cuts_in(notes, spool.take()[0])
            self.state = replace(self.state, cuts=(*cuts, *self.state.cuts))

    def _write_limit(self) -> None:
        steps, limit = self.state.step_limit or 0, self._steps.limit if self._steps else 0
        if limit != self._written:
            write_atomically(self._spool / LIMIT_FILE, b"%d %d" % (steps, limit), "supervisor")
            self._written = limit
