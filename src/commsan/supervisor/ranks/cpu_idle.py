"""Tells a deadlocked process from one that holds the GIL because it is hard at work."""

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
        self._mark: tuple[int, float] | None = None
        self._since = 0

    def reset(self) -> None:
        self._mark = None

    def seconds(self, pid: int, now_ns: int) -> float:
        try:
            times = psutil.Process(pid).cpu_times()
        except psutil.Error:
            self.reset()
            return 0.0
        spent = times.user + times.system
        if self._mark is None:
            self._mark, self._since = (now_ns, spent), now_ns
        elif (elapsed := now_ns - self._mark[0]) >= _WINDOW_NS:
            if spent - self._mark[1] > _IDLE_SHARE * elapsed / 1e9:
                self._since = now_ns
            self._mark = now_ns, spent
        return (self._mark[0] - self._since) / 1e9
