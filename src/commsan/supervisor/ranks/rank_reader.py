"""Follows one rank's ring from its first record to the way that its process ends."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import psutil
from msgspec.structs import replace

from commsan.model.frames import Frame
from commsan.model.recording import Ending, RankSummary, StopReason
from commsan.readers.recording.history import History
from commsan.readers.recording.ring import Fault, RingReader, read_fault
from commsan.readers.recording.slots import shorten_stack
from commsan.recorder import crowding, format
from commsan.supervisor.ranks.cpu_idle import CpuIdleWatch, StoppedWatch

_SILENT_NS, _FRESH_NS = 1_000_000_000, 3_000_000_000
_ACTIVE_NS = 200_000_000  # the sampler says nothing of a rank that has been quiet for less
_TICK_NS = 100_000_000  # by then a sampler that has just missed a request is asleep again
_CAUGHT_UP_SLOTS = 1024  # a shorter read has caught up with the writer
_MEMORY_AFTER_QUIET_S = 2
_RECORDER_FOLDER = str(Path(format.__file__).parent)


class Pause(NamedTuple):
    """A time during which the supervisor itself did not run."""

    start_ns: int
    end_ns: int


class Piece(NamedTuple):
    """Consecutive slots of one segment, on their way to the archive."""

    recording: str
    first_slot: int
    data: bytes
    starts_segment: bool


class SlotTaker(Protocol):
    """What a ring is drained into. `feed` returns the slots that start a segment."""

    def feed(self, first_slot: int, data: bytes) -> list[int]: ...

    def note_loss(self, slots: int) -> None: ...


class RankReader:
    """Drains one ring into a History, and adds what only shows from outside the process."""

    _history_type = History

    def __init__(self, path: Path, pauses: Sequence[Pause], is_dry_run: bool = False) -> None:
        self._is_dry_run = is_dry_run  # then the process's own times and sizes mean nothing
        self.name = path.stem
        self.history = self._history_type(self.name, read_source=True)
        self.facts = self.history.facts
        self.generation = 0
        self.final: RankSummary | None = None  # once it has ended, or been stopped
        self.is_closed = False
        self._ring = RingReader(path)
        self._raised_at: int | None = None  # when it was seen to fail and live, before any teardown
        self._pauses = pauses
        self.read_at = self._heartbeat = 0
        self._cpu_idle = CpuIdleWatch()
        self._frozen_s = 0.0
        self._stopped = StoppedWatch()
        self._is_stopped = False

    @property
    def is_rank(self) -> bool:
        return self.facts.has_rank

    @property
    def is_over(self) -> bool:
        return not self._ring.has_writer

    @property
    def is_active(self) -> bool:
        """Tell whether it had just made or finished a call when it was last drained."""
        return self.read_at - self.history.active_at < _ACTIVE_NS

    def has_unread(self, slots: int) -> bool:
        return self._ring.has_unread(slots)

    def drain(self, is_over: bool) -> list[Piece]:
        """Read what is new, and return it for the archive."""
        self.read_at, self._heartbeat = time.monotonic_ns(), self._ring.heartbeat_ns
        pieces = drain_ring(self._ring, self.name, self.history, is_over)
        if not self._is_dry_run:
            self._watch_process(is_over)
        return pieces

    def update_ending(self, is_over: bool, in_teardown: bool) -> None:
        """`in_teardown` says that a signal, or the failure of another rank, came earlier."""
        if self.facts.failure and not in_teardown and not is_over:
            self._raised_at = self._raised_at or self.read_at
        if is_over:
            if self.final is None and self.facts.has_rank:
                self.final = replace(self.summary(), ending=self._ending(in_teardown))
            self._close()

    def count_as_teardown(self, since_ns: int) -> None:
        """Put down to a signal, of which we have only now heard, what befell the rank since then.

        A rank that raised, and then had the time to end, is more likely the reason for the signal.
        So is one that crashed, unless by abort(), with which libraries answer a lost peer.
        """
        if self._raised_at:
            if self._raised_at >= since_ns and not self.is_closed and not self.is_over:
                self._raised_at = None
        elif self.final and self.final.ending and self.read_at >= since_ns:
            ending = self.final.ending
            if ending.how != "crashed" or ending.detail == "Aborted":
                self.final = replace(self.final, ending=replace(ending, in_teardown=True))

    def summary(self) -> RankSummary:
        if self.final:
            return self.final
        summary = self.history.summary(self.read_at)
        wants_memory = summary.quiet_s > _MEMORY_AFTER_QUIET_S and not self._is_dry_run
        return replace(
            summary,
            generation=self.generation,
            quiet_s=self._less_pauses(summary.quiet_s),
            waited_s=self._less_pauses(summary.waited_s),
            is_fresh=self._is_fresh and not self._is_stopped,
            frozen_s=0.0 if self._is_fresh else self._less_pauses(self._frozen_s),
            is_stopped=self._is_stopped,
            host_bytes=self._host_bytes() if wants_memory else None,
        )

    def freeze(self, reason: StopReason) -> None:
        """Keep the rank as it is now, since what happens to it next is our own doing."""
        self.final = self.final or replace(self.summary(), stopped_for=reason)

    def request_dump(self, is_stopping: bool) -> None:
        if not self.is_closed:
            self._ring.request_dump(is_stopping)

    def is_dumping(self, asked_ns: int) -> bool:
        """The sampler writes the dump, and only then its next heartbeat."""
        if self.is_closed or self.facts.has_exited:
            return False
        return asked_ns - _FRESH_NS < self._ring.heartbeat_ns < asked_ns + _TICK_NS

    def abandon(self, reason: str) -> None:
        """Stop reading a damaged ring, and keep only which rank it was."""
        self.is_closed = True
        if self.facts.has_rank:
            identity = self.facts.identity(self.name)
            self.final = replace(identity, generation=self.generation, broken=reason)

    @property
    def _is_fresh(self) -> bool:
        crowd = self.facts.world.size if self._is_dry_run else 0
        return self.read_at - self._heartbeat < _FRESH_NS * crowding.slowdown(crowd)

    def _watch_process(self, is_over: bool) -> None:
        """A rank whose sampler has gone quiet can only be watched from outside."""
        facts, pid = self.facts, self.facts.process.pid
        has_sampler = not (facts.has_exited or facts.is_superseded or facts.broken)
        is_silent = self.read_at - self._heartbeat > _SILENT_NS
        if not is_silent or not has_sampler or not pid:
            self._cpu_idle.reset()
            self._stopped.reset()
            self._frozen_s, self._is_stopped = 0.0, False
        elif not is_over:
            self._frozen_s = self._cpu_idle.seconds(pid, self.read_at)
            self._is_stopped = self._stopped.stays_stopped(pid, self.read_at)

    def _less_pauses(self, seconds: float) -> float:
        """A job that was suspended along with us, by Ctrl-Z or a scheduler, was not waiting."""
        since = self.read_at - seconds * 1e9
        paused = sum(max(end - max(start, since), 0) for start, end in self._pauses)
        return max(seconds - paused / 1e9, 0.0)

    def _host_bytes(self) -> int | None:
        try:
            return int(psutil.Process(self.facts.process.pid).memory_info().rss)
        except psutil.Error:
            return None

    def _ending(self, in_teardown: bool) -> Ending:
        crash = read_fault(self._ring.path.with_suffix(format.FAULT_SUFFIX))
        stop = read_fault(self._ring.path.with_suffix(format.TERM_SUFFIX))
        how: Literal["exited", "crashed", "terminated", "vanished", "moved-on"] = "vanished"
        if crash or stop:
            how = "crashed" if crash else "terminated"
        elif self.facts.is_superseded or self.facts.has_exited:
            how = "moved-on" if self.facts.is_superseded else "exited"
        fault = crash or stop or Fault("", ())
        # Any thread of a stopped process may take the signal, and another's stack says nothing.
        if not crash and any(map(_starts_thread, fault.frames[-1:])):
            fault = Fault("", ())
        frames = [
            self.history.decoder.frame(frame.file, frame.line, frame.function)
            for frame in fault.frames
            if not frame.file.startswith(_RECORDER_FOLDER)
        ]
        return Ending(
            how=how,
            time_ns=time.time_ns(),
            detail=fault.name,
            frames=shorten_stack(frames),
            in_teardown=in_teardown and not self._raised_at,
            at_shutdown=bool(crash) and self.facts.has_exited,
        )

    def _close(self) -> None:
        self.is_closed = True
        self._ring.close()
        for suffix in (self._ring.path.suffix, format.FAULT_SUFFIX, format.TERM_SUFFIX):
            with contextlib.suppress(OSError):
                self._ring.path.with_suffix(suffix).unlink()


def drain_ring(ring: RingReader, name: str, taker: SlotTaker, is_over: bool) -> list[Piece]:
    pieces: list[Piece] = []
    # A bound on the rounds keeps one busy rank from starving the others.
    for _ in range(2 + format.RING_SLOTS // format.SEGMENT_SLOTS):
        lost, first, data = ring.read(is_over)
        if lost:
            taker.note_loss(lost)
        if not data:
            break
        pieces += _split(name, first, data, taker.feed(first, data))
        if not is_over and len(data) < _CAUGHT_UP_SLOTS * format.SLOT.size:
            break
    return pieces


def _starts_thread(frame: Frame) -> bool:
    return frame.function == "_bootstrap" and frame.file.endswith("/threading.py")


def _split(name: str, first: int, data: bytes, checkpoints: list[int]) -> list[Piece]:
    size = format.SLOT.size
    starts = sorted({first, *checkpoints})
    ends = [*starts[1:], first + len(data) // size]
    return [
        Piece(
            name, start, data[(start - first) * size : (end - first) * size], start in checkpoints
        )
        for start, end in zip(starts, ends, strict=True)
    ]
