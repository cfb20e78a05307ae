"""Sums up a rank's batches, passes and steps in bounded space."""

from typing import Generic, TypeVar

from commsan.model.frames import Frame, outside_torch
from commsan.model.steps import SKIPS_AT_EACH_END, Epoch, Skip, StepSummary
from commsan.readers.recording.slots import Decoder, Event
from commsan.readers.recording.unreduced import UnreducedLog

_EPOCHS_AT_EACH_END = 3
_LINES_OF_AN_ITERATION = 64

_Item = TypeVar("_Item")


class _BothEnds(Generic[_Item]):
    """Keeps the first few and the last few items of a sequence."""

    def __init__(self, kept: int) -> None:
        self._kept = kept
        self.items: list[_Item] = []

    def add(self, item: _Item) -> None:
        self.items.append(item)
        if len(self.items) > 2 * self._kept:
            del self.items[self._kept]


class StepLog:
    """Follows the events of one rank's training loop.

    An iteration was given up if its batch or its forward pass comes again, from the same line,
    with no backward pass between. A job may do that in every step, so only changes are kept.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.unreduced = UnreducedLog(decoder)
        self._has_events = False
        self._backward_passes = self._batches = self._epoch = self._skipped = 0
        self._backward: tuple[Frame, ...] = ()
        self._loader: tuple[Frame, ...] = ()
        self._begun: dict[tuple[Frame, ...], str] = {}  # since the last backward pass, in order
        self._has_backward = False  # in this step
        self._ended_step = 0
        self._in_this_step: list[Skip] = []  # the last one
        self._count = self._usual_count = 0
        self._skips = _BothEnds[Skip](SKIPS_AT_EACH_END)
        self._epochs = _BothEnds[Epoch](_EPOCHS_AT_EACH_END)

    def take(self, event: Event) -> None:
        self._has_events = True
        if event["event"] == "mark":
            self._take_mark(event, self._decoder.frames(event["stack"]))
        elif event["over"] and event["step"] > self._ended_step:
            self._end_step(event["step"])

    def _take_mark(self, event: Event, frames: tuple[Frame, ...]) -> None:
        kind = event["kind"]
        if kind in ("forward", "backward"):
            self.unreduced.on_pass()
        match kind:
            case "backward":
                self._backward_passes += 1
                self._backward, self._has_backward = frames, True
                self._begun.clear()
            case "epoch":
                if "batch" in self._begun.values():
                    self._give_up()
                self._epoch += 1
                step = self._ended_step
                batches = int(event["batches"])
                self._epochs.add(Epoch(number=self._epoch, batches=batches, step=step))
                self._loader, self._batches = frames, 0
            case "out_of_memory":
                self._begun = {frames: kind}
                self._give_up()
            case "batch" | "forward":
                self._batches = int(event["batches"] or self._batches)
                if frames in self._begun:
                    self._give_up()
                if len(self._begun) < _LINES_OF_AN_ITERATION:
                    self._begun[frames] = kind

    def _give_up(self) -> None:
        reached, kind = self._begun.popitem()
        self._begun.clear()
        self._count += 1
        self._skipped += 1
        self._in_this_step = [
            Skip(
                step=self._ended_step + 1,
                count=self._count,
                reached=outside_torch(reached)[::-1],
                is_out_of_memory=kind == "out_of_memory",
            )
        ]

    def _end_step(self, step: int) -> None:
        if self._begun and not self._has_backward:
            self._give_up()
        for change in self._change():
            self._skips.add(change)
        self._usual_count, self._count, self._in_this_step = self._count, 0, []
        self._ended_step, self._has_backward = step, False
        self.unreduced.on_step_end()

    def _change(self) -> list[Skip]:
        if self._count == self._usual_count:
            return []
        return self._in_this_step or [Skip(step=self._ended_step + 1, count=0)]

    def summary(self) -> StepSummary | None:
        if not self._has_events:
            return None
        unfinished = self._change() if self._count > self._usual_count else []
        return StepSummary(
            step=self._decoder.step.number,
            is_over=self._decoder.step.is_over,
            backward_passes=self._backward_passes,
            backward=outside_torch(self._backward)[::-1],
            skipped=self._skipped,
            skips=(*self._skips.items, *unfinished),
            epochs=tuple(self._epochs.items),
            batches=self._batches,
            loader=outside_torch(self._loader)[::-1],
            unreduced=self.unreduced.summary(),
        )
