"""Tells the supervisor when a rank kills itself, which would pass for a lack of memory."""

from __future__ import annotations

import contextlib
import os
import signal

from ..channel import KILLED_SUFFIX
from ..ending import spool
from ..redirects.replacing import Function, wrap


def install() -> None:
    wrap(os, "kill", _noting)


def _noting(original: Function) -> Function:
    def kill(pid: int, number: int, /) -> None:
        if number == signal.SIGKILL and pid == os.getpid():
            with contextlib.suppress(KeyError, OSError):
                (spool() / f"{pid}{KILLED_SUFFIX}").touch()
        original(pid, number)

    return kill
