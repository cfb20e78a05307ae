"""Opens this process's rings, one for each world. Nothing here needs torch."""

from __future__ import annotations

import os
import time

from . import crowding, format, identity
from .process import lifecycle
from .session import SETTINGS, contained, session
from .thread_state import thread_states
from .writer.journal import Journal


def open_ring(world_size: int) -> Journal:
    """Start a ring in place of the present one, and with it the sampler and the exit hooks."""
    path = os.path.join(session.options.spool, f"{time.monotonic_ns():020d}-{os.getpid()}")
    crowd = max(world_size, 1) if session.options.is_dry_run else 0
    journal = Journal(path + format.RING_SUFFIX, crowding.ring_slots(crowd))
    if session.journal:
        session.journal.event("superseded")
        session.journal.ring.close()
    session.journal = journal
    journal.set_sticky("process", "process", **identity.of_process())
    session.write_gaps()
    lifecycle.start(path, crowd)
    return journal


def open_early(rank: int, size: int, address: str) -> Journal:
    """Start a ring that the first world of torch's takes over, if the process makes one."""
    journal = open_ring(size)
    journal.set_sticky("world", "world", rank=rank, size=size, address=address, nth=0)
    return journal


@contained(SETTINGS)
def write_settings(journal: Journal) -> None:
    journal.set_sticky("settings", "settings", **identity.settings())


def _after_fork() -> None:
    """A child, such as a data loader's worker, is no rank until it makes a world of its own."""
    session.journal = None
    thread_states.clear()
    lifecycle.after_fork()


os.register_at_fork(after_in_child=_after_fork)
