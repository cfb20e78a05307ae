"""Times a rank's steps on its device, as the records of its kernels arrive."""

from collections import deque

from msgspec.structs import replace

from commsan.model.pace import Pace
from commsan.model.pace_log import PaceLog
from commsan.readers.recording.device_kernels import DeviceSteps, Kernel
from commsan.readers.recording.pace import PaceReader

_SPANS_KEPT = 4096


class DevicePace:
    """A device counts as blocked while any of NCCL's kernels runs on it."""

    def __init__(self, host: PaceReader) -> None:
        self._spans: deque[tuple[int, int]] = deque(maxlen=_SPANS_KEPT)  # apart, and in order
        self._first = self._last = self._blocked = self._step_began = self._to_host = 0
        self._has_replays = False
        self.follow(host)

    def follow(self, host: PaceReader) -> None:
        """Each of a process's worlds counts its own steps."""
        self.host = host
        self._steps = DeviceSteps(host.step_ends)
        self._log = PaceLog(host.log.entries)

    def take(self, kernel: Kernel) -> None:
        self._has_replays |= kernel.may_be_replayed
        if ended := self._steps.end_before(kernel):
            self._log.end_step(*ended)
            _, self._step_began = ended
            self._spans.clear()
        self._first, self._last = self._first or kernel.began, max(self._last, kernel.ended)
        self._to_host = kernel.reported - kernel.ended
        began, end, counted = max(kernel.began, self._step_began), kernel.ended, 0
        if began >= end:
            return
        later = []
        while self._spans and self._spans[-1][1] >= began:
            span = self._spans.pop()
            if span[0] > end:
                later.append(span)
            else:
                counted += span[1] - span[0]
                began, end = min(began, span[0]), max(end, span[1])
        self._spans.extend([(began, end), *reversed(later)])
        self._log.add_wait(end - began - counted)
        self._blocked += end - began - counted

    def summary(self, clock_offset_ns: int) -> Pace | None:
        """Return None if the later half of the host's steps have had no kernel."""
        pace = self._log.summary(self._to_host + clock_offset_ns)
        last_step, _ = self.host.step_ends[-1] if self.host.step_ends else (0, 0)
        if self._has_replays:
            pace = Pace()  # a replay is told of as the device reaches it, in no known step
        elif not self._first or pace.step < last_step // 2:
            return None
        # A slow device makes its peers wait a little in each of many kernels, so all count.
        active = self._last - self._first
        return replace(pace, active_s=active / 1e9, long_waits_s=self._blocked / 1e9)
