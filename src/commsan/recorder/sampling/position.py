"""Samples the main thread's stack, from which a slow rank's line is found."""

from __future__ import annotations

import gc

from ..session import TIMES, contained, session
from ..thread_state import thread_states
from ..writer import frames, stacks
from ..writer.journal import Journal
from . import scheduling

_QUIET_TICKS_SAMPLED = 2400  # or an idle rank's samples would in time replace its last calls


class PositionSampler:
    def __init__(self) -> None:
        self._collections = _full_collections()
        # The call sites' cache is emptied when it is full, and they are then inspected anew.
        self._stacks: stacks.Cache = {}

    @contained(TIMES)
    def take(self, journal: Journal, quiet_ticks: int) -> None:
        if quiet_ticks > _QUIET_TICKS_SAMPLED:
            return
        stack, main = None, thread_states.get(session.main_thread)
        if not (main and main.waiting):
            positions = frames.positions_of_thread(session.main_thread)
            stack = stacks.of_positions(positions, self._stacks)
        before, self._collections = self._collections, _full_collections()
        journal.sample(stack, scheduling.starved_ns(), self._collections != before)


def _full_collections() -> int:
    """A callback could time each one, but an exception from a signal would be lost in it."""
    return int(gc.get_stats()[-1]["collections"])
