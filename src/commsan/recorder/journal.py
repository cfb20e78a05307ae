"""One rank's recording of one world: operations, and the definitions that they refer to."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..model.backends import traits_of
from ..model.lanes import SHARED_TAG, owning_group
from . import format
from .raised import Raised, summarise
from .ring import Ring
from .stacks import Line, Stack

_EVENTS_OF_A_KIND = 4
_KINDS_OF_EVENT = 256
_TAGS_PER_PEER = 64  # a job may use the step as the tag, so later ones share a lane


class Lane:
    """Counts a group's collectives, or the messages of one direction, peer and tag."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0


class Signature:
    """Everything about a call but its place and its stack. `fields` are written as they are."""

    __slots__ = (
        "communicator", "fields", "id", "is_root", "lane", "may_be_captured", "segment", "traits",
    )  # fmt: skip

    def __init__(self, fields: dict[str, Any], lane: Lane | None) -> None:
        self.fields = fields
        self.lane = lane
        self.traits = traits_of(fields.get("backend", ""))
        self.is_root = self.may_be_captured = False
        self.communicator = ""  # on NCCL, the calls that have the same one run in order
        self.id = 0
        self.segment: object = None


Ticket = tuple[int, Signature, Stack, int]  # an issued operation: slot, signature, stack, place


class Journal:
    def __init__(self, path: str) -> None:
        self.ring = Ring(path)
        self.last_activity = -1  # the slot of the latest issue or completion
        self.on_finish: Callable[[Journal, Ticket, int], None] | None = None
        self.refusals: Counter[str] = Counter()  # by group
        self._ids = itertools.count(1)
        self._standing: dict[object, dict[str, object]] = {}
        self._lanes: dict[tuple[str, str, int, int], Lane] = {}
        self._tags: Counter[tuple[str, str, int]] = Counter()
        self._reported: dict[object, int] = {}
        self._start_segment()

    def signature(self, **fields: Any) -> Signature:
        kind, peer = fields["kind"], fields.get("peer")
        if peer == format.ANY_SOURCE:
            return Signature(fields, None)
        key = (fields["group"], "", 0, 0)
        if kind in ("send", "recv"):
            route = fields["group"], kind, fields["peer"]
            key = (*route, fields.get("tag", 0))
            if key not in self._lanes:
                if self._tags[route] < _TAGS_PER_PEER:
                    self._tags[route] += 1
                else:
                    key, fields["shares_lane"] = (*route, SHARED_TAG), True
        return Signature(fields, self._lanes.setdefault(key, Lane()))

    def issue(self, signature: Signature, stack: Stack, kind: int = format.ISSUE) -> Ticket:
        if self.last_activity >= self._segment_end:
            self._start_segment()
        if signature.segment is not self._segment or stack.segment is not self._segment:
            self._define_signature(signature)
            self.stack_id(stack)
        place = 0
        lane = signature.lane
        if lane is not None:
            place = lane.count = lane.count + 1
        slot = self.last_activity = self.ring.put(kind, place, signature.id, stack.id)
        return slot, signature, stack, place

    def finish(self, ticket: Ticket, kind: int = format.DONE) -> None:
        self.last_activity = self.ring.put(kind, ticket[0])
        if self.on_finish is not None:
            self.on_finish(self, ticket, kind)

    def refuse(self, ticket: Ticket, error: Exception) -> None:
        """Take back an operation that torch would not issue, as the job may carry on without it."""
        lane = ticket[1].lane
        if summarise(error).is_from_peers:
            self.finish(ticket, format.FAILED)
        else:
            self.finish(ticket, format.REFUSED)
            self.refusals[ticket[1].fields["group"]] += 1
            if lane is not None:
                lane.count -= 1

    def event(self, name: str, /, **fields: object) -> None:
        self.ring.put_event({"event": name, **fields})

    def idle_event(self, name: str, /, **fields: object) -> None:
        """Write an event that may repeat for days with no operation to start a new segment."""
        if self.ring.put_event({"event": name, **fields}) >= self._segment_end:
            self._start_segment()

    def stand(self, key: object, name: str, /, **fields: object) -> None:
        """Write an event that every later segment repeats, until another takes its key."""
        event: dict[str, object] = {"event": name, **fields}
        if self._standing.get(key) != event:
            self._standing[key] = event
            self.ring.put_event(event)

    def retire_group(self, group: str) -> None:
        """Forget a group that was destroyed or aborted, with the lanes of its connections."""
        self._standing.pop(("group", group), None)
        self.refusals.pop(group, None)
        for key in list(self._lanes):
            if owning_group(key[0]) == group:
                del self._lanes[key]
                self._tags.pop(key[:3], None)
        self.event("closed", group=group)

    def is_news(self, key: object) -> bool:
        """Tell whether an event of this kind is still worth writing."""
        count = self._reported.get(key, 0)
        if count >= _EVENTS_OF_A_KIND or (not count and len(self._reported) >= _KINDS_OF_EVENT):
            return False
        self._reported[key] = count + 1
        return True

    def refer(self, ticket: Ticket) -> list[int]:
        slot, signature, stack, place = ticket
        self._define_signature(signature)
        return [slot, signature.id, self.stack_id(stack), place]

    def describe(self, error: BaseException | Raised) -> dict[str, object]:
        raised = error if isinstance(error, Raised) else summarise(error)
        return {
            "type": raised.type,
            "message": raised.message,
            "stack": self.stack_id(raised.stack),
            "from_peers": raised.is_from_peers,
        }

    def stack_id(self, stack: Stack) -> int:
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
            self.event("frame", id=number, file=line[0], line=line[1], function=line[2])
            self._lines[line] = number
        return number

    def _define_signature(self, signature: Signature) -> None:
        if signature.segment is not self._segment:
            number = next(self._ids) & format.STAMP_MASK
            self.event("signature", id=number, **signature.fields)
            signature.id, signature.segment = number, self._segment

    def _start_segment(self) -> None:
        self._segment = object()
        self._lines: dict[Line, int] = {}
        self._segment_end = self.ring.put(format.CHECKPOINT) + format.SEGMENT_SLOTS
        for event in list(self._standing.values()):
            self.ring.put_event(event)
        counts = [[*key, lane.count] for key, lane in list(self._lanes.items())]
        slot = self.ring.put_event({"event": "counts", "lanes": counts})
        self._segment_end = slot + format.SEGMENT_SLOTS
