"""What a rank publishes about its training loop. These are stored, so fields are only added."""

from typing import Literal

from msgspec import Struct

from commsan.model.frames import Frame

SKIPS_AT_EACH_END = 8

# Why an optimizer met gradients that DDP had not reduced.
UnreducedReason = Literal["bypassed", "no_sync", "not_hooked", "grad", "late"]


class Skip(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """From this step on, a rank gave up `count` batches or passes in each step, before backward."""

    step: int
    count: int
    reached: tuple[Frame, ...] = ()  # the last line at which the abandoned iteration was seen
    is_out_of_memory: bool = False


class Epoch(Struct, frozen=True, kw_only=True):
    """One pass over a training loader, which has ended."""

    number: int  # from 1
    batches: int
    step: int  # the last one in it


class Unreduced(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Optimizer steps on gradients of a DDP model that had stayed on their own rank."""

    reason: UnreducedReason
    group: str
    parameter: str  # the first of them
    step: int  # the first
    count: int
    was_ever_reduced: bool = False  # in some other step
    wrapped: tuple[Frame, ...] = ()  # where DDP was made
    forward: tuple[Frame, ...] = ()
    backward: tuple[Frame, ...] = ()
    optimizer: tuple[Frame, ...] = ()


class StepSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How far a rank has trained, and what was irregular on the way."""

    step: int = 0
    is_over: bool = False  # that step has ended, and the next has not begun
    backward_passes: int = 0
    backward: tuple[Frame, ...] = ()  # the last one's stack, without torch's frames
    skipped: int = 0
    skips: tuple[Skip, ...] = ()  # the first and the last changes in the number for each step
    epochs: tuple[Epoch, ...] = ()  # the first and the last
    batches: int = 0  # of the epoch that has not ended
    loader: tuple[Frame, ...] = ()  # where the last epoch ended
    unreduced: tuple[Unreduced, ...] = ()
