"""Decodes the ring in which the NCCL plugin records when kernels ran, and cuts it into steps."""

from collections import deque
from typing import NamedTuple

from commsan.model.frames import Frame
from commsan.model.ops import Op
from commsan.readers.recording.slots import Decoder
from commsan.recorder import format

StepEnd = tuple[int, int]  # a step's number, and a time


class Kernel(NamedTuple):
    """One operation's time on its device. Its group and its peer are the communicator's."""

    op: Op
    seq: int
    frames: tuple[Frame, ...]
    launched: int  # by the host's monotonic clock
    reported: int  # by the same: when NCCL told of its end
    began: int  # by the GPU's timer
    ended: int
    flags: int

    @property
    def may_be_replayed(self) -> bool:
        return bool(self.flags & format.MAY_BE_REPLAYED)

    @property
    def may_overlap(self) -> bool:
        return not self.flags & format.ON_DEFAULT_STREAM


class KernelDecoder:
    """Adds to `kernels` in the order in which NCCL told of their ends."""

    def __init__(self, read_source: bool = False) -> None:
        self._decoder = Decoder(lambda event: None, read_source, self._on_time)
        self._launch: tuple[int, int, int, int] | None = None
        self.kernels: deque[Kernel] = deque()

    def feed(self, first_slot: int, data: bytes) -> list[int]:
        """Take in slots, and return those among them that start a segment."""
        records = self._decoder.records(first_slot, data)
        return [slot for slot, kind, *_ in records if kind == format.CHECKPOINT]

    def _on_time(self, kind: int, signature: int, stack: int, value: int, time: int) -> None:
        launch, self._launch = self._launch, None
        if kind == format.KERNEL_LAUNCHED:
            self._launch = signature, stack, value, time
        elif kind == format.KERNEL_RAN and launch and 0 < value <= time:
            lag_ns, flags = signature * 1000, stack
            signature, stack, seq, at = launch
            if op := self._decoder.template(signature):
                frames = self._decoder.frames(stack)
                self.kernels.append(Kernel(op, seq, frames, at, at + lag_ns, value, time, flags))


class DeviceSteps:
    """On a device, a step ends with the last kernel before any that a later step launched.

    It takes the host's ends of steps out of `host_ends` as the device passes them.
    """

    def __init__(self, host_ends: deque[StepEnd]) -> None:
        self._host_ends = host_ends
        self._latest = self._step = 0

    def end_before(self, kernel: Kernel) -> StepEnd | None:
        """Take the next kernel, and return any step that it shows to be over."""
        passed = []
        while self._host_ends and self._host_ends[0][1] < kernel.launched:
            number, _ = self._host_ends.popleft()
            if number > self._step:  # a step may have several optimizers
                passed.append(number)
                self._step = number
        latest, self._latest = self._latest, max(self._latest, kernel.ended)
        return (passed[0], latest) if passed and latest else None
