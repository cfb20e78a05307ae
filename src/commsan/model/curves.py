"""What a log shows of a training run: its curves and how it was set up."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from commsan.model.config import JobConfig, Setting

LOSS, GRAD_NORM = "loss", "grad norm"
# What a run may show of its speed. The clock is the time, in seconds, at which a step was logged.
STEP_TIME, THROUGHPUT, CLOCK = "step time", "throughput", "clock"
TIMINGS = (STEP_TIME, THROUGHPUT, CLOCK)

# A position is epoch * EPOCH + step, so that it grows even where steps start again each epoch.
EPOCH = 1 << 40
# A location is the file's index * FILE + the line.
FILE = 1 << 40

# "entry" counts the values logged, where a log does not say at which steps.
Unit = Literal["step", "epoch", "entry", "sample"]


class Precision(NamedTuple):
    """The most decimals and significant digits with which a metric was printed."""

    decimals: int = -400
    digits: int = 0

    def resolution(self, value: float) -> float:
        """Return what the last printed digit of a value is worth."""
        by_digits = math.floor(math.log10(abs(value))) + 1 - self.digits if value else -400
        return 10.0 ** min(max(-self.decimals, by_digits), 300)


class Bounds(NamedTuple):
    """The range of a number that rounding has left uncertain."""

    least: float
    most: float


class Track(Struct, frozen=True, kw_only=True):
    """The values that one rank logged, or unlabelled ranks together, in the order of steps."""

    rank: int | None
    positions: Sequence[int]
    values: Sequence[float]
    locations: Sequence[int]


class Series(Struct, frozen=True, kw_only=True):
    """One metric as one kind of line gives it. What a resumed run did again is replaced."""

    metric: str
    style: str
    tracks: tuple[Track, ...]
    precision: Precision
    unit: Unit = "step"
    averaged: bool = False  # each value is the mean since the one before
    per_epoch: bool = False  # steps start again in each epoch
    epoch_length: int | None = None
    resumed_at: tuple[int, ...] = ()  # the first step logged after each restart
    epochs_per_step: Bounds | None = None
    from_tracker: bool = False  # and not from a line of text; `style` is then the metric's name
    float32: bool = False  # stored so, whatever the job computed
    counts_calls: bool = False  # a step may be a call of the tracker, and not a step of training
    may_mix_runs: bool = False  # its files may be those of different runs
    bucketed: bool = False  # each value is a mean over steps or runs that the export chose


class TrainingRun(Struct, frozen=True, kw_only=True):
    """The curves and settings in one run's logs."""

    name: str
    files: tuple[str, ...]
    series: tuple[Series, ...]
    arguments: dict[str, Setting]  # by name, as the framework printed them once parsed
    config: JobConfig
    timings: tuple[Series, ...] = ()
    tracked_names: tuple[str, ...] = ()  # of every metric in its event files and exports
