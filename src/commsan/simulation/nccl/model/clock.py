"""A time that its owner moves on, and the calls that are due at later times."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    @property
    def next_event(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def call_at(self, time: float, call: Callable[[], None]) -> None:
        heapq.heappush(self._due, (time, next(self._order), call))

    def advance(self, now: float) -> None:
        self.now = now
        while self.next_event <= now:
            heapq.heappop(self._due)[2]()


class Alarm:
    """Makes one call at the earliest time that it has been set for since it last did."""

    def __init__(self, clock: Clock, call: Callable[[], None]) -> None:
        self._clock, self._call = clock, call
        self._time = math.inf

    def set(self, time: float) -> None:
        if time < self._time:
            self._time = time
            self._clock.call_at(time, self._ring)

    def _ring(self) -> None:
        if self._time <= self._clock.now:
            self._time = math.inf
            self._call()
