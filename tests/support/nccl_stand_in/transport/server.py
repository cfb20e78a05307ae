"""The device process. It gives the model a clock, and ends when its last rank has."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import selectors
import signal
import socket
import sys
import time
from dataclasses import dataclass, field
from datetime import datetime

from ..model.cluster import Blocked, Cluster, Rank, Timeout
from . import wire

__all__ = ["main"]

_FIRST_RANK_PATIENCE_S = 10


@dataclass(eq=False)
class _Connection:
    socket: socket.socket
    pid: int
    received: bytearray = field(default_factory=bytearray)
    unsent: bytearray = field(default_factory=bytearray)
    blocked: Blocked | None = None


@dataclass
class _Process:
    rank: Rank
    first: _Connection
    stderr: int


class Server:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._cluster = Cluster()
        self._connections: set[_Connection] = set()
        self._processes: dict[int, _Process] = {}
        self._epoch = time.time() - time.monotonic()  # dates for dumps, from a steady clock

    def serve(self) -> None:
        if not self._selector.select(_FIRST_RANK_PATIENCE_S):
            return
        self._accept()
        while self._connections:
            events = self._selector.select(self._time_to_spare())
            for timeout in self._cluster.advance(self._now()):
                self._time_out(timeout)
            for key, mask in events:
                if key.fileobj is self._listener:
                    self._accept()
                elif key.data in self._connections:
                    self._attend(key.data, mask)
            self._release()

    def _now(self) -> float:
        return self._epoch + time.monotonic()

    def _time_to_spare(self) -> float | None:
        deadlines = (each.blocked.deadline() for each in self._connections if each.blocked)
        soonest = min([self._cluster.next_event(), *deadlines])
        return None if soonest == math.inf else max(soonest - self._now(), 0)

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
            return
        try:
            data, files, _, _ = socket.recv_fds(connection.socket, 1 << 18, 1)
        except ConnectionError:
            data, files = b"", []
        if not data:
            self._close(connection)
            return
        connection.received += data
        if (message := wire.take(connection.received)) is None:
            return
        request, arguments = message
        if request == "join":
            rank = self._cluster.join(*arguments)
            self._processes[connection.pid] = _Process(rank, connection, files[0])
            self._answer(connection, None)
        elif process := self._processes.get(connection.pid):
            answer = getattr(process.rank, request)(*arguments)
            if isinstance(answer, Blocked):
                connection.blocked = answer
                if not answer.is_over():
                    process.rank.catch_up()
            else:
                self._answer(connection, answer)

    def _release(self) -> None:
        for connection in self._connections:
            blocked = connection.blocked
            if blocked and (blocked.is_over() or blocked.deadline() <= self._cluster.now):
                connection.blocked = None
                self._answer(connection, None)

    def _answer(self, connection: _Connection, answer: object) -> None:
        connection.unsent += wire.encode((answer,))
        self._flush(connection)

    def _flush(self, connection: _Connection) -> None:
        try:
            del connection.unsent[: connection.socket.send(connection.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            connection.unsent.clear()  # the next read closes it
        awaited = selectors.EVENT_WRITE if connection.unsent else selectors.EVENT_READ
        self._selector.modify(connection.socket, awaited, connection)

    def _close(self, connection: _Connection) -> None:
        self._connections.remove(connection)
        self._selector.unregister(connection.socket)
        connection.socket.close()
        process = self._processes.get(connection.pid)
        if process and process.first is connection:
            del self._processes[connection.pid]
            os.close(process.stderr)
            self._cluster.leave(process.rank)

    def _time_out(self, timeout: Timeout) -> None:
        """Do to a rank what its watchdog's thread would do from within."""
        rank, settings = timeout.rank, timeout.rank.settings
        pid, process = next(item for item in self._processes.items() if item[1].rank is rank)
        stamp = f"{datetime.now():%m%d %H:%M:%S.%f}000"
        prefix = f"[rank{_global_rank(rank)}]:[E{stamp.lstrip('0')}"
        text = "".join(f"{prefix} {file}:1] {line}\n" for file, line in timeout.log)
        with contextlib.suppress(OSError):
            os.write(process.stderr, text.encode())
        # ProcessGroupNCCL asks every rank for a dump, through the store.
        for dumping in [rank] if settings.generation.uses_hook else self._cluster.ranks:
            _write_dump(dumping)
        if settings.ends_process_on_timeout:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGABRT)


def _global_rank(rank: Rank) -> int:
    group = next(iter(rank.watchdogs.values())).group
    return group.ranks[group.rank]


def _write_dump(rank: Rank) -> None:
    if rank.settings.dump_prefix and rank.recorder.is_enabled and rank.watchdogs:
        path = f"{rank.settings.dump_prefix}{_global_rank(rank)}"
        with contextlib.suppress(OSError), open(path, "wb") as file:
            pickle.dump(rank.recorder.dump(as_json=False), file, protocol=2)


def main() -> None:
    Server(socket.socket(fileno=int(sys.argv[2]))).serve()
