"""What the forms have in common: lines that remember their place, and a sample to judge by."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from commsan.readers.logs.text import cleaner

HEAD_BYTES, TAIL_BYTES = 32 << 10, 32 << 10


class Row(NamedTuple):
    """One line of the job's output, without its newline."""

    number: int  # of the line in the user's file on which it starts
    text: bytes
    stream: str = ""  # the file or stream that it was taken from, where one file holds several


class Remarks:
    """What a report must say about a file's form."""

    def __init__(self) -> None:
        self.gaps: dict[str, str] = {}  # each summary, to its remedy
        self.filtered = False  # lines are missing
        self.ordered = False  # by times that the text itself no longer shows


# Undoes one form.
Step = Callable[[Iterator[Row], Remarks], Iterator[Row]]


@dataclass
class Sample:
    """The two ends of some text, so that judging a large log costs no more than a small one."""

    raw: bytes

    @classmethod
    def of(cls, text: bytes) -> "Sample":
        if len(text) <= HEAD_BYTES + TAIL_BYTES:
            return cls(text)
        head, tail = text[:HEAD_BYTES], text[-TAIL_BYTES:]
        # An empty line parts the two, so that no line seems to run on from one into the other.
        return cls(head[: head.rfind(b"\n") + 1 or None] + b"\n" + tail.partition(b"\n")[2])

    @cached_property
    def lines(self) -> list[bytes]:
        return self.raw.split(b"\n")

    @cached_property
    def text(self) -> bytes:
        """Return it as the log reader would see it."""
        return cleaner(self.raw)(self.raw)


def rows_of(chunks: Iterable[bytes]) -> Iterator[Row]:
    """A line that is longer than a chunk comes as several rows with one number."""
    number = 1
    for chunk in chunks:
        *lines, rest = chunk.split(b"\n")
        for line in lines:
            yield Row(number, line)
            number += 1
        if rest:
            yield Row(number, rest)
