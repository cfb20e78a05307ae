"""The device process. It gives the model its clocks, and ends when its last rank has."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import os
import pickle
import resource
import selectors
import signal
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path

from ..model.cluster import Blocked, Cluster, Rank, Timeout
from ..model.patience import PERIOD_S, Activity, Patience
from . import timeouts, wire

_FIRST_RANK_PATIENCE_S = 10
_CHUNK = 1 << 16
# A rank sends the description of a call already pickled, and most repeat on every rank and step.
_call_of = functools.lru_cache(maxsize=1 << 14)(pickle.loads)


@dataclass(eq=False)
class _Connection:
    socket: socket.socket
    pid: int
    received: bytearray = field(default_factory=bytearray)
    unsent: bytearray = field(default_factory=bytearray)
    is_for_notes: bool = False
    is_main_threads: bool = False


@dataclass(eq=False)
class _Process:
    rank: Rank
    first: _Connection
    stderr: int
    folder: str
    blocked: dict[_Connection, Blocked] = field(default_factory=dict)

    def is_computing(self) -> bool:
        """One that is stopped, or waits for a core or a disk, is not waiting for its peers."""
        try:
            return Path(self.folder, "stat").read_bytes().rpartition(b")")[2][1:2] not in b"SZX"
        except OSError:
            return False


class Server:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._cluster = Cluster()
        self._connections: set[_Connection] = set()
        self._processes: dict[int, _Process] = {}
        self._process_of: dict[Rank, _Process] = {}
        self._epoch = time.time() - time.monotonic()  # dates for dumps, from a steady clock
        self._patience: Patience | None = None
        self._next_look = math.inf
        self._joined = self._world_size = 0

    def serve(self) -> None:
        if not self._selector.select(_FIRST_RANK_PATIENCE_S):
            return
        self._accept()
        while self._connections:
            events = self._selector.select(self._time_to_spare())
            self._advance()
            # Notes first, so that a request finds whatever any rank had launched before it.
            events.sort(key=lambda event: not getattr(event[0].data, "is_for_notes", False))
            for key, mask in events:
                if key.fileobj is self._listener:
                    self._accept()
                elif key.data in self._connections:
                    self._attend(key.data, mask)
            self._release()

    def _now(self) -> float:
        return self._epoch + time.monotonic()

    def _time_to_spare(self) -> float | None:
        wall, waiting = (clock.next_event for clock in self._cluster.clocks)
        soonest = min(wall, self._next_look if self._patience else waiting)
        return None if soonest == math.inf else max(soonest - self._now(), 0)

    def _advance(self) -> None:
        now, patience = self._now(), self._patience
        if patience and self._next_look <= now:
            self._next_look = now + PERIOD_S
            deadline = self._cluster.clocks.waiting.next_event
            patience.look(now, self._activity(), len(self._processes), deadline)
        self._time_out(self._cluster.advance(now, patience.waited if patience else None))

    def _activity(self) -> Activity:
        free = [
            process
            for process in self._processes.values()
            if not any(connection.is_main_threads for connection in process.blocked)
        ]
        if any(process.is_computing() for process in free):
            return "computing"
        return "idle" if free or self._joined < self._world_size else "stuck"

    def _accept(self) -> None:
        accepted, _ = self._listener.accept()
        try:
            connection = _Connection(accepted, wire.peer_of(accepted))
        except PermissionError:
            accepted.close()
            return
        accepted.setblocking(False)  # a stopped rank must not stop the others
        self._connections.add(connection)
        self._selector.register(accepted, selectors.EVENT_READ, connection)

    def _attend(self, connection: _Connection, mask: int) -> None:
        if mask & selectors.EVENT_WRITE:
            self._flush(connection)
            if not connection.unsent:
                self._selector.modify(connection.socket, selectors.EVENT_READ, connection)
        elif connection.is_for_notes:
            self._read_notes(self._processes[connection.pid])
        else:
            self._read_request(connection)

    def _read_notes(self, process: _Process) -> None:
        connection = process.first
        while True:
            try:
                data = connection.socket.recv(_CHUNK)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            if not data:
                self._close(connection)
                return
            connection.received += data
            while (notes := wire.take(connection.received)) is not None:
                for name, arguments in notes:
                    if name == "record":
                        arguments = arguments[0], _call_of(arguments[1]), *arguments[2:]
                    getattr(process.rank, name)(*arguments)

    def _read_request(self, connection: _Connection) -> None:
        try:
            data, files, _, _ = socket.recv_fds(connection.socket, _CHUNK, 1)
        except ConnectionError:
            data, files = b"", []
        if not data:
            self._close(connection)
            return
        connection.received += data
        message = wire.take(connection.received)
        if isinstance(message, wire.Joining):
            self._join(connection, message, files[0])
        elif message and (process := self._processes.get(connection.pid)):
            self._read_notes(process)
            request, arguments, connection.is_main_threads = message
            answer = getattr(process.rank, request)(*arguments)
            if not isinstance(answer, Blocked):
                self._answer(process, connection, answer)
                return
            if not answer.is_over():
                process.rank.device.release()  # it lags only while its host goes on
            process.blocked[connection] = answer
            self._cluster.stirred.add(process.rank)

    def _join(self, connection: _Connection, joining: wire.Joining, stderr: int) -> None:
        if earlier := self._processes.get(connection.pid):  # it has called exec
            self._close(earlier.first)
        if joining.is_dry_run and self._patience is None:
            self._patience, self._next_look = Patience(), 0
        self._joined += 1
        self._world_size = max(self._world_size, joining.world_size)
        process = _Process(self._cluster.join(joining.settings), connection, stderr, joining.folder)
        self._processes[connection.pid] = self._process_of[process.rank] = process
        connection.is_for_notes = True
        self._answer(process, connection, None)

    def _release(self) -> None:
        while self._cluster.stirred:
            process = self._process_of.get(self._cluster.stirred.pop())
            for connection, blocked in list(process.blocked.items()) if process else ():
                if process and blocked.is_over():
                    del process.blocked[connection]
                    self._answer(process, connection, blocked.answer())
                    if self._patience:
                        self._patience.note_progress()

    def _answer(self, process: _Process, connection: _Connection, answer: object) -> None:
        results = process.rank.device.results
        connection.unsent += wire.encode((answer, results.acknowledged, list(results.items)))
        self._flush(connection)
        if connection.unsent:
            self._selector.modify(connection.socket, selectors.EVENT_WRITE, connection)

    def _flush(self, connection: _Connection) -> None:
        try:
            del connection.unsent[: connection.socket.send(connection.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            connection.unsent.clear()  # the next read closes it

    def _close(self, connection: _Connection) -> None:
        self._connections.remove(connection)
        self._selector.unregister(connection.socket)
        connection.socket.close()
        process = self._processes.get(connection.pid)
        if process and process.first is connection:
            del self._processes[connection.pid], self._process_of[process.rank]
            os.close(process.stderr)
            # A dry run's ranks are far apart, so one may end long before its last calls can.
            self._cluster.leave(process.rank, ends_launches=self._patience is None)
        elif process:
            process.blocked.pop(connection, None)

    def _time_out(self, late: list[Timeout]) -> None:
        # ProcessGroupNCCL asks every rank for a dump, through the store.
        asks_all = any(not each.rank.settings.generation.uses_hook for each in late)
        for each in late:
            timeouts.write_log(each, self._process_of[each.rank].stderr)
        for rank in self._process_of if asks_all else [each.rank for each in late]:
            timeouts.write_dump(rank)
        for each in late:
            if self._patience:
                self._patience.note_progress()
            if each.rank.settings.ends_process_on_timeout:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._process_of[each.rank].first.pid, signal.SIGABRT)


def main(listener: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # it holds three or four for each rank
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.set_threshold(100_000)  # a full collection walks every rank's entries
    Server(socket.socket(fileno=listener)).serve()
