"""A rank's connection to the device process, which the first rank to need it starts."""

from __future__ import annotations

import errno
import importlib.util
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from ...errors import NotSimulated
from ..model.results import Item
from . import wire

Note = tuple[str, tuple[object, ...]]  # a method of this process's `Rank`, and its arguments

_ROOT = __name__.partition(".")[0]
# It loads the package by its path, under the name that the ranks' pickles use.
_SERVE = f"""
import sys, types
sys.modules[{_ROOT!r}] = root = types.ModuleType({_ROOT!r})
root.__path__ = [sys.argv[1]]
sys.path.append(sys.argv[2])
from {__package__}.server import main
main(int(sys.argv[3]))
"""
_ATTEMPTS = 200


class Client:
    """Notes go unanswered, and in order, over the first socket.

    Each request has another socket to itself, so that one that blocks holds up no other. The
    device reads the notes that were sent before a request first.
    """

    def __init__(self, job: str, joining: wire.Joining) -> None:
        self._address = f"\0commsan-nccl-{os.geteuid()}-{job}"
        self._sockets: list[socket.socket] = []
        self._idle: list[socket.socket] = []
        for _ in range(_ATTEMPTS):
            try:
                _start_device_if_absent(self._address)
                self._first = self._connect()  # its closing says that the process has ended
                socket.send_fds(self._first, [wire.encode(joining)], [2])
                _receive(self._first)
                return
            except ConnectionError:  # another rank is starting the device, or it has just ended
                self.close()
                time.sleep(0.02)
        raise ConnectionError("the process that simulates the devices did not start")

    def tell(self, notes: list[Note]) -> None:
        """Only one thread at a time may call this."""
        self._first.sendall(wire.encode(notes))

    def ask(self, request: str, *arguments: object) -> tuple[Any, int, list[Item]]:
        """Return an answer, how many results were acknowledged, and the results after those."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        is_main = threading.get_native_id() == os.getpid()
        connection.sendall(wire.encode((request, arguments, is_main)))
        reply: tuple[Any, int, list[Item]] = _receive(connection)
        self._idle.append(connection)  # not after an interrupt, when its answer is still to come
        return reply

    def close(self) -> None:
        self._idle.clear()
        while self._sockets:
            self._sockets.pop().close()

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)  # whatever default the job has set
        self._sockets.append(connection)
        connection.connect(self._address)
        wire.peer_of(connection)
        return connection


def _receive(connection: socket.socket) -> Any:
    received = bytearray()
    while (message := wire.take(received)) is None:
        data = connection.recv(1 << 16)
        if not data:
            raise ConnectionError("the process that simulates the devices has ended")
        received += data
    return message


def _start_device_if_absent(address: str) -> None:
    numpy = importlib.util.find_spec("numpy")
    if numpy is None or numpy.origin is None:
        raise NotSimulated("NCCL, without NumPy in the job's environment")
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return
        listener.listen(socket.SOMAXCONN)
        places = Path(__file__).parents[3], Path(numpy.origin).parents[1], listener.fileno()
        command = [sys.executable, "-I", "-c", _SERVE, *map(str, places)]
        # It must outlive this rank, and a polite request to the whole job to stop, as a GPU does.
        subprocess.run(
            ["/bin/sh", "-c", 'trap "" TERM HUP; "$@" &', "sh", *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
            check=True,
        )
