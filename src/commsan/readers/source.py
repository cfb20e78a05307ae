"""One file's worth of input, wherever it came from."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

HEAD_BYTES = 8192


@dataclass(frozen=True)
class Source:
    """`stream` is decompressed and at its start. It can be read once, before the next source."""

    name: str  # as reports show it
    head: bytes  # the first HEAD_BYTES, for telling formats apart
    stream: BinaryIO
    path: Path | None = None  # a plain file that holds exactly these bytes, and may be reopened
    size: int | None = None

    def read_whole(self, limit_mib: int) -> bytes:
        data = self.stream.read((limit_mib << 20) + 1)
        if len(data) > limit_mib << 20:
            raise Unreadable(f"is larger than {limit_mib} MiB, which is the limit")
        return data


class Unreadable(Exception):
    """A source is damaged or past a limit. The message reads on after the source's name.

    `Source.stream` raises it too, once it has given all the bytes before the damage.
    """


class Reader(Protocol):
    """Gathers one kind of evidence. What it took from a source before any damage still counts.

    Its `finish(gaps)` adds what it could not read to `gaps`, and returns its records, or None.
    """

    def accepts(self, source: Source) -> bool: ...

    def read(self, source: Source) -> None: ...
