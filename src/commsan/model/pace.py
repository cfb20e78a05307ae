"""What a rank publishes about the time that its steps take. Fields are only added."""

import struct
import sys
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from commsan.model.frames import Frame

PAUSES_OF_A_KIND = 8  # the last ones are kept
PACKED = struct.Struct("<5f")


class StepTimes(NamedTuple):
    """Seconds, summed over some steps."""

    steps: float
    took: float
    blocked: float  # in calls: for other ranks, and for the transfer
    paused: float  # beyond the usual, in steps that stood out from their neighbours
    starved: float  # ready to run, without a processor

    @property
    def work(self) -> float:
        return self.took - self.blocked


class Pause(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A step in which a rank's own work took far longer than in those around it."""

    step: int
    extra_s: float
    frames: tuple[Frame, ...] = ()  # where it spent that time, innermost first
    branch: Frame | None = None  # the outermost of them that an ordinary step does not stay in
    has_collected: bool = False  # a full garbage collection fell in it, and few other steps had one


class Pace(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Its size is bounded however long the job runs."""

    step: int = 0  # the last that has ended
    ended_ns: int = 0
    first_step: int = 0  # the first that was timed: a step lasts from the end of the one before
    stride: int = 1
    totals: bytes = b""  # `StepTimes` for each `stride` steps from `first_step` on
    recent: bytes = b""  # the same for each of the last few steps
    pauses: tuple[Pause, ...] = ()
    active_s: float = 0.0  # from its first record to its last call
    long_waits_s: float = 0.0  # all waits that were longer than a quick transfer
    hides_waits: bool = False  # futures have stood for calls outside the backward pass


def floats(packed: bytes) -> Sequence[float]:
    values = array("f", packed[: len(packed) - len(packed) % PACKED.size])
    if sys.byteorder == "big":
        values.byteswap()
    return values


def column(packed: bytes, field: str) -> Sequence[float]:
    """Return one field of packed `StepTimes`. Unpacking them all is too slow in a large world."""
    return floats(packed)[StepTimes._fields.index(field) :: len(StepTimes._fields)]
