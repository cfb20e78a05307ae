"""What a job's Flight Recorder dumps hold."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from commsan.model.finding import Gap
from commsan.model.ops import World
from commsan.model.tracks import Timeline


class DumpTimes(NamedTuple):
    """The times in one attempt's dumps. Only the ranks that are asked for become tracks."""

    work: Mapping[int, Sequence[float]]  # each rank's seconds outside calls, in like stretches
    groups: Mapping[str, Sequence[int]]
    messages: set[tuple[int, int]]  # every sender and receiver
    # A watchdog that looks this often noticed each kernel's end. 0 where the times are a host's.
    poll_ns: int
    # Takes ranks and the most calls in all, and returns the latest calls, or why there are none.
    # A kernel is `issued` as its host queued it, and its wait is as late as the watchdog allows.
    read: Callable[[Sequence[int], int], Timeline | Gap]


class Dumped(NamedTuple):
    """One world for each attempt and backend, the latest first."""

    worlds: list[World]
    times: DumpTimes | Gap | None = None  # of the latest attempt, or why it has none
