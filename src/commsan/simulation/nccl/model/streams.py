"""Each rank's streams: what may start when, and what its results do to memory."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from .communicator import Communicator, Posted
from .operations import Contents, Launch, Membership, Payload, Primitive, Span
from .results import Results


class Fabric:
    """The communicators between devices, and the launches that are free to start."""

    def __init__(self) -> None:
        self._communicators: dict[Hashable, Communicator] = {}
        # A queue rather than nested calls, since one result can release a chain of any length.
        self.ready: deque[tuple[Device, int]] = deque()

    def communicator(self, member: Membership) -> Communicator:
        if member.key not in self._communicators:
            self._communicators[member.key] = Communicator(member.size)
        return self._communicators[member.key]

    def run(self) -> None:
        while self.ready:
            device, number = self.ready.popleft()
            device.start(number)


@dataclass
class _Queued:
    launch: Launch
    turn: int  # among this device's launches
    reflected: int  # how many of the device's results its copies of the inputs hold
    blockers: int = 0
    primitives_left: int = -1  # once it has started
    followers: list[int] = field(default_factory=list)
    streams: set[str] = field(default_factory=set)  # which wait for it


class Device:
    """One rank's GPU. An event is a stream that follows another once, and gets no work."""

    def __init__(
        self, fabric: Fabric, eager_bytes: int, on_finish: Callable[[int], None] | None = None
    ) -> None:
        self._fabric, self._eager_bytes, self._on_finish = fabric, eager_bytes, on_finish
        self.unfinished: dict[int, _Queued] = {}
        self.results = Results()
        self._turns = itertools.count()
        self._held: list[int] = []
        # What each stream waits for. A communicator's last launch stands for its earlier ones.
        self._streams: dict[str, dict[Hashable, int]] = {}
        self._last_on: dict[Hashable, int] = {}

    def launch(self, launch: Launch, is_held: bool = False) -> None:
        """Queue a launch. One that is held does not start before `release`."""
        number, key = launch.number, launch.member.key
        earlier = self.backlog(launch.stream)
        if key in self._last_on:
            earlier.add(self._last_on[key])
        for blocker in earlier:
            self.unfinished[blocker].followers.append(number)
        reflected = self.results.hold_for(launch)
        self.unfinished[number] = _Queued(launch, next(self._turns), reflected, len(earlier) + 1)
        self._last_on[key] = number
        if not launch.is_async:
            self.order(launch.stream, number)
        if is_held:
            self._held.append(number)
        else:
            self._unblock([number])
        self._fabric.run()

    def release(self) -> None:
        held, self._held = self._held, []
        self._unblock(held)
        self._fabric.run()

    def order(self, stream: str, number: int) -> None:
        """Put a stream's later work after a launch, which is all that wait() does."""
        if queued := self.unfinished.get(number):
            awaited, key = self._streams.setdefault(stream, {}), queued.launch.member.key
            if key not in awaited or self.unfinished[awaited[key]].turn < queued.turn:
                awaited[key] = number
                queued.streams.add(stream)

    def follow(self, stream: str, other: str) -> None:
        """Put a stream's later work after all that another has been given so far."""
        for number in self.backlog(other):
            self.order(stream, number)

    def backlog(self, stream: str | None) -> set[int]:
        """Return the launches after which a stream, or else the whole device, is idle."""
        return set((self._last_on if stream is None else self._streams.get(stream, {})).values())

    def abort(self, numbers: Iterable[int]) -> None:
        """End these launches, and all others on their communicators, with no result."""
        members = {self.unfinished[n].launch.member for n in numbers if n in self.unfinished}
        for member in members:
            self._fabric.communicator(member).withdraw(member.rank)
        for number, queued in list(self.unfinished.items()):
            if queued.launch.member in members:
                if queued.primitives_left < 0:
                    self.results.lay_over(queued.launch, queued.reflected)
                self._finish(number)
        self._fabric.run()

    def start(self, number: int) -> None:
        queued = self.unfinished.get(number)
        if queued is None:
            return  # aborted meanwhile
        launch = queued.launch
        self.results.lay_over(launch, queued.reflected)
        queued.primitives_left = len(launch.primitives)
        communicator = self._fabric.communicator(launch.member)
        for primitive in launch.primitives:
            on_done = functools.partial(self._deliver, number, primitive)
            is_eager = primitive.size <= self._eager_bytes
            communicator.post(launch.member.rank, Posted(primitive, on_done, is_eager))
        if not launch.primitives:
            self._finish(number)

    def _deliver(self, number: int, primitive: Primitive, result: Payload) -> None:
        """A short result leaves the rest of its targets as it was, and a long one is cut.

        Zeros stand for an unknown result, since a target may hold anything, such as NaNs.
        """
        offset = 0
        for target in _merged(primitive.targets):
            if not target.is_large:
                if result.data is None:
                    data = bytearray(target.size)
                else:
                    data = bytearray(memoryview(result.data)[offset : offset + target.size])
                written = Span(target.buffer, target.start, len(data))
                self.results.add(Contents(written, data, result.is_made_up))
            offset += target.size
        queued = self.unfinished[number]
        queued.primitives_left -= 1
        if not queued.primitives_left:
            self._finish(number)

    def _finish(self, number: int) -> None:
        queued = self.unfinished.pop(number)
        key = queued.launch.member.key
        if self._last_on[key] == number:
            del self._last_on[key]
        for stream in queued.streams:
            awaited = self._streams[stream]
            if awaited[key] == number:
                del awaited[key]
            if not awaited:
                del self._streams[stream]
        self.results.add(number)
        self._unblock(queued.followers)
        if self._on_finish:
            self._on_finish(number)

    def _unblock(self, numbers: list[int]) -> None:
        for number in numbers:
            if queued := self.unfinished.get(number):
                queued.blockers -= 1
                if not queued.blockers:
                    self._fabric.ready.append((self, number))


def _merged(spans: list[Span]) -> list[Span]:
    """Join neighbours, so that a list of one tensor's chunks is seen to overwrite all of it."""
    merged = spans[:1]
    for span in spans[1:]:
        last = merged[-1]
        if (span.buffer, span.start, span.is_large) == (last.buffer, last.end, last.is_large):
            merged[-1] = last._replace(size=last.size + span.size)
        else:
            merged.append(span)
    return merged
