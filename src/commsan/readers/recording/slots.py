"""Decodes a ring's slots into operations and events."""

import json
import linecache
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from commsan.model.frames import FRAMEWORK, INTERPRETER, TORCH, USER, Frame, owner
from commsan.model.lanes import LaneKey
from commsan.model.ops import Identity, Op, TensorMeta
from commsan.model.python_source import quoted
from commsan.model.ranks import expand_runs
from commsan.model.recording import RecordedException
from commsan.model.tracks import Sample
from commsan.readers.recording import limits
from commsan.recorder import format

Event = dict[str, Any]
Record = tuple[int, int, int, int, int, int]  # slot, kind, signature, stack, value, time
OnTime = Callable[[int, int, int, int, int], None]  # gets a record without its slot

_FRAMES_KEPT = 24
_ID_BITS = 32


class Reference(NamedTuple):
    """How an event refers to an operation."""

    slot: int
    signature: int
    stack: int
    seq: int


class Step(NamedTuple):
    """The training step that a rank is in, or has just ended. 0 means unknown."""

    number: int = 0
    is_over: bool = False


class _Subject(msgspec.Struct):
    id: int
    name: str
    identity: Identity | None = None


class Decoder:
    """Turns slots into records and events, and resolves the ids in them.

    It keeps the definitions of the last two segments, which is all that any record refers to.
    """

    def __init__(
        self,
        on_event: Callable[[Event], None],
        read_source: bool = False,
        on_time: OnTime = lambda *record: None,
    ) -> None:
        self._on_event, self._on_time = on_event, on_time
        self._read_source = read_source
        self._text: list[bytes] | None = None
        self._defined: dict[int, Any] = {}
        self._defined_before: dict[int, Any] = {}
        self._members = 0  # of the groups that this segment defines
        self.rank = -1
        self.clock_offset_ns = 0
        self.step = Step()

    def records(self, first_slot: int, data: bytes) -> Iterator[Record]:
        """Yield the records of segments and operations.

        Events go to `on_event` as their last slot is passed, and records of the time to `on_time`.
        """
        size, mask, text_start = format.SLOT.size, format.STAMP_MASK, format.TEXT_START
        whole = memoryview(data)[: len(data) - len(data) % size]
        numbered = enumerate(format.SLOT.iter_unpack(whole), first_slot)
        for slot, (kind, subject, signature, stack, value, time, stamp) in numbered:
            if stamp != slot + 1 & mask:
                self._text = None  # its writer was killed before filling it
            elif kind < text_start:
                if kind == format.CHECKPOINT:
                    self._defined_before, self._defined = self._defined, {}
                    self._members = 0
                if subject:
                    signature |= subject << _ID_BITS
                yield slot, kind, signature, stack, value, time
            elif kind > format.TEXT_END:
                self._on_time(kind, signature, stack, value, time)
            elif kind == text_start or self._text is not None:
                _, length, part, _ = format.TEXT.unpack_from(data, (slot - first_slot) * size)
                text = self._text = [] if kind == text_start else self._text or []
                text.append(part[:length])
                if kind == format.TEXT_END:
                    self._text = None
                    self._take_event(_decode_json(b"".join(text)))

    def template(self, signature: int) -> Op | None:
        """Return what a record's signature stands for. Its upper bits are its subject's id."""
        found = self._lookup(signature)
        if found is None and signature > format.STAMP_MASK:
            found = self.template(signature & format.STAMP_MASK)
            if found and (served := self._lookup(signature & ~format.STAMP_MASK)):
                found = replace(found, subject=served.name, identity=served.identity)
                self._defined[signature] = found
        return found if isinstance(found, Op) else None

    def frames(self, stack: int | None) -> tuple[Frame, ...]:
        found = self._lookup(stack or 0)
        return found if isinstance(found, tuple) else ()

    def whole_stack(self, stack: int) -> tuple[Frame, ...]:
        """Return every frame, where `frames` returns a shortened stack."""
        return self.frames(-stack)

    def sample(self, flags: int, stack: int, starved_ns: int, time: int) -> Sample:
        return Sample(time, self.frames(stack), starved_ns, bool(flags & format.COLLECTED))

    def op(
        self,
        slot: int,
        template: Op,
        frames: tuple[Frame, ...],
        seq: int,
        time: int,
        step: Step | None = None,
    ) -> Op:
        """`step` is that of the operation's issue, if it is not the present one."""
        number, is_over = step or self.step
        return replace(
            template,
            rank=self.rank,
            index=slot,
            seq=seq or None,
            frames=frames,
            time_ns=time + self.clock_offset_ns if time else None,
            step=number,
            is_after_step=is_over,
        )

    def referenced_op(self, reference: Sequence[int] | None) -> Op | None:
        if reference is None:
            return None
        slot, signature, stack, seq = reference
        template = self.template(signature)
        return template and self.op(slot, template, self.frames(stack), seq, 0)

    def exception(self, encoded: Event) -> RecordedException:
        fields = {key: encoded[key] for key in ("type", "message", "from_peers")}
        return RecordedException(
            frames=self.frames(encoded["stack"]),
            origin=str(encoded.get("origin", "")),
            earlier=tuple(map(self.exception, encoded.get("earlier", ()))),
            **fields,
        )

    def failure_of(self, event: Event) -> RecordedException | None:
        """Return the exception, if any, with which a rank exits or leaves its world."""
        error = event["error"]
        return self.exception(error) if error and error["type"] != "SystemExit" else None

    def _lookup(self, number: int) -> Any:
        return self._defined.get(number) or self._defined_before.get(number)

    def _take_event(self, event: Event) -> None:
        name = event["event"]
        if name == "step":
            self.step = msgspec.convert((event["step"], event["over"]), Step)
            self._on_event(event)
        elif name == "frame":
            self._defined[event["id"]] = self.frame(event["file"], event["line"], event["function"])
        elif name == "stack":
            found = (self._lookup(number) for number in event["frames"])
            frames = self._defined[-event["id"]] = tuple(f for f in found if isinstance(f, Frame))
            self._defined[event["id"]] = shorten_stack(frames)
        elif name == "signature":
            self._members += limits.count_members(event.get("members") or ())
            limits.check(self._members, limits.MAX_MEMBERS, "a total membership")
            self._defined[event["id"]] = _template(event)
        elif name == "subject":
            subject = msgspec.convert(event, _Subject)
            self._defined[subject.id << _ID_BITS] = subject
        else:
            if name == "world":
                limits.check_world(event["rank"], event["size"])
                self.rank = event["rank"]
            elif name == "process":
                self.clock_offset_ns = self.clock_offset_ns or event["clock_offset_ns"]
            self._on_event(event)

    def frame(self, file: str, line: int, function: str) -> Frame:
        file = file.encode(errors="replace").decode()
        wanted = self._read_source and owner(file) <= FRAMEWORK and file.endswith(".py")
        code = quoted(linecache.getline(file, line)) if wanted else ""
        return Frame(file, line, function, code)


def _decode_json(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # only Python's slower parser takes NaN and lone surrogates
        return json.loads(text)


def shorten_stack(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """Keep a stack's innermost frame, the job's and its frameworks', and their entry into torch.

    That entry names the part of torch that they called, such as pipelining, which has its own bugs.
    """
    kept = [frame for frame in frames[1:] if owner(frame.file) <= FRAMEWORK]
    below = frames[1 : frames.index(kept[0], 1)] if kept else ()
    kept[:0] = [frame for frame in below if owner(frame.file) == TORCH][-1:]
    if len(kept) > _FRAMES_KEPT:
        # The job's callback, with the branch that parted the ranks, may be anywhere in between.
        ends = _FRAMES_KEPT // 2
        middle = [frame for frame in kept[ends:-ends] if owner(frame.file) == USER]
        kept = [*kept[:ends], *middle[:_FRAMES_KEPT], *kept[-ends:]]
    if not kept:
        kept = [frame for frame in frames[1:] if owner(frame.file) < INTERPRETER][:_FRAMES_KEPT]
    return (*frames[:1], *kept)


def lane_counts(event: Event) -> dict[LaneKey, int]:
    """Return how many operations each lane had at the start of a segment, from its "counts"."""
    return {LaneKey(*key): count for *key, count in event.get("lanes", ())}


def _template(event: Event) -> Op:
    def tensors(name: str) -> tuple[TensorMeta, ...] | None:
        listed = event.get(name)
        return None if listed is None else tuple(TensorMeta(d, tuple(s)) for d, s in listed)

    members = expand_runs(event["members"]) if event.get("members") else None
    plain = ("group", "kind", "peer", "tag", "reduce_op", "sends", "receives", "backend")
    fields = {
        name: event[name]
        for name in (*plain, "order", "strides", "shares_lane", "awaits_all")
        if name in event
    }
    template = msgspec.convert({"rank": -1, "index": 0, "seq": None, **fields}, Op)
    return replace(
        template,
        inputs=tensors("inputs"),
        outputs=tensors("outputs"),
        members=members,
        state="issued",
    )
