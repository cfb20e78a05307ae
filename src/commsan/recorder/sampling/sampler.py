"""A thread that wakes four times a second and says where the rank is."""

from __future__ import annotations

import _thread
import itertools
import sys
import time

from .. import crowding, upkeep
from ..session import ENDINGS, contained, session
from ..thread_state import thread_states
from ..writer.journal import Journal
from ..writer.ring import DumpRequests
from . import scheduling, threads, unseen
from .position import PositionSampler

# Uneven, so that the samples do not keep time with the steps. The job's `random` is not touched.
_PERIOD_SHARES = (1.0, 0.83, 1.19, 0.91, 1.13, 0.77, 1.07, 1.23, 0.97, 0.87, 1.03)
_IDLE_SHARE = 0.01
_TICKS_BEFORE_DEVICE = 4  # asking about the device takes milliseconds, too much for every step


class Sampler:
    """Writes the rank's heartbeat, samples it when it is blocked, and serves dump requests."""

    def __init__(self, crowd: int) -> None:
        self._crowd = crowd
        # Held while it is inside torch, where the interpreter's shutdown would abort it.
        self._working = _thread.allocate_lock()
        self._stopped = False
        self._journal: Journal | None = None
        self._position = 0  # the journal's last activity at the previous tick
        self._waits: dict[int, object] = {}
        # The main thread's CPU clock only, as Gloo's threads can spin while the job waits.
        has_clock = hasattr(time, "pthread_getcpuclockid")
        self._main_clock = (
            time.pthread_getcpuclockid(session.main_thread)
            if has_clock
            else time.CLOCK_PROCESS_CPUTIME_ID
        )
        self._ticked_at, self._cpu_time = time.monotonic(), self._busy_s()
        self._last_sample: object = None
        self._has_shown_a_wait = False
        self._quiet_ticks = 0
        self._dumps_made = DumpRequests()
        self._device: dict[str, object] = {}
        self._last_error: BaseException | None = None
        self._positions = PositionSampler()
        _thread.start_new_thread(self._run, ())  # not a Thread, so that the job never lists it

    def stop(self) -> None:
        self._stopped = True
        if self._working.acquire(timeout=5):
            self._working.release()

    def _run(self) -> None:
        shares = itertools.cycle(_PERIOD_SHARES)
        while not self._stopped and not session.broken:
            time.sleep(crowding.sample_period_s(self._crowd) * next(shares))
            with self._working:
                if session.journal and not self._stopped:
                    self._tick(session.journal)

    def _busy_s(self) -> float:
        """In a crowd, a rank that computes gets as little of a processor as one that waits."""
        starved_ns = scheduling.starved_ns() if self._crowd else 0
        return time.clock_gettime(self._main_clock) + starved_ns / 1e9

    def note_process_state(self, journal: Journal) -> None:
        unseen.look()
        self._note_uncaught(journal)

    @contained(ENDINGS)
    def _note_uncaught(self, journal: Journal) -> None:
        error = getattr(sys, "last_value", None)  # set once an exception has reached the top
        if error is not None and error is not self._last_error and not hasattr(sys, "ps1"):
            self._last_error = error
            if not any(name in sys.modules for name in ("_pytest", "IPython")):
                journal.event("raised", error=journal.encode_error(error))

    @contained(None)
    def _tick(self, journal: Journal) -> None:
        self._positions.take(journal, self._quiet_ticks)  # first, while a pause is still in sight
        self.note_process_state(journal)
        upkeep.current.on_tick(journal)
        position = journal.last_activity
        quiet = journal is self._journal and position == self._position
        self._journal, self._position = journal, position
        now, cpu_time = time.monotonic(), self._busy_s()
        is_idle = cpu_time - self._cpu_time < _IDLE_SHARE * (now - self._ticked_at)
        is_idle = is_idle and not (self._crowd and scheduling.is_runnable())
        self._ticked_at, self._cpu_time = now, cpu_time
        states = list(thread_states.items())
        waits, self._waits = self._waits, {ident: s.waiting for ident, s in states if s.waiting}
        self._quiet_ticks = self._quiet_ticks + 1 if quiet else 0
        if self._quiet_ticks < _TICKS_BEFORE_DEVICE:
            self._device = {"device_busy": [], "device_bytes": None}
        elif self._quiet_ticks % _TICKS_BEFORE_DEVICE == 0:
            busy, reserved = upkeep.current.device_state(position)
            self._device = {"device_busy": busy, "device_bytes": reserved}
        is_blocked = quiet or any(waits.get(ident) is refs for ident, refs in self._waits.items())
        # No record ends a call from C++, so only a new sample shows that it has returned.
        if (is_blocked or self._has_shown_a_wait) and (
            described := threads.describe(journal)
        ) is not None:
            sample = {
                "after": position if quiet else None,
                "idle": is_idle,
                "threads": described,
                **self._device,
            }
            self._has_shown_a_wait = any(thread["waiting"] for thread in described)
            if sample != self._last_sample:
                self._last_sample = sample
                journal.idle_event("sample", **sample)
        requested, made = journal.ring.dump_requests(), self._dumps_made
        if requested != made:
            self._dumps_made = requested
            upkeep.current.on_dump_request(requested.before_stop > made.before_stop)
        journal.ring.write_heartbeat()
