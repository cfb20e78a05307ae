"""The clock of timeouts in a dry run, where hundreds of ranks may share two cores."""

from __future__ import annotations

import math
from typing import Literal

# "stuck": every rank's main thread waits for its device. "idle": some wait for something else.
Activity = Literal["computing", "idle", "stuck"]

PERIOD_S = 0.25  # between two looks at the ranks
# For so long the supervisor may end a stuck job with a better verdict than a timeout gives.
_STUCK_S = 20.0
_STUCK_S_PER_RANK = 0.1


class Patience:
    def __init__(self) -> None:
        self.waited = 0.0
        self._last: tuple[float, Activity] = (0.0, "computing")
        self._stuck_s = 0.0

    def note_progress(self) -> None:
        self._stuck_s = 0.0

    def look(self, now: float, activity: Activity, ranks: int, next_deadline: float) -> None:
        """Count the time since the last look if no rank computed, and skip a wait that is vain."""
        (then, before), self._last = self._last, (now, activity)
        # A look that comes late says that the machine is busy, and little about the time between.
        passed = 0.0 if "computing" in (before, activity) else min(now - then, 2 * PERIOD_S)
        self.waited += passed
        self._stuck_s = self._stuck_s + passed if activity == "stuck" else 0.0
        if next_deadline < math.inf and self._stuck_s >= _STUCK_S + ranks * _STUCK_S_PER_RANK:
            self.waited = max(self.waited, next_deadline)
