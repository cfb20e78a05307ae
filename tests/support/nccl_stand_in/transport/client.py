"""A rank's connection to the device process, which the first rank to need it starts."""

from __future__ import annotations

import errno
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from ..model.settings import Settings
from . import wire

_PACKAGE = Path(__file__).parent.parent
_SERVE = f"import sys; sys.path.insert(0, sys.argv[1]); from {__package__}.server import *; main()"
_ATTEMPTS = 200


class Client:
    """Each request has a socket to itself, so that one that blocks holds up no other."""

    def __init__(self, settings: Settings) -> None:
        # The ranks of a job are siblings under every launcher.
        name = os.environ.get("NCCL_STAND_IN_JOB") or f"children-of-{os.getppid()}"
        self._address = f"\0nccl-stand-in-{os.geteuid()}-{name}"
        self._sockets: list[socket.socket] = []
        self._idle: list[socket.socket] = []
        for _ in range(_ATTEMPTS):
            try:
                _start_device_if_absent(self._address)
                # This one stays open and unused: its closing says that the process has ended.
                first = self._connect()
                socket.send_fds(first, [wire.encode(("join", (settings,)))], [2])
                _receive(first)
                return
            except ConnectionError:  # another rank is starting the device, or it has just ended
                self.close()
                time.sleep(0.02)
        raise ConnectionError("the stand-in's device process did not start")

    def ask(self, request: str, *arguments: object) -> Any:
        """Call a method of this process's `Rank` in the model, and wait for its answer."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        connection.sendall(wire.encode((request, arguments)))
        answer = _receive(connection)
        self._idle.append(connection)  # not after an interrupt, when its answer is still to come
        return answer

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
        data = connection.recv(1 << 18)
        if not data:
            raise ConnectionError("the stand-in's device process has ended")
        received += data
    return message[0]


def _start_device_if_absent(address: str) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return
        listener.listen(socket.SOMAXCONN)
        command = [sys.executable, "-I", "-c", _SERVE, str(_PACKAGE.parent), str(listener.fileno())]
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
