"""Keeps the optimizer steps on unreduced gradients, unless the job synchronises in its own way."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from commsan.model.frames import Frame
from commsan.model.ops import FEW_ELEMENTS, Op
from commsan.model.steps import Unreduced
from commsan.readers.recording.slots import Decoder, Event

_KEPT = 8
_GATHERS = ("all_gather", "gather", "all_to_all")
_STACKS = ("wrapped", "forward", "backward", "optimizer")


def is_ddps_own(frames: Sequence[Frame]) -> bool:
    """Tell whether a call from C++ is the reducer's, or one of DDP's broadcasts of buffers."""
    return any(
        frame.function == "_engine_run_backward" or frame.file.endswith("parallel/distributed.py")
        for frame in frames[:1]
    )


class UnreducedLog:
    """Watches for calls of the job's own that could carry the gradients or the parameters.

    Local SGD averages the parameters now and then, and gradient compression sends something
    smaller between the backward pass and the end of the step.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._found: dict[tuple[int, str], Unreduced] = {}  # by the model's number and the reason
        self._sizes: dict[int, tuple[int, int]] = {}  # the largest parameter's, and the total
        self._synchronised: set[int] = set()
        self._in_this_step: set[int] = set()
        self._largest_since_pass = 0

    def take(self, event: Event) -> None:
        model = event["model"]
        key = model, event["reason"]
        if key not in self._found and len(self._found) >= _KEPT:
            return
        fields = {name: event[name] for name in ("reason", "group", "parameter")}
        new = msgspec.convert({**fields, "step": self._decoder.step.number, "count": 0}, Unreduced)
        known = self._found.get(key, new)
        stacks = {
            name: getattr(known, name) or self._decoder.frames(event[name]) for name in _STACKS
        }
        self._found[key] = replace(
            known, count=known.count + 1, was_ever_reduced=bool(event["ever_reduced"]), **stacks
        )
        self._sizes[model] = int(event["largest"]), int(event["elements"])
        self._in_this_step.add(model)

    def on_call(self, op: Op, elements: int) -> None:
        """Take in a call that DDP did not make itself."""
        if elements > self._largest_since_pass:
            self._largest_since_pass = elements
        if not self._sizes:
            return
        for model, (largest, total) in self._sizes.items():
            if elements in (largest, total) or (elements > largest and op.kind not in _GATHERS):
                self._synchronised.add(model)

    def on_pass(self) -> None:
        self._largest_since_pass = 0

    def on_step_end(self) -> None:
        for model in self._in_this_step:
            if self._largest_since_pass >= min(FEW_ELEMENTS + 1, self._sizes[model][0]):
                self._synchronised.add(model)
        self._in_this_step.clear()

    def summary(self) -> tuple[Unreduced, ...]:
        found = self._found.items()
        return tuple(each for (model, _), each in found if model not in self._synchronised)
