"""Messages between a rank and the device process: pickles, each after its length."""

from __future__ import annotations

import os
import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("Q")
_CREDENTIALS = struct.Struct("3i")


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def take(received: bytearray) -> Any:
    """Remove and return the message in `received`, or return None if it is not all there."""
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
        raise PermissionError(f"the stand-in's socket is held by user {user}")
    return int(pid)
