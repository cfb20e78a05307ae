"""Starts the sampler and the hooks that see the process end, and writes the last records."""

from __future__ import annotations

import atexit
import os
import sys
import threading

from .. import upkeep
from ..sampling import threads
from ..sampling.sampler import Sampler
from ..session import ENDINGS, contained, session
from . import exits, faults, fork_warning

_sampler: Sampler | None = None
_hooked = False


def start(path: str, crowd: int) -> None:
    """`path` is that of the new ring, without its suffix."""
    global _sampler, _hooked
    if _sampler is None:
        session.main_thread = threading.main_thread().ident or 0
        _sampler = Sampler(crowd)
    if not _hooked:
        _hooked = True
        atexit.register(_at_exit)
        exits.install()
        if sys.version_info >= (3, 12):
            os.register_at_fork(before=lambda: fork_warning.before_fork(_sampler is not None))
    contained(ENDINGS)(faults.redirect)(path)


def after_fork() -> None:
    global _sampler
    _sampler = None
    faults.release()
    threads.after_fork()


def _at_exit() -> None:
    upkeep.current.on_exit()
    _write_last_records()


@contained(None)
def _write_last_records() -> None:
    if session.journal and _sampler:
        _sampler.stop()
        upkeep.current.write_last_records(session.journal)
        _sampler.note_process_state(session.journal)
        session.journal.event("exited")
