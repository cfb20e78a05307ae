"""Writes fingerprints to the recording in the order that they were taken, as they become known."""

from __future__ import annotations

import _thread
import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from ..writer.journal import Journal, OpRef
from .measure import Measurement

_LAST_WAIT_S = 2.0  # a device that is stuck must not keep the job from exiting
_FINITE = '{"event":"fingerprint","op":[%d,%d,%d,%d],"%s":["%s",%.8g,0]}'


class EventQueue:
    """Holds events until the device has computed their values."""

    def __init__(self) -> None:
        self.has_seen_non_finite = False
        self._events: deque[tuple[list[Measurement], Callable[[], None]]] = deque()
        self._writing = _thread.allocate_lock()

    def put(
        self, journal: Journal, ref: OpRef, side: str, measurement: Measurement, marks: str = ""
    ) -> None:
        """`side` is "in" or "out"."""
        if not self._events and not self._writing.locked() and measurement.is_ready():
            self._write(journal, ref, side, measurement, marks)
        else:
            write = partial(self._write, journal, ref, side, measurement, marks)
            self.when_ready([measurement], write)

    def when_ready(self, measurements: list[Measurement], write: Callable[[], None]) -> None:
        self._events.append((measurements, write))
        self.write_ready()

    def write_ready(self) -> None:
        # Another thread may add an event, and find the lock taken, just before it is released.
        while self._events and self._writing.acquire(blocking=False):
            try:
                while self._events:
                    if not all(each.is_ready() for each in self._events[0][0]):
                        return
                    self._events.popleft()[1]()
            finally:
                self._writing.release()

    def drain(self) -> None:
        deadline = time.monotonic() + _LAST_WAIT_S
        self.write_ready()
        while self._events and time.monotonic() < deadline:
            time.sleep(0.01)
            self.write_ready()

    def _write(
        self, journal: Journal, ref: OpRef, side: str, measurement: Measurement, marks: str
    ) -> None:
        value, op = measurement.value, journal.encode_ref(ref)
        if value and math.isfinite(value.norm) and not value.non_finite and not marks:
            # Nearly every event has this form, and the JSON encoder is slow to start.
            journal.ring.put_json(_FINITE % (*op, side, value.hash, value.norm))
            return
        if value and value.non_finite:
            self.has_seen_non_finite = True
        fields = {side: value, "marks": marks} if marks else {side: value}
        journal.event("fingerprint", op=op, **fields)
