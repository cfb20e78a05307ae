"""How each generation numbers a group's calls, moves its counters and notices a timeout."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .clock import Alarm, Clock
from .flight_recorder import Call, Entry, FlightRecorder, Group, Status
from .settings import Settings

# Whether a call is made alone, is one of a batch, or ends the batch.
Place = Literal["alone", "batched", "closing"]


class Clocks(NamedTuple):
    wall: Clock
    # The one by which timeouts run. In a dry run it stands still while any rank computes.
    waiting: Clock


@dataclass
class Work:
    call: Call
    seq: int
    entry: Entry | None
    began: float = 0.0  # on the clock of timeouts
    has_expired: bool = False  # a wait() on it has timed out

    @property
    def deadline(self) -> float:
        return self.began + self.call.timeout_ms / 1000


Log = list[tuple[str, str]]  # lines, each after its source file


class Watchdog(ABC):
    """It wakes at a fixed period, but only the rounds that have something to do are modelled."""

    def __init__(
        self,
        group: Group,
        settings: Settings,
        recorder: FlightRecorder,
        clocks: Clocks,
        on_timeout: Callable[[Log], None],
    ) -> None:
        self.group, self.settings, self.status = group, settings, Status()
        self._recorder, self._clocks, self._on_timeout = recorder, clocks, on_timeout
        self._collective_seq = self._p2p_seq = 0
        self._tickets = itertools.count()
        self._recorded: dict[int, Work] = {}  # by ticket, until they are launched
        self.unfinished: dict[int, Work] = {}  # by launch, oldest first
        self._finished: dict[int, Work] = {}  # on the device, which the host is yet to notice
        self._next_round = Alarm(clocks.wall, self._do_round)
        self._first_deadline = Alarm(clocks.waiting, self._check_deadlines)
        self._is_running = not settings.blocking_wait
        self._period = settings.generation.watchdog_period_s

    def record(self, call: Call, place: Place, is_captured: bool) -> int:
        """Note a call, and return the ticket by which to `watch` its launch.

        Tickets count the group's calls from 0, so a host knows its own without waiting for this.
        """
        work, ticket = self._record(call, place, is_captured), next(self._tickets)
        if place != "batched" and not is_captured:
            self._recorded[ticket] = work
        return ticket

    def watch(self, ticket: int, launch: int) -> None:
        work = self.unfinished[launch] = self._recorded.pop(ticket)
        work.began = self._clocks.waiting.now
        self._enqueued(work)
        self._expect(work.deadline)

    def finished(self, launch: int) -> None:
        """The device has finished a launch, which the host's side may not have noticed yet."""
        if work := self.unfinished.pop(launch, None):
            self._finished[launch] = work
            if self._is_running:
                self._next_round.set((self._clocks.wall.now // self._period + 1) * self._period)

    def checked(self, launch: int) -> None:  # noqa: B027  Only the hook reacts.
        """The job has asked a handle for its state."""

    def note_split(self) -> None:  # noqa: B027  Only the hook counts it.
        """split_group() has been called on this group."""

    def stop(self) -> None:
        self._is_running = False

    def _do_round(self) -> None:
        for launch, work in sorted(self._finished.items()):
            if self._is_running and work.has_expired:
                self._fail(work)
            elif self._is_running:
                self._retire(self._finished.pop(launch))

    def _expect(self, deadline: float) -> None:
        if self._is_running:
            self._first_deadline.set(
                max(math.ceil(deadline / self._period) * self._period, deadline)
            )

    def _check_deadlines(self) -> None:
        self._do_round()
        works, now = self.unfinished.values(), self._clocks.waiting.now
        if late := next((work for work in works if work.deadline <= now), None):
            self._fail(late)
        elif works:
            self._expect(min(work.deadline for work in works))

    def _fail(self, work: Work) -> None:
        if self._is_running:
            self.stop()
            self._on_timeout(self.timeout_log(work))

    def _elapsed_ms(self, work: Work) -> int:
        return round((self._clocks.waiting.now - work.began) * 1000)

    def _enter(self, call: Call, op_id: int) -> Entry:
        entry = Entry(
            call, self.group, self._collective_seq, self._p2p_seq, op_id, self._clocks.wall.now
        )
        self._recorder.record(entry, self.status)
        return entry

    @abstractmethod
    def timeout_error(self, work: Work) -> str:
        """Return what a wait() that has timed out raises."""

    @abstractmethod
    def timeout_log(self, work: Work) -> Log:
        """Return what the watchdog logs on a timeout, each line with its source file."""

    @abstractmethod
    def _record(self, call: Call, place: Place, is_captured: bool) -> Work: ...

    @abstractmethod
    def _enqueued(self, work: Work) -> None: ...

    @abstractmethod
    def _retire(self, work: Work) -> None: ...


class NcclWatchdog(Watchdog):
    """ProcessGroupNCCL, whose counters hold the sequence numbers of collectives or of messages."""

    _op_id = 0
    _batch_holds: frozenset[bool] = frozenset()  # for each kind seen, whether it is messages

    def _record(self, call: Call, place: Place, is_captured: bool) -> Work:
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
        entry = self._enter(call, self._op_id) if is_entered else None
        return Work(call, self._p2p_seq if is_p2p else self._collective_seq, entry)

    def finished(self, launch: int) -> None:
        super().finished(launch)
        work = self._finished.get(launch)
        if work and work.entry:
            work.entry.completed = self._clocks.wall.now  # a dump asks the device itself
        if self.settings.blocking_wait:
            self._finished.pop(launch, None)

    def _enqueued(self, work: Work) -> None:
        if not self.settings.blocking_wait:
            self.status.last_enqueued_collective = work.seq

    def _retire(self, work: Work) -> None:
        self.status.last_completed_collective = work.seq
        if work.entry:
            work.entry.retired = True

    def timeout_error(self, work: Work) -> str:
        call = work.call
        numel = [sum(math.prod(s.sizes) for s in side) for side in (call.inputs, call.outputs)]
        return (
            f"[Rank {self.group.rank}] Watchdog caught collective operation timeout: "
            f"WorkNCCL(SeqNum={work.seq}, OpType={call.op_type}, NumelIn={numel[0]}, "
            f"NumelOut={numel[1]}, Timeout(ms)={call.timeout_ms}) "
            f"ran for {self._elapsed_ms(work)} milliseconds before timing out."
        )

    def timeout_log(self, work: Work) -> Log:
        group, status = self.group, self.status
        description = "" if group.description == "undefined" else f"({group.description})"
        lines = [
            self.timeout_error(work),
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

    def _record(self, call: Call, place: Place, is_captured: bool) -> Work:
        self._op_id += place != "closing"
        work = Work(call, self._op_id, None)
        if place == "closing" or is_captured:
            return work
        self._p2p_seq += call.is_p2p
        self._collective_seq += not call.is_p2p
        self.status.last_enqueued_collective = self._op_id
        work.entry = self._enter(call, self._op_id)
        if place == "batched":
            self._retire(work)  # the hook believes the throw-away handle
        return work

    def note_split(self) -> None:
        self._op_id += 1

    def checked(self, launch: int) -> None:
        work = self._finished.get(launch)
        if work and not work.has_expired:
            self._retire(self._finished.pop(launch))

    def _enqueued(self, work: Work) -> None:
        for launch in list(self._finished):  # each new operation first checks the earlier ones
            self.checked(launch)

    def _retire(self, work: Work) -> None:
        if work.entry:
            work.entry.completed, work.entry.retired = self._clocks.wall.now, True
            status = self.status
            status.last_completed_collective = max(status.last_completed_collective, work.seq)

    def timeout_error(self, work: Work) -> str:
        return "Watchdog caught collective operation timeout: NCCL operation timed out"

    def timeout_log(self, work: Work) -> Log:
        rank, elapsed = self.group.rank, self._elapsed_ms(work)
        prefix = f"[TC][rank={rank}][name={self.group.name}]"
        lines = [("WorkNCCL.cpp", f"{prefix} Operation timed out after {elapsed} ms")]
        if self.settings.ends_process_on_timeout:
            reason = "timeout - timeout watchdog detected operation timeout"
            ending = f"{prefix} Aborting process on rank {rank} due to {reason}"
            lines.append(("ProcessGroupNCCL.cpp", ending))
        return lines
