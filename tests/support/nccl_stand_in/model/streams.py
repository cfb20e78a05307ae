"""Each rank's streams: what may start when, and what its results do to memory."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Hashable

from .communicator import Communicator, Posted
from .operations import Contents, Launch, Membership, Primitive

_HELD = -2  # among a launch's blockers, in place of another's number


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


class Device:
    """One rank's GPU.

    A launch brings a copy of its inputs as the host saw them. Results that the host has not yet
    collected are laid over those copies, so that it reads what memory holds when it starts.
    """

    def __init__(self, fabric: Fabric, eager_bytes: int) -> None:
        self._fabric, self._eager_bytes = fabric, eager_bytes
        self.unfinished: dict[int, Launch] = {}
        self.finished: list[int] = []  # since the last collect(), in order
        self._writes: list[Contents] = []
        self._blockers: dict[int, set[int]] = {}  # of launches that have not started
        self._primitives_left: dict[int, int] = {}
        self._streams: dict[str, set[int]] = {}
        self._last_on: dict[Hashable, int] = {}

    def launch(self, launch: Launch, is_held: bool = False) -> None:
        """Queue a launch. One that is held does not start before `release`."""
        earlier = {*self.backlog(launch.stream), self._last_on.get(launch.member.key, -1)}
        self._blockers[launch.number] = earlier & self.unfinished.keys()
        if is_held:
            self._blockers[launch.number].add(_HELD)
        self.unfinished[launch.number] = launch
        self._last_on[launch.member.key] = launch.number
        if not launch.is_async:
            self._streams[launch.stream] = {launch.number}
        for write in self._writes:
            _apply(write, launch)
        if not self._blockers[launch.number]:
            self._fabric.ready.append((self, launch.number))
        self._fabric.run()

    def release(self) -> None:
        self._unblock(_HELD)
        self._fabric.run()

    def order(self, stream: str, number: int) -> None:
        """Put a stream's later work after a launch, which is all that wait() does."""
        self._streams[stream] = self.backlog(stream) | {number}

    def backlog(self, stream: str) -> set[int]:
        """Return the launches that a stream is waiting for."""
        return self._streams.get(stream, set()) & self.unfinished.keys()

    def collect(self) -> tuple[list[int], list[Contents]]:
        """Hand over what has finished and what it wrote, oldest first."""
        news = self.finished, self._writes
        self.finished, self._writes = [], []
        return news

    def abort(self, numbers: set[int]) -> None:
        """End these launches, and all others on their communicators, with no result."""
        members = {self.unfinished[number].member for number in numbers & self.unfinished.keys()}
        for member in members:
            self._fabric.communicator(member).withdraw(member.rank)
        for number, launch in list(self.unfinished.items()):
            if launch.member in members:
                self._finish(number)
        self._fabric.run()

    def start(self, number: int) -> None:
        launch = self.unfinished.get(number)
        if launch is None:
            return  # aborted meanwhile
        del self._blockers[number]
        self._primitives_left[number] = len(launch.primitives)
        communicator = self._fabric.communicator(launch.member)
        for primitive in launch.primitives:
            on_done = functools.partial(self._deliver, number, primitive)
            is_eager = primitive.size <= self._eager_bytes
            communicator.post(launch.member.rank, Posted(primitive, on_done, is_eager))

    def _deliver(self, number: int, primitive: Primitive, result: bytes) -> None:
        """A short result leaves the rest of its targets as it was, and a long one is cut."""
        offset = 0
        for target in primitive.targets:
            data = bytearray(memoryview(result)[offset : offset + target.size])
            offset += target.size
            write = Contents(target._replace(size=len(data)), data)
            self._writes.append(write)
            for waiting in self._blockers:
                _apply(write, self.unfinished[waiting])
        self._primitives_left[number] -= 1
        if not self._primitives_left[number]:
            self._finish(number)

    def _finish(self, number: int) -> None:
        del self.unfinished[number]
        self._primitives_left.pop(number, None)
        self._blockers.pop(number, None)
        self.finished.append(number)
        self._unblock(number)

    def _unblock(self, number: int) -> None:
        for waiting, blockers in self._blockers.items():
            if number in blockers:
                blockers.remove(number)
                if not blockers:
                    self._fabric.ready.append((self, waiting))


def _apply(write: Contents, launch: Launch) -> None:
    for primitive in launch.primitives:
        for source in primitive.sources:
            source.update(write)
