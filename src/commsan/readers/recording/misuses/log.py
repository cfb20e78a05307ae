"""Collects one rank's "misuse" events, and drops those that the source shows to be harmless."""

import re
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from commsan.model.frames import FRAMEWORK, USER, Frame, owner
from commsan.model.misuses import Misuse
from commsan.model.python_source import ReadPython, quoted
from commsan.readers.recording.misuses.copies import discarded_copy
from commsan.readers.recording.misuses.flow import reaches_loss
from commsan.readers.recording.misuses.scopes import scope_of
from commsan.readers.recording.slots import Decoder, Event

_KEPT = 64
_FIELDS = ("kind", "layouts", "name", "is_averaged", "epoch")
_GRADIENT_KINDS = ("identity", "scaled", "cut")
_DIVISOR = re.compile(r"(?:/=?|div_?\() *([\w.]+)")
_ACCUMULATION = re.compile(r"accum|micro", re.IGNORECASE)


class MisuseLog:
    """Keeps the first misuse of each kind at each line."""

    def __init__(self, read: ReadPython) -> None:
        self._read = read
        self.kept: list[Misuse] = []

    def take(self, event: Event, decoder: Decoder) -> None:
        if len(self.kept) >= _KEPT:
            return
        try:
            misuse = msgspec.convert({key: event[key] for key in _FIELDS if key in event}, Misuse)
        except msgspec.ValidationError:
            return  # a kind from a later release
        misuse = replace(
            misuse,
            op=decoder.referenced_op(event["op"]),
            frames=decoder.frames(event["stack"]),
            other_frames=decoder.frames(event["other"]),
            step=decoder.step.number,
        )
        frames = [f for f in decoder.whole_stack(event["stack"]) if owner(f.file) <= FRAMEWORK]
        with suppress(RecursionError):  # in source that is nested very deeply
            found = self._confirmed(misuse, event, frames, decoder)
            if found and all(_place(found) != _place(each) for each in self.kept):
                self.kept.append(found)

    def _confirmed(
        self, misuse: Misuse, event: Event, frames: list[Frame], decoder: Decoder
    ) -> Misuse | None:
        if misuse.kind == "temporary":
            copy = discarded_copy(frames, misuse.name, event["holders"], self._read)
            return copy and replace(
                misuse,
                other_frames=(decoder.frame(copy.file, copy.line, copy.function),),
                expression=quoted(copy.expression),
                original=quoted(copy.original),
            )
        if misuse.kind not in _GRADIENT_KINDS:
            return misuse
        if not frames:
            return None
        code = self._function_text(frames[0])
        if "register_hook" in code or "full_backward" in code:
            return None  # the job may communicate the gradient itself
        if misuse.kind == "scaled":
            # The number of accumulated batches may happen to be the size of the group.
            divisors = [
                d for frame in frames[:3] for d in _DIVISOR.findall(self._function_text(frame))
            ]
            return None if divisors and all(map(_ACCUMULATION.search, divisors)) else misuse
        if misuse.kind == "identity":
            return misuse if owner(frames[0].file) == USER or misuse.is_averaged else None
        backward = decoder.whole_stack(event["other"])
        is_reached = event["is_reached"] or reaches_loss(frames, misuse.name, backward, self._read)
        return misuse if is_reached else None

    def _function_text(self, frame: Frame) -> str:
        scope, source = scope_of(frame, self._read), self._read(frame.file)
        if scope is None or source is None:
            return ""
        function = scope.function
        return "\n".join(
            source.lines[function.lineno - 1 : function.end_lineno] if function else source.lines
        )


def _place(misuse: Misuse) -> object:
    own = [frame for frame in misuse.frames if owner(frame.file) == USER]
    return misuse.kind, (own or misuse.frames)[:2], misuse.expression
