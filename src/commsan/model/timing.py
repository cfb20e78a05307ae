"""Where a job's time goes. Field names are the published JSON."""

from typing import Literal

from msgspec import Struct

# "host": the ranks block while they wait, and were timed. "device": NCCL's kernels were timed.
# "launch": only the moments at which the hosts queued work on their devices are known.
TimeSource = Literal["host", "device", "launch"]
SlownessKind = Literal["rank", "host", "stage", "uneven", "pause", "link", "slowed"]


class Slowness(Struct, frozen=True, kw_only=True):
    """What a cause of slowness costs."""

    kind: SlownessKind
    gain: float  # how many times as fast the job would run without it
    step_s: float  # how much shorter the average step would be


class RankTiming(Struct, frozen=True, kw_only=True):
    """The average step of one rank. In a large world, of the one among several that waits least.

    Waiting is None where it cannot be seen. Where transfer is None, waiting includes it.
    """

    ranks: tuple[int, ...]
    work_s: float
    waiting_s: float | None = None
    transfer_s: float | None = None
    # For each of `Timing.steps`, the share of the time spent in waiting and transfer.
    blocked: tuple[float | None, ...] = ()


class Timing(Struct, frozen=True, kw_only=True):
    """A job's step times. In a long run, each entry stands for all steps since the one before."""

    source: TimeSource
    step: int  # the last that every rank has ended
    latest_step_s: float  # the median of the last few
    first_step: int  # of the first entry
    steps: tuple[int, ...]  # the last step of each entry
    step_s: tuple[float, ...]  # their mean
    ranks: tuple[RankTiming, ...] = ()
    is_inferred: bool = False  # no optimizer was seen, so a step is one round of repeating calls
    # How many times as long a step takes as it would with all its work spread evenly.
    slowdown: float | None = None
