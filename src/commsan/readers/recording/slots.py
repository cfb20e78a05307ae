"""Decodes a ring's slots into operations and events."""

import json
import linecache
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from commsan.model.frames import FRAMEWORK, INTERPRETER, TORCH, Frame, owner
from commsan.model.ops import Op, TensorMeta
from commsan.model.secrets import mask
from commsan.readers.recording import limits
from commsan.recorder import format

Event = dict[str, Any]
Record = tuple[int, int, int, int, int, int]  # slot, kind, signature, stack, value, time

_FRAMES_KEPT = 24
_SOURCE_LINE_LIMIT = 200


class Decoder:
    """Holds the definitions of the last two segments, which is all that any record refers to."""

    def __init__(self, on_event: Callable[[Event], None], read_source: bool = False) -> None:
        self._on_event = on_event
        self._read_source = read_source
        self._text: list[bytes] | None = None
        self._defined: dict[int, Any] = {}
        self._defined_before: dict[int, Any] = {}
        self._members = 0  # of the groups that this segment defines
        self.rank = -1
        self.clock_offset_ns = 0

    def records(self, first_slot: int, data: bytes) -> Iterator[Record]:
        """Yield the fixed records. Events go to `on_event` as their last slot is passed."""
        size = format.SLOT.size
        whole = memoryview(data)[: len(data) - len(data) % size]
        slot = first_slot - 1
        for kind, signature, stack, value, time, stamp in format.SLOT.iter_unpack(whole):
            slot += 1
            if stamp != slot + 1 & format.STAMP_MASK:
                self._text = None  # its writer was killed before filling it
            elif kind >= format.TEXT_START:
                self._take_text(kind, format.TEXT.unpack_from(data, (slot - first_slot) * size))
            else:
                if kind == format.CHECKPOINT:
                    self._defined_before, self._defined = self._defined, {}
                    self._members = 0
                yield slot, kind, signature, stack, value, time

    def template(self, signature: int) -> Op | None:
        found = self._lookup(signature)
        return found if isinstance(found, Op) else None

    def frames(self, stack: int | None) -> tuple[Frame, ...]:
        found = self._lookup(stack or 0)
        return found if isinstance(found, tuple) else ()

    def whole_stack(self, stack: int) -> tuple[Frame, ...]:
        return self.frames(-stack)

    def op(self, template: Op, frames: tuple[Frame, ...], slot: int, place: int, time: int) -> Op:
        time_ns = time + self.clock_offset_ns if time else None
        return replace(
            template, rank=self.rank, index=slot, seq=place or None, frames=frames, time_ns=time_ns
        )

    def referred(self, reference: Sequence[int] | None) -> Op | None:
        if reference is None or (template := self.template(reference[1])) is None:
            return None
        return self.op(template, self.frames(reference[2]), reference[0], reference[3], 0)

    def _lookup(self, number: int) -> Any:
        return self._defined.get(number) or self._defined_before.get(number)

    def _take_text(self, kind: int, fields: tuple[int, int, bytes, int]) -> None:
        if kind == format.TEXT_START:
            self._text = []
        if self._text is not None:
            self._text.append(fields[2][: fields[1]])
            if kind == format.TEXT_END:
                text, self._text = b"".join(self._text), None
                self._take_event(json.loads(text))

    def _take_event(self, event: Event) -> None:
        name = event["event"]
        if name == "frame":
            self._defined[event["id"]] = self.frame(event["file"], event["line"], event["function"])
        elif name == "stack":
            found = (self._lookup(number) for number in event["frames"])
            frames = self._defined[-event["id"]] = tuple(f for f in found if isinstance(f, Frame))
            self._defined[event["id"]] = telling(frames)
        elif name == "signature":
            self._members += limits.count_members(event.get("members") or ())
            limits.check(self._members, limits.MAX_MEMBERS, "a total membership")
            self._defined[event["id"]] = _template(event)
        else:
            if name == "world":
                limits.check_world(event["rank"], event["size"])
                self.rank = event["rank"]
            elif name == "process":
                self.clock_offset_ns = event["clock_offset_ns"]
            self._on_event(event)

    def frame(self, file: str, line: int, function: str) -> Frame:
        file = file.encode(errors="replace").decode()
        wanted = self._read_source and owner(file) <= FRAMEWORK and file.endswith(".py")
        code = mask(linecache.getline(file, line).strip())[:_SOURCE_LINE_LIMIT] if wanted else ""
        return Frame(file, line, function, code)


def telling(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """Shorten a stack to its innermost frame, the job's and its frameworks', and their way in.

    The way in is the part of torch that they called, such as pipelining, which has its own bugs.
    """
    kept = [frame for frame in frames[1:] if owner(frame.file) <= FRAMEWORK]
    below = frames[1 : frames.index(kept[0], 1)] if kept else ()
    kept[:0] = [frame for frame in below if owner(frame.file) == TORCH][-1:]
    if len(kept) > _FRAMES_KEPT:
        kept = [*kept[: _FRAMES_KEPT // 2], *kept[-_FRAMES_KEPT // 2 :]]
    if not kept:
        kept = [frame for frame in frames[1:] if owner(frame.file) < INTERPRETER][:_FRAMES_KEPT]
    return (*frames[:1], *kept)


def expand(runs: Sequence[Sequence[int]]) -> tuple[int, ...]:
    return tuple(first + step * n for first, count, step in runs for n in range(count))


def _template(event: Event) -> Op:
    def tensors(name: str) -> tuple[TensorMeta, ...] | None:
        listed = event.get(name)
        return None if listed is None else tuple(TensorMeta(d, tuple(s)) for d, s in listed)

    members = expand(event["members"]) if event.get("members") else None
    plain = ("group", "kind", "peer", "tag", "reduce_op", "sends", "receives", "backend")
    fields = {name: event[name] for name in (*plain, "shares_lane", "awaits_all") if name in event}
    template = msgspec.convert({"rank": -1, "index": 0, "seq": None, **fields}, Op)
    return replace(
        template,
        inputs=tensors("inputs"),
        outputs=tensors("outputs"),
        members=members,
        state="issued",
    )
