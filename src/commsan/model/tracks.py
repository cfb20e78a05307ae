"""When each rank made its calls and waited for them, whichever source timed that."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from commsan.model.frames import Frame
from commsan.model.ops import Op
from commsan.model.timing import TimeSource


class TimedCall(Struct, gc=False):
    """One rank's part in an operation. Times are nanoseconds by its track's clock.

    On a device, a call is issued and waited for as its kernel starts, and ends with the kernel.
    """

    op: Op  # what was called; like calls share one, so its `seq` and `frames` mean nothing
    seq: int
    frames: tuple[Frame, ...]  # innermost first
    issued: int
    wait_began: int = 0  # both are 0 where no wait was seen
    ended: int = 0
    step: int = 0  # as in `Op`
    is_background: bool = False  # it comes from a thread that `threading` started
    may_overlap: bool = False  # its device may go on computing while its kernel runs
    failed: int = 0  # when its wait raised


class Sample(NamedTuple):
    """Where a rank's main thread was at one moment, by its host's clock."""

    time: int
    frames: tuple[Frame, ...]  # innermost first; none while it waits in a call
    starved_ns: int = 0  # how long it has been ready to run without a processor, in all
    has_collected: bool = False  # a full garbage collection has ended since the last sample


class Track(Struct, kw_only=True):
    """A stretch of one rank's life, with no record missing."""

    rank: int
    host: str = ""
    clock: str = ""  # tracks that name the same clock can be compared as they are
    calls: list[TimedCall] = []  # in the order of their issue
    step_ends: dict[int, int] = {}  # by the step's number, ascending
    samples: list[Sample] = []
    # Moments that every rank with the same key shared, such as the end of a group's connecting.
    meetings: dict[str, int] = {}


@dataclass
class Timeline:
    """The tracks of some or all of a world's ranks."""

    source: TimeSource
    tracks: dict[int, Track]
    groups: dict[str, Sequence[int]]  # the members, by `Op.group`
    hosts: dict[int, str] = field(default_factory=dict)  # of ranks without a track too
    messages: set[tuple[int, int]] = field(default_factory=set)  # every sender and receiver
    attempt: int = 0
    knows_messages: bool = False  # with no `messages`, the tracks' own make no pipeline either
