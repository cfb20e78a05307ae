"""Gives a forked rank its own copy of what a process that had started afresh would not share."""

from __future__ import annotations

import contextlib
import fcntl
import os
import random
import stat
import sys
import weakref
from typing import Any

_TWISTS = 32  # how far imports may have drawn from `random`, in refills of its state


class Inheritance:
    """Made as a template starts, when no generator has been seeded."""

    def __init__(self) -> None:
        self._first_state = random.getstate()
        self._seeded_state: Any = None
        self._torch_seed: int | None = None

    def note_torch(self) -> None:
        self._torch_seed = sys.modules["torch"].default_generator.initial_seed()

    def before_fork(self) -> None:
        """Python itself reseeds `random` in a child, even if the job has seeded it."""
        self._seeded_state = None if self._is_continued() else random.getstate()
        # Or each rank would unregister every Python kernel as it ends, and so copy their pages.
        for entry in weakref.finalize._registry.values():  # type: ignore[attr-defined]
            entry.atexit = False

    def take_over(self) -> None:
        if self._seeded_state:
            random.setstate(self._seeded_state)
        torch_generator = getattr(sys.modules.get("torch"), "default_generator", None)
        if torch_generator and torch_generator.initial_seed() == self._torch_seed:
            torch_generator.seed()
        numpy = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
        # A seed from the job leaves no sequence of seeds behind.
        if numpy and getattr(numpy._bit_generator, "_seed_seq", None) is not None:
            numpy.seed()
        for descriptor in map(int, os.listdir("/dev/fd")):
            if descriptor > 2:
                with contextlib.suppress(OSError):
                    _reopen(descriptor)

    def _is_continued(self) -> bool:
        """Tell whether `random` has only been drawn from since the start."""
        replay, words = random.Random(), random.getstate()[1][:-1]
        replay.setstate(self._first_state)
        for _ in range(_TWISTS):
            if replay.getstate()[1][:-1] == words:
                return True
            replay.getrandbits(32 * len(words))
        return False


def _reopen(descriptor: int) -> None:
    """A fork's copy of a descriptor shares the file's offset with every other rank."""
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    own = os.open(f"/proc/self/fd/{descriptor}", flags)
    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor, os.get_inheritable(descriptor))
    os.close(own)
