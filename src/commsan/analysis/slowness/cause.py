"""A cause of slowness, before it is put into words."""

from collections.abc import Sequence
from dataclasses import dataclass

from commsan.model.hot_lines import Stack
from commsan.model.timing import SlownessKind


@dataclass
class Cause:
    kind: SlownessKind
    ranks: tuple[int, ...]
    saved_s: float  # of an ordinary step; for a pause, its share of the average step
    saved_if_paused_s: float = 0.0  # of a step that has a pause, which may hide it
    extra_s: float = 0.0  # the ranks' own extra time in a step, or the length of a pause
    frames: Stack = ()  # where that time goes
    late_at: Stack = ()  # the call that follows most of it
    is_starved: bool = False  # the ranks wait for a processor
    is_collector: bool = False  # Python's garbage collector
    is_estimate: bool = False  # the waits were not seen
    stages: tuple[int, ...] = ()
    balanced_s: float = 0.0  # what spreading a stage's work over all stages would save
    period: int = 0  # in steps, of a pause that has one
    transfer: tuple[float, float] | None = None  # seconds, here and on like routes
    bytes_per_s: float = 0.0
    step: int | None = None  # the first
    phase: tuple[int, int, float] | None = None  # its first and last steps, and its extra in those
    is_step_exact: bool = True
    before_s: float = 0.0  # a step's time before the job slowed
    work: Sequence[float] = ()  # of each replayed event, without the cause
    # Where other causes hide it: a step without those, and how much this one would then cost.
    behind: tuple[float, float] | None = None
    within: "Cause | None" = None  # what has slowed it since
