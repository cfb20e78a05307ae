"""Messages between a rank and the device process: pickles, each after its length."""

from __future__ import annotations

import os
import pickle
import socket
import struct
from typing import Any, NamedTuple

from ..model.settings import Settings

_LENGTH = struct.Struct("Q")
_CREDENTIALS = struct.Struct("3i")


class Joining(NamedTuple):
    """The first message of a process, which comes with its standard error."""

    settings: Settings
    is_dry_run: bool
    world_size: int
    folder: str  # its own in /proc, which may be of another namespace than its process id


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def take(received: bytearray) -> Any:
    """Remove and return the first message in `received`, or None if it is not all there."""
    if len(received) < _LENGTH.size:
        return None
    end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
    if len(received) < end:
        return None
    message = pickle.loads(received[_LENGTH.size : end])
    del received[:end]
    return message


def peer_of(connection: socket.socket) -> int:
    """Return the process at the other end. Anyone can reach an abstract socket, so check whose."""
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(packed)
    if user != os.geteuid():
        raise PermissionError(f"the simulated devices' socket is held by user {user}")
    return int(pid)
