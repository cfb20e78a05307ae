"""Times a rank's steps and waits as its records arrive."""

from collections import deque

from commsan.model.pace import Pace
from commsan.model.pace_log import PaceLog
from commsan.readers.recording.slots import Decoder
from commsan.readers.recording.waits import UnseenWaits
from commsan.recorder import format

_LARGE_WORLD, _ENTRIES_IF_LARGE = 512, 32
_STEPS_AHEAD = 1024  # of the device


class PaceReader:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.log = PaceLog()
        self.unseen = UnseenWaits()
        self._trains = False
        self.step_ends: deque[tuple[int, int]] = deque(maxlen=_STEPS_AHEAD)

    def take_time(
        self, kind: int, flags: int, stack: int, value: int, time: int, active_at: int
    ) -> None:
        """`active_at` is the time of the rank's last issue or completion."""
        if kind == format.SAMPLE:
            self.log.add_sample(self._decoder.sample(flags, stack, value, time))
            return
        self._trains = True
        if self.unseen.end(kind):
            self.log.add_wait(time - active_at)
        if kind == format.STEP_ENDED:
            self.log.end_step(value, time)
            self.step_ends.append((value, time))

    def set_world_size(self, size: int) -> None:
        """One supervisor reads what every rank publishes."""
        if size > _LARGE_WORLD:
            self.log.entries = _ENTRIES_IF_LARGE

    def summary(self, active_ns: int) -> Pace:
        self.log.hides_waits = self.unseen.is_misplaced or (
            self.unseen.has_future and not self._trains
        )
        return self.log.summary(self._decoder.clock_offset_ns, active_ns)
