"""A client for NCCL's RAS service, which speaks only to the job's own processes."""

import contextlib
import os
import re
import socket
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import psutil

from commsan.collect.snapshot.deadline import Missed
from commsan.collect.snapshot.discovery import Candidate

_GREETINGS, _GREETING_S = 12, 1.0
_REPORT_S = 15.0  # RAS itself waits up to 10 s for ranks that do not answer
QUERY_S = _GREETINGS * _GREETING_S + _REPORT_S

_DEFAULT_PORT = 28028
_LARGEST_REPORT = 64 << 20
_REPLY = re.compile(r"\A(OK|ERROR).*")
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Address(NamedTuple):
    """Where RAS listens."""

    host: str
    port: int


def find_service(ranks: Sequence[Candidate]) -> Address | None:
    """Return where a rank itself listens on RAS's port. No other listener is ever asked."""
    listening = [(rank, address) for rank in ranks for address in _listening(rank)]
    if not listening:
        return None
    rank, address = listening[0]
    if os.readlink(f"/proc/{rank.pid}/ns/net") != os.readlink("/proc/self/ns/net"):
        raise Missed("it listens inside the job's container")
    # NCCL lets jobs share the port, and the kernel then picks which of them answers.
    ours = {each.pid for each in ranks}
    for each in psutil.net_connections("tcp"):
        on_port = each.laddr and each.laddr.port == address.port
        if on_port and each.status == psutil.CONN_LISTEN and not _belongs_to(each.pid, ours):
            raise Missed(f"another job shares its port, {address.port}")
    return address


def ask(address: Address, form: str = "json") -> str:
    """Return the report, as JSON where this NCCL can, since the text leaves most ranks out."""
    deadline, answer = time.monotonic() + QUERY_S, bytearray()
    with _greeted(address, form) as connection:
        connection.settimeout(_REPORT_S)
        connection.sendall(b"VERBOSE STATUS\n")
        with contextlib.suppress(ConnectionResetError):
            while piece := connection.recv(1 << 16):
                answer += piece
                if len(answer) > _LARGEST_REPORT or time.monotonic() > deadline:
                    raise Missed("its report did not end")
    if report := _REPLY.sub("", answer.decode(errors="replace"), count=1).strip():
        return report + "\n"
    raise Missed("it gave no report")


@contextlib.contextmanager
def _greeted(address: Address, form: str) -> Iterator[socket.socket]:
    """Yield a connection to a rank that answers, if only that it knows no formats.

    All ranks of a node listen on the port, and the kernel may pick one that is stopped or dying.
    """
    for _ in range(_GREETINGS):
        with socket.create_connection(address, _GREETING_S) as connection:
            try:
                connection.sendall(f"SET FORMAT {form}\n".encode())
                has_answered = connection.recv(1, socket.MSG_PEEK)
            except (TimeoutError, ConnectionError):
                continue
            if has_answered:
                yield connection
                return
    raise Missed("no rank answered on its port")


def _listening(rank: Candidate) -> list[Address]:
    chosen = rank.environ.get("NCCL_RAS_ADDR", "").rpartition(":")[2]
    port = int(chosen) if chosen.isdecimal() else _DEFAULT_PORT
    if rank.environ.get("NCCL_RAS_ENABLE") == "0":
        return []
    with contextlib.suppress(psutil.Error):
        return [
            Address(_LOOPBACK.get(each.laddr.ip, each.laddr.ip), port)
            for each in rank.process.net_connections("tcp")
            if each.status == psutil.CONN_LISTEN and each.laddr.port == port
        ]
    return []


def _belongs_to(pid: int | None, ranks: set[int]) -> bool:
    """A data loader's worker inherits its rank's sockets."""
    with contextlib.suppress(psutil.Error):
        if pid is not None and any(parent.pid in ranks for parent in psutil.Process(pid).parents()):
            return True
    return pid in ranks
