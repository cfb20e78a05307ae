"""Puts this node's state and records under --out, or wherever there is still room."""

import contextlib
import copy
import os
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from commsan.model.finding import Gap
from commsan.model.frames import user_frames
from commsan.model.recording import ANY_TAG, LeaderMessage, NodeState, RankSummary
from commsan.readers.recording import stored
from commsan.recorder.files import write_atomically
from commsan.supervisor.job.masker import OutputMasker
from commsan.supervisor.job.nccl_watch import NcclWatch
from commsan.supervisor.job.process import JobProcess
from commsan.supervisor.job.rendezvous_watch import planned_address
from commsan.supervisor.nodes import joining
from commsan.supervisor.nodes.run_folder import RunFolder
from commsan.supervisor.options import RunOptions
from commsan.supervisor.ranks.archive import Archive
from commsan.supervisor.ranks.spool import Spool

_OUTPUT_EVERY_S = 30.0
_OUTAGE_S = 10.0  # how long a shared folder may fail before the node gives up on it
_LARGE_WORLD = 512


def abridged(summary: RankSummary) -> RankSummary:
    """One supervisor reads every rank's summary, so in a large world leave out what it can spare.

    That is the depth of old calls' stacks, and the order of tags where there is only one.
    """
    if summary.size <= _LARGE_WORLD:
        return summary
    recent = (
        replace(op, frames=tuple(user_frames(op.frames)))
        if op.state == "completed" and op is not summary.recent[-1]
        else op
        for op in summary.recent
    )
    has_tags = any(lane.key.tag not in (0, ANY_TAG) for lane in summary.lanes)
    lanes = (lane for lane in summary.lanes if has_tags or lane.key.tag != ANY_TAG)
    return replace(summary, recent=tuple(recent), lanes=tuple(lanes))


class Publisher:
    """Keeps this node's state up to date, and writes it where the leader reads it."""

    def __init__(
        self,
        name: str,
        options: RunOptions,
        spool: Spool,
        job: JobProcess | None,
        say: Callable[[str], None],
    ) -> None:
        self._options, self._spool, self._job, self._say = options, spool, job, say
        self.state = NodeState(node=name, run="", started_ns=time.time_ns(), limits=options.limits)
        self.out = options.out
        self.folder: RunFolder | None = None
        self._archive: Archive | None = None
        self._gaps = list(options.gaps)
        self._nccl = NcclWatch(options.nccl, spool.folder, job.processes if job else list)
        self._masker = OutputMasker()
        self._started = time.monotonic()
        self._output_due = self._started + _OUTPUT_EVERY_S
        self._failing_since: float | None = None
        self._has_moved = self._has_start_file = False

    def note(self, gap: Gap) -> None:
        if gap not in self._gaps:
            self._gaps.append(gap)
            self._say(" ".join(filter(None, (gap.file, gap.summary))))

    def without_folder(self) -> "Publisher":
        detached = copy.copy(self)
        detached.folder = None
        return detached

    def files(self, node: str) -> dict[str, stored.Stored]:
        return self.folder.files(node) if self.folder else {}

    def pin(self) -> None:
        if self._archive:
            self._archive.pin()

    def refresh(self) -> None:
        """Bring the state up to date, in memory only."""
        summaries, gaps = self._spool.take()
        for gap in self._job.output.gaps if self._job else ():
            self.note(gap)
        if unseen := self._nccl.gap(summaries, time.monotonic()):
            gaps.append(unseen)
            if not summaries:  # so there is no report to show it before the end
                self.note(unseen)
        self.state = replace(
            self.state,
            beat=self.state.beat + 1,
            ranks=tuple(map(abridged, summaries)),
            gaps=(*gaps, *self._gaps),
            signal=self._job.signals.ending if self._job else "",
            dry_run=self._options.dry_run and self._options.dry_run.state_at(summaries),
        )

    def publish_start(self, message: LeaderMessage) -> None:
        """Show a job that has no rank yet, lest the run before it be taken for the newest.

        This does not make --out, which the job may be about to make or to find missing.
        """
        with contextlib.suppress(OSError):
            write_atomically(self._start_file, stored.encode(message), self.state.node)
            self._has_start_file = True

    @property
    def _start_file(self) -> Path:
        return self.out / f".{self.state.node}{stored.STARTING_SUFFIX}"

    def publish(self, with_output: bool = False) -> bool:
        """Return False during an outage, when the state is ahead of the records behind it."""
        try:
            self._write(self.folder or self._enter(self.out), with_output)
            self._failing_since = None
        except OSError as error:
            now = time.monotonic()
            self._failing_since = self._failing_since or now
            is_shared = not self._spool.holds_whole_world
            may_recover = self.folder and is_shared and not self.state.is_finished
            if not self._has_moved and not (may_recover and now - self._failing_since < _OUTAGE_S):
                self._move(error)
            elif self._has_moved:
                self._spool.discard_records()  # those that not even the new folder took
        if self._has_start_file:
            self._has_start_file = False
            with contextlib.suppress(OSError):
                self._start_file.unlink()
        return self._has_moved or self._failing_since is None

    def _move(self, error: OSError) -> None:
        self._has_moved = True
        before, instead = self.folder, "nothing is kept"
        with contextlib.suppress(OSError):
            folder = self._enter(Path(tempfile.mkdtemp(prefix="commsan-")))
            instead = f"{folder.path.parent} is used instead"
        summary = f"cannot be written ({error.strerror}), so {instead}"
        if os.path.isfile(self.out / "report.json"):
            summary += "; the report.json there may be an earlier run's"
        self.note(Gap(file=str(self.out), summary=summary))
        self.state = replace(self.state, gaps=(*self.state.gaps, self._gaps[-1]))
        with contextlib.suppress(OSError):
            if self.folder and self._archive and self.folder is not before:
                if before:
                    self._archive.adopt(before.own)
                self._write(self.folder, with_output=True)

    def _write(self, folder: RunFolder, with_output: bool) -> None:
        assert self._archive
        with self._spool.unarchived() as pieces:
            self._archive.append(pieces)
        if self._job and (with_output or time.monotonic() > self._output_due):
            self._output_due = time.monotonic() + _OUTPUT_EVERY_S
            if output := self._job.evidence():
                output = self._masker.masked(output)
                write_atomically(folder.own / stored.OUTPUT_FILE, output, folder.node)
        folder.publish(self.state)

    def _enter(self, out: Path) -> RunFolder:
        me, ranks = self._membership(), self.state.ranks
        self.folder = joining.join(
            out, me, self.state.node, ranks, time.monotonic() - self._started
        )
        self.state = replace(self.state, run=me.run)
        self._archive = Archive(self.folder.own, self._options.fingerprint)
        return self.folder

    def _membership(self) -> joining.Membership:
        if self._options.dry_run:  # all its nodes are here
            return joining.Membership(name=time.strftime("dry-run-%Y%m%d-%H%M%S"), is_alone=True)
        name, job = self._options.run_id or "", joining.scheduler_job(os.environ)
        address = self.state.ranks[0].address if self.state.ranks else ""
        planned = planned_address(self._job.command, os.environ) if self._job else ""
        return joining.Membership(
            name=name,
            job=job,
            step=os.environ.get("SLURM_STEP_ID", "") if self._job else "",
            address=address,
            planned_address=planned,
            host=socket.gethostname(),
            is_alone=not (name or job or address or planned)
            or (self._spool.holds_whole_world and not self._may_grow()),
        )

    def _may_grow(self) -> bool:
        return bool(self._job and planned_address(self._job.command, {}))
