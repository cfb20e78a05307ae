"""Tells a stopped or deadlocked process from one that holds the GIL because it is busy."""

import psutil

_WINDOW_NS = 1_000_000_000
_IDLE_SHARE = 0.1  # threads that want the GIL wake every 5 ms to ask for it


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


class StoppedWatch:
    """Tells a process that was stopped alone from one that is resumed a moment after us."""

    def __init__(self) -> None:
        self._since: int | None = None

    def reset(self) -> None:
        self._since = None

    def stays_stopped(self, pid: int, now_ns: int) -> bool:
        self._since = (self._since or now_ns) if _is_stopped(pid) else None
        return self._since is not None and now_ns - self._since >= _WINDOW_NS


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
