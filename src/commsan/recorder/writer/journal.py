"""One rank's recording of one world: operations, and the definitions that they refer to."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

from ...model.backends import traits_of
from ...model.lanes import SHARED_TAG, LaneKey, owning_group
from .. import format
from .exceptions import ExceptionSummary, summarise
from .ring import Ring
from .stacks import Line, Stack

_EVENTS_PER_KEY = 4
_EVENT_KEYS = 256
_TAGS_PER_PEER = 64  # a job may use the step as the tag, so later ones share a lane


class LaneCounter:
    """Counts a group's collectives, or the messages of one direction, peer and tag."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0


class Signature:
    """All of a call but its sequence number and its stack. `fields` are written as they are."""

    __slots__ = (
        "answers", "communicator", "fields", "id", "is_p2p", "is_root", "lane", "may_be_captured",
        "segment", "traits",
    )  # fmt: skip

    def __init__(self, fields: dict[str, Any], lane: LaneCounter | None) -> None:
        self.fields = fields
        self.lane = lane
        self.traits = traits_of(fields.get("backend", ""))
        self.is_p2p = fields["kind"] in ("send", "recv")
        self.is_root = self.may_be_captured = False
        # For the native recorder: the lanes whose pending operations are known to outlast a
        # collective like this one, and whether it shows that their receiver has got further.
        self.answers: dict[LaneCounter | None, bool] = {}
        self.communicator = ""  # on NCCL, the calls that have the same one run in order
        self.id = 0
        self.segment: object = None


class Subject:
    """The module or the parameter that a call serves. `fields` are written as they are."""

    __slots__ = ("fields", "id", "segment")

    def __init__(self, fields: dict[str, object]) -> None:
        self.fields = fields
        self.id = 0
        self.segment: object = None


class OpRef:
    """An issued operation.

    `Journal.issue` fills one in for every call, which takes half the time of any constructor.
    """

    __slots__ = ("seq", "signature", "slot", "stack")

    slot: int  # of its issue in the ring
    signature: Signature
    stack: Stack
    seq: int  # in its lane, or 0 for a receive from any source


class Journal:
    """Encodes operations and events into a ring, and numbers each operation in its lane.

    The ring is divided into segments, each of which can be read alone: signatures, stacks and
    sticky events are written again in every segment that needs them.
    """

    __slots__ = (
        "_event_counts", "_ids", "_lanes", "_lines", "_segment", "_segment_end", "_sticky",
        "_subject_ids", "_tags", "last_activity", "on_finish", "refusals", "ring",
    )  # fmt: skip

    def __init__(self, path: str, slots: int = format.RING_SLOTS) -> None:
        self.ring = Ring(path, slots)
        self.last_activity = -1  # the slot of the latest issue or completion
        self.on_finish: Callable[[Journal, OpRef, int], None] | None = None
        self.refusals: Counter[str] = Counter()  # by group
        self._ids, self._subject_ids = itertools.count(1), itertools.count()
        self._sticky: dict[object, dict[str, object]] = {}
        self._lanes: dict[LaneKey, LaneCounter] = {}
        self._tags: Counter[tuple[str, str, int]] = Counter()
        self._event_counts: dict[object, int] = {}
        self._start_segment()

    def signature(self, **fields: Any) -> Signature:
        kind, peer = fields["kind"], fields.get("peer")
        if peer == format.ANY_SOURCE:
            return Signature(fields, None)
        key = LaneKey(fields["group"])
        if kind in ("send", "recv"):
            route = fields["group"], kind, fields["peer"]
            key = LaneKey(*route, fields.get("tag", 0))
            if key not in self._lanes:
                if self._tags[route] < _TAGS_PER_PEER:
                    self._tags[route] += 1
                else:
                    key, fields["shares_lane"] = LaneKey(*route, SHARED_TAG), True
        return Signature(fields, self._lanes.setdefault(key, LaneCounter()))

    def issue(
        self,
        signature: Signature,
        stack: Stack,
        kind: int = format.ISSUE,
        subject: Subject | None = None,
    ) -> OpRef:
        if self.last_activity >= self._segment_end:
            self._start_segment()
        if signature.segment is not self._segment or stack.segment is not self._segment:
            self._define_signature(signature)
            self.stack_id(stack)
        seq, served = 0, 0 if subject is None else self._subject_id(subject)
        lane = signature.lane
        if lane is not None:
            seq = lane.count = lane.count + 1
        ref = OpRef()
        ref.signature, ref.stack, ref.seq = signature, stack, seq
        ref.slot = self.last_activity = self.ring.put(kind, seq, signature.id, stack.id, served)
        return ref

    def finish(self, ref: OpRef, kind: int = format.DONE, waited: int = 0) -> None:
        self.last_activity = self.ring.put(kind, ref.slot, 0, waited)
        if self.on_finish is not None:
            self.on_finish(self, ref, kind)

    def on_issue_error(self, ref: OpRef, error: Exception) -> None:
        """Record that issuing an operation raised.

        If torch rejected the call, no other rank has seen it and the job may carry on, so its
        sequence number is used again.
        """
        lane = ref.signature.lane
        if summarise(error).is_from_peers:
            self.finish(ref, format.FAILED)
        else:
            self.finish(ref, format.REFUSED)
            self.refusals[ref.signature.fields["group"]] += 1
            if lane is not None:
                lane.count -= 1

    def count_in(self, key: LaneKey) -> int:
        return self._lanes[key].count if key in self._lanes else 0

    def event(self, name: str, /, **fields: object) -> None:
        self.ring.put_event({"event": name, **fields})

    def idle_event(self, name: str, /, **fields: object) -> None:
        """Write an event that may repeat for days with no operation to start a new segment."""
        if self.ring.put_event({"event": name, **fields}) >= self._segment_end:
            self._start_segment()

    def mark(self, kind: str, stack: Stack, batches: int) -> None:
        """Write a batch or a pass. Each step has several, and the JSON encoder is slow to start."""
        number = stack.id if stack.segment is self._segment else self.stack_id(stack)
        event = f'{{"event":"mark","kind":"{kind}","stack":{number},"batches":{int(batches)}}}'
        if self.ring.put_json(event) >= self._segment_end:
            self._start_segment()

    def sample(self, stack: Stack | None, starved_ns: int, has_collected: bool) -> None:
        number, flags = self.stack_id(stack) if stack else 0, format.COLLECTED * has_collected
        if self.ring.put(format.SAMPLE, starved_ns, flags, number) >= self._segment_end:
            self._start_segment()

    def set_step(self, step: int, is_over: bool) -> None:
        self._sticky["step"] = {"event": "step", "step": step, "over": is_over}
        over = "true" if is_over else "false"
        self.ring.put_json(f'{{"event":"step","step":{step},"over":{over}}}')
        if is_over:
            self.ring.put(format.STEP_ENDED, step)

    def set_sticky(self, key: object, name: str, /, **fields: object) -> None:
        """Write an event that every later segment repeats, until another takes its key."""
        event: dict[str, object] = {"event": name, **fields}
        if self._sticky.get(key) != event:
            self._sticky[key] = event
            self.ring.put_event(event)

    def set_group(self, key: str, /, **fields: object) -> None:
        self.set_sticky(("group", key), "group", key=key, **fields)

    def close_group(self, group: str) -> None:
        """Forget a group that was destroyed or aborted, with the lanes of its connections."""
        self._sticky.pop(("group", group), None)
        self.refusals.pop(group, None)
        for key in list(self._lanes):
            if owning_group(key.group) == group:
                del self._lanes[key]
                self._tags.pop((key.group, key.direction, key.peer), None)
        self.event("closed", group=group)

    def under_rate_limit(self, key: object) -> bool:
        """Count an event under `key`, and tell whether few enough like it have been written."""
        count = self._event_counts.get(key, 0)
        if count >= _EVENTS_PER_KEY or (not count and len(self._event_counts) >= _EVENT_KEYS):
            return False
        self._event_counts[key] = count + 1
        return True

    def encode_ref(self, ref: OpRef) -> list[int]:
        """Return the form in which an event refers to an operation."""
        self._define_signature(ref.signature)
        return [ref.slot, ref.signature.id, self.stack_id(ref.stack), ref.seq]

    def encode_error(self, error: BaseException | ExceptionSummary) -> dict[str, object]:
        summary = error if isinstance(error, ExceptionSummary) else summarise(error)
        encoded: dict[str, object] = {
            "type": summary.type,
            "message": summary.message,
            "stack": self.stack_id(summary.stack),
            "from_peers": summary.is_from_peers,
        }
        if summary.origin or summary.earlier:
            encoded.update(
                origin=summary.origin, earlier=[*map(self.encode_error, summary.earlier)]
            )
        return encoded

    def stack_id(self, stack: Stack) -> int:
        """Return a stack's id, writing its definition if this segment has none yet."""
        if stack.segment is not self._segment:
            lines = [self._line_id(line) for line in stack.lines]
            number = next(self._ids) & format.STAMP_MASK
            self.event("stack", id=number, frames=lines)
            stack.id, stack.segment = number, self._segment
        return stack.id

    def _line_id(self, line: Line) -> int:
        number = self._lines.get(line)
        if number is None:
            number = next(self._ids) & format.STAMP_MASK
            self.event("frame", id=number, file=line.file, line=line.number, function=line.function)
            self._lines[line] = number
        return number

    def _subject_id(self, subject: Subject) -> int:
        if subject.segment is not self._segment:
            number = next(self._subject_ids) % format.SUBJECT_IDS + 1
            self.event("subject", id=number, **subject.fields)
            subject.id, subject.segment = number, self._segment
        return subject.id

    def _define_signature(self, signature: Signature) -> None:
        if signature.segment is not self._segment:
            number = next(self._ids) & format.STAMP_MASK
            self.event("signature", id=number, **signature.fields)
            signature.id, signature.segment = number, self._segment

    def _start_segment(self) -> None:
        self._segment = object()
        self._lines: dict[Line, int] = {}
        self._segment_end = self.ring.put(format.CHECKPOINT) + format.SEGMENT_SLOTS
        for event in list(self._sticky.values()):
            self.ring.put_event(event)
        counts = [[*key, lane.count] for key, lane in list(self._lanes.items())]
        slot = self.ring.put_event({"event": "counts", "lanes": counts})
        self._segment_end = slot + format.SEGMENT_SLOTS
