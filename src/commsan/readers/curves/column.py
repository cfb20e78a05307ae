"""A list of numbers that keeps only its end in memory, so that a log of any length fits.

Plain arrays would take 24 bytes for each step, metric and rank: 2.5 GB for a run of 100,000 steps
in which 512 ranks each print a loss and a gradient norm.
"""

import os
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Any, TypeVar

CHUNK = 1024

Number = TypeVar("Number", int, float)


class SpillFile:
    """One unnamed temporary file for many columns, made once the first of them needs it."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def write(self, data: bytes) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.seek(0, os.SEEK_END)
        if self._file.write(data) != len(data):
            raise OSError("no room")
        return offset

    def read(self, offset: int) -> bytes:
        assert self._file
        self._file.seek(offset)
        return self._file.read(8 * CHUNK)


class Column(Sequence[Number]):
    """Numbers are appended to `tail`, and `spill` moves the older ones to a temporary file."""

    def __init__(self, typecode: str, spill_file: SpillFile) -> None:
        self.tail: array[Any] = array(typecode)  # never empty unless the column is
        self._spill_file = spill_file
        self._offsets: list[int] = []
        self._cached: tuple[int, array[Any]] | None = None

    def spill(self) -> None:
        """Move a chunk from the tail to the file. With nowhere to write, it stays in memory."""
        if len(self.tail) > CHUNK:
            with suppress(OSError):
                self._offsets.append(self._spill_file.write(self.tail[:CHUNK].tobytes()))
                del self.tail[:CHUNK]

    def truncate(self, length: int) -> None:
        chunk = max(length - 1, 0) // CHUNK
        if chunk < len(self._offsets):
            self.tail[:] = self._chunk(chunk)
            del self._offsets[chunk:]
        del self.tail[length - CHUNK * len(self._offsets) :]

    def _chunk(self, number: int) -> "array[Any]":
        offset = self._offsets[number]
        if self._cached is None or self._cached[0] != offset:
            self._cached = offset, array(self.tail.typecode, self._spill_file.read(offset))
        return self._cached[1]

    def __len__(self) -> int:
        return CHUNK * len(self._offsets) + len(self.tail)

    def __iter__(self) -> Iterator[Number]:
        for number in range(len(self._offsets)):
            yield from self._chunk(number)
        yield from self.tail

    def __getitem__(self, index: Any) -> Any:
        index += len(self) if index < 0 else 0
        if index >= CHUNK * len(self._offsets):
            return self.tail[index - CHUNK * len(self._offsets)]
        return self._chunk(index // CHUNK)[index % CHUNK]
