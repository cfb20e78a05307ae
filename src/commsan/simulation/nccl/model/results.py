"""What a device has done, kept until its host has learnt of it.

A launch brings a copy of its inputs as the host saw them. Results that the host did not yet have
are laid over those copies, so that the launch reads what memory holds when it starts.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator

from .operations import Contents, Launch, Span

Item = Contents | int  # a write, or the number of a launch that has finished


class Results:
    def __init__(self) -> None:
        self.acknowledged = 0  # how many items the host has taken in
        self.items: deque[Item] = deque()  # those after them
        # By buffer, the last write to each span and its place among all items, oldest first.
        self._writes: dict[int, dict[Span, tuple[int, Contents]]] = {}
        self._readers: Counter[int] = Counter()  # by buffer, sources of launches yet to start

    def add(self, item: Item) -> None:
        if isinstance(item, Contents):
            writes = self._writes.setdefault(item.span.buffer, {})
            writes.pop(item.span, None)
            writes[item.span] = self.acknowledged + len(self.items), item
        self.items.append(item)

    def acknowledge(self, count: int) -> None:
        while self.acknowledged < count:
            self.acknowledged += 1
            if isinstance(item := self.items.popleft(), Contents):
                self._forget_if_unneeded(item.span.buffer)

    def hold_for(self, launch: Launch) -> int:
        """Keep what a launch may read, and return how many items its copies already reflect."""
        self._readers.update(source.span.buffer for source in _sources(launch))
        return self.acknowledged

    def lay_over(self, launch: Launch, reflected: int) -> None:
        for source in _sources(launch):
            buffer = source.span.buffer
            for place, write in self._writes.get(buffer, {}).values():
                if place >= reflected:
                    source.update(write)
            self._readers[buffer] -= 1
            if not self._readers[buffer]:
                del self._readers[buffer]
                self._forget_if_unneeded(buffer)

    def _forget_if_unneeded(self, buffer: int) -> None:
        writes = self._writes.get(buffer)
        if writes and buffer not in self._readers:
            newest, _ = next(reversed(writes.values()))
            if newest < self.acknowledged:
                del self._writes[buffer]


def _sources(launch: Launch) -> Iterator[Contents]:
    return (source for primitive in launch.primitives for source in primitive.sources)
