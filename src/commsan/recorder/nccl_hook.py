"""Starts the recorder in a process that calls NCCL and has no world of torch's.

The NCCL plugin records the calls. At its first communicator it has Python call
`sys._commsan_on_nccl`, so that the process's threads, exceptions and exit are recorded too.
"""

from __future__ import annotations

from . import rings
from .process import interrupts
from .session import contained, session, uncompiled


@uncompiled
def on_nccl(rank: int, size: int, address: str) -> None:
    try:
        _begin(rank, size, address)
    except BaseException as error:
        interrupts.pass_on(error)


@contained(None)
def _begin(rank: int, size: int, address: str) -> None:
    if session.journal is None:
        journal = rings.open_early(rank, size, address)
        rings.write_settings(journal)
        journal.set_sticky("recorder", "recorder", kind="plugin", reason="")
