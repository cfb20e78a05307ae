"""How each generation numbers a group's calls, moves its counters and notices a timeout."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from .flight_recorder import Call, Entry, FlightRecorder, Group, Status
from .settings import Settings

# Whether a call is made alone, is one of a batch, or ends the batch.
Place = Literal["alone", "batched", "closing"]


@dataclass
class Work:
    call: Call
    seq: int
    entry: Entry | None
    began: float = 0.0
    is_finished: bool = False
    has_expired: bool = False  # a wait() on it has timed out


class Watchdog(ABC):
    def __init__(self, group: Group, settings: Settings, recorder: FlightRecorder) -> None:
        self.group, self.settings, self.status = group, settings, Status()
        self._recorder = recorder
        self._collective_seq = self._p2p_seq = 0
        self._tickets = itertools.count()
        self._recorded: dict[int, Work] = {}  # by ticket, until they are launched
        self.watched: dict[int, Work] = {}  # by launch, oldest first
        self.next_look = math.inf
        self._has_failed = False

    def record(self, call: Call, place: Place, is_captured: bool, now: float) -> int:
        """Note a call, and return the ticket by which to `watch` its launch."""
        work, ticket = self._record(call, place, is_captured, now), next(self._tickets)
        if place != "batched" and not is_captured:
            self._recorded[ticket] = work
        return ticket

    def watch(self, ticket: int, launch: int, now: float) -> None:
        work = self.watched[launch] = self._recorded.pop(ticket)
        work.began = now
        self._enqueued(work, now)
        self._schedule(now)

    def finished(self, launch: int, now: float) -> None:
        """The device has finished a launch, which the host's side may not have noticed yet."""
        if launch in self.watched:
            self.watched[launch].is_finished = True

    def checked(self, launch: int, now: float) -> None:  # noqa: B027  Only the hook reacts.
        """The job has asked a handle for its state."""

    def note_split(self) -> None:  # noqa: B027  Only the hook counts it.
        """split_group() has been called on this group."""

    def look(self, now: float) -> Work | None:
        """Do one round of the watchdog's loop, and return a work that has timed out."""
        self.next_look = math.inf
        for launch, work in list(self.watched.items()):
            is_late = (now - work.began) * 1000 >= work.call.timeout_ms and not work.is_finished
            if is_late or work.has_expired:
                self._has_failed = True
                return work
            if work.is_finished:
                self._retire(self.watched.pop(launch), now)
        self._schedule(now)
        return None

    def _schedule(self, now: float) -> None:
        """It wakes at a fixed period, but there is no need to model the rounds with no work."""
        if self.watched and not self.settings.blocking_wait and not self._has_failed:
            period = self.settings.generation.watchdog_period_s
            self.next_look = min(self.next_look, (now // period + 1) * period)

    def _enter(self, call: Call, op_id: int, now: float) -> Entry:
        entry = Entry(call, self.group, self._collective_seq, self._p2p_seq, op_id, now)
        self._recorder.record(entry, self.status)
        return entry

    @abstractmethod
    def timeout_error(self, work: Work, now: float) -> str:
        """Return what a wait() that has timed out raises."""

    @abstractmethod
    def timeout_log(self, work: Work, now: float) -> list[tuple[str, str]]:
        """Return what the watchdog logs on a timeout, each line with its source file."""

    @abstractmethod
    def _record(self, call: Call, place: Place, is_captured: bool, now: float) -> Work: ...

    @abstractmethod
    def _enqueued(self, work: Work, now: float) -> None: ...

    @abstractmethod
    def _retire(self, work: Work, now: float) -> None: ...


class NcclWatchdog(Watchdog):
    """ProcessGroupNCCL, whose counters hold the sequence numbers of collectives or of messages."""

    _op_id = 0
    _batch_holds: frozenset[bool] = frozenset()  # for each kind seen, whether it is messages

    def _record(self, call: Call, place: Place, is_captured: bool, now: float) -> Work:
        is_p2p = call.is_p2p
        if place == "closing":
            is_p2p, self._batch_holds = True in self._batch_holds, frozenset()
        else:
            self._op_id += 1
            if place == "alone" or is_p2p not in self._batch_holds:
                self._p2p_seq += is_p2p
                self._collective_seq += not is_p2p
            if place == "batched":
                self._batch_holds |= {is_p2p}
        is_entered = not is_captured or call.is_p2p or place == "batched"
        entry = self._enter(call, self._op_id, now) if is_entered else None
        return Work(call, self._p2p_seq if is_p2p else self._collective_seq, entry)

    def finished(self, launch: int, now: float) -> None:
        super().finished(launch, now)
        work = self.watched.get(launch)
        if work and work.entry:
            work.entry.completed = now  # a dump asks the device itself
        if self.settings.blocking_wait:
            self.watched.pop(launch, None)

    def _enqueued(self, work: Work, now: float) -> None:
        if not self.settings.blocking_wait:
            self.status.last_enqueued_collective = work.seq

    def _retire(self, work: Work, now: float) -> None:
        self.status.last_completed_collective = work.seq
        if work.entry:
            work.entry.retired = True

    def timeout_error(self, work: Work, now: float) -> str:
        call = work.call
        numel = [sum(math.prod(s.sizes) for s in side) for side in (call.inputs, call.outputs)]
        return (
            f"[Rank {self.group.rank}] Watchdog caught collective operation timeout: "
            f"WorkNCCL(SeqNum={work.seq}, OpType={call.op_type}, NumelIn={numel[0]}, "
            f"NumelOut={numel[1]}, Timeout(ms)={call.timeout_ms}) "
            f"ran for {int((now - work.began) * 1000)} milliseconds before timing out."
        )

    def timeout_log(self, work: Work, now: float) -> list[tuple[str, str]]:
        group, status = self.group, self.status
        description = "" if group.description == "undefined" else f"({group.description})"
        lines = [
            self.timeout_error(work, now),
            f"[PG ID {group.id} PG GUID {group.name}{description} Rank {group.rank}]  "
            f"failure detected by watchdog at work sequence id: {work.seq} PG status: "
            f"last enqueued work: {status.last_enqueued_collective}, "
            f"last completed work: {status.last_completed_collective}",
        ]
        if self.settings.ends_process_on_timeout:
            ending = "To avoid data inconsistency, we are taking the entire process down."
            lines.append(f"[Rank {group.rank}] {ending}")
        return [("ProcessGroupNCCL.cpp", line) for line in lines]


class HookedWatchdog(Watchdog):
    """nccl2 under FlightRecorderHook, whose counters hold op_id and which never sees a batch."""

    _op_id = -1

    def __init__(self, group: Group, settings: Settings, recorder: FlightRecorder) -> None:
        super().__init__(group, settings, recorder)
        recorder.describe(group)

    def _record(self, call: Call, place: Place, is_captured: bool, now: float) -> Work:
        self._op_id += place != "closing"
        work = Work(call, self._op_id, None)
        if place == "closing" or is_captured:
            return work
        self._p2p_seq += call.is_p2p
        self._collective_seq += not call.is_p2p
        self.status.last_enqueued_collective = self._op_id
        work.entry = self._enter(call, self._op_id, now)
        if place == "batched":
            self._retire(work, now)  # the hook believes the throw-away handle
        return work

    def note_split(self) -> None:
        self._op_id += 1

    def checked(self, launch: int, now: float) -> None:
        work = self.watched.get(launch)
        if work and work.is_finished and not work.has_expired:
            self._retire(self.watched.pop(launch), now)

    def _enqueued(self, work: Work, now: float) -> None:
        for launch in list(self.watched):  # each new operation first checks the earlier ones
            self.checked(launch, now)

    def _retire(self, work: Work, now: float) -> None:
        if work.entry:
            work.entry.completed, work.entry.retired = now, True
            status = self.status
            status.last_completed_collective = max(status.last_completed_collective, work.seq)

    def timeout_error(self, work: Work, now: float) -> str:
        return "Watchdog caught collective operation timeout: NCCL operation timed out"

    def timeout_log(self, work: Work, now: float) -> list[tuple[str, str]]:
        rank, elapsed = self.group.rank, int((now - work.began) * 1000)
        prefix = f"[TC][rank={rank}][name={self.group.name}]"
        lines = [("WorkNCCL.cpp", f"{prefix} Operation timed out after {elapsed} ms")]
        if self.settings.ends_process_on_timeout:
            reason = "timeout - timeout watchdog detected operation timeout"
            ending = f"{prefix} Aborting process on rank {rank} due to {reason}"
            lines.append(("ProcessGroupNCCL.cpp", ending))
        return lines


def watchdog_for(group: Group, settings: Settings, recorder: FlightRecorder) -> Watchdog:
    kind = HookedWatchdog if settings.generation.uses_hook else NcclWatchdog
    return kind(group, settings, recorder)
