"""Tells a deadlocked process from one that holds the GIL because it is busy."""

import psutil

_WINDOW_NS = 1_000_000_000
_IDLE_SHARE = 0.1  # threads that want the GIL wake every 5 ms to ask for it


def is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


class CpuIdleWatch:
    """Measures how long a process has used next to no processor time."""

    def __init__(self) -> None:
        self._window_start: int | None = None
        self._spent_before = 0.0  # processor seconds, at the start of the window
        self._idle_since = 0

    def reset(self) -> None:
        self._window_start = None

    def seconds(self, pid: int, now_ns: int) -> float:
        try:
            times = psutil.Process(pid).cpu_times()
        except psutil.Error:
            self.reset()
            return 0.0
        spent = times.user + times.system
        if self._window_start is None:
            self._window_start, self._spent_before, self._idle_since = now_ns, spent, now_ns
        elif (elapsed := now_ns - self._window_start) >= _WINDOW_NS:
            if spent - self._spent_before > _IDLE_SHARE * elapsed / 1e9:
                self._idle_since = now_ns
            self._window_start, self._spent_before = now_ns, spent
        return (self._window_start - self._idle_since) / 1e9
