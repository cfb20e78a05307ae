"""One attempt's share of a file."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from commsan.model.finding import Evidence
from commsan.model.frames import Frame
from commsan.model.log_signature import Signature
from commsan.model.logs import LineOrigin, LogEvent
from commsan.readers.logs.facts import Setup
from commsan.readers.logs.restarts import Restarts


@dataclass
class Part:
    """The lines from `start` up to `end`."""

    start: int
    setup: Setup
    end: float = math.inf
    events: dict[Hashable, list[LogEvent]] = field(default_factory=dict)  # the first and the last
    origins: dict[LineOrigin, int] = field(default_factory=dict)  # each with its last line read
    stacks: dict[int, list[Frame]] = field(default_factory=dict)  # by the line of the crash
    last_lines: dict[LineOrigin, Evidence] = field(default_factory=dict)
    has_timeout: bool = False  # `last_lines` are then from before the first
    restarts: Restarts = field(default_factory=Restarts)
    last_words: dict[Hashable, Signature] = field(default_factory=dict)  # the first, by process

    def all_events(self) -> Iterator[LogEvent]:
        return (event for repeats in self.events.values() for event in repeats)

    def close(self) -> None:
        """Put the events in the order of their lines, and free what only reading them needed."""
        self.events = {None: sorted(self.all_events(), key=lambda event: event.line)}
        self.restarts, self.last_words = Restarts(), {}

    def split(self, start: int) -> "Part":
        """End this part before a line, and return the part that starts there."""
        new = Part(start, self.setup.split(start), self.end)
        self.end = start
        for key, events in self.events.items():
            if later := [event for event in events if event.line >= start]:
                new.events[key, "moved"] = later
                del events[-len(later) :]
        new.origins = {origin: line for origin, line in self.origins.items() if line >= start}
        new.stacks = {line: stack for line, stack in self.stacks.items() if line >= start}
        if self.last_lines and max(each.line for each in self.last_lines.values()) >= start:
            new.last_lines, self.last_lines = self.last_lines, {}
        return new
