"""Streams that give every good byte before they raise `Unreadable`."""

import io
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from commsan.readers.source import HEAD_BYTES, Unreadable

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CHUNK_BYTES = 1 << 18
CUT_SHORT = "is cut short"


def cannot_read(error: OSError) -> Unreadable:
    return Unreadable(f"cannot be read: {(error.strerror or str(error)).lower()}")


class CountedFile(io.FileIO):
    """A regular file that says how many bytes each read took."""

    def __init__(self, name: str, count: Callable[[int], None]) -> None:
        super().__init__(name)
        self._count = count

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        try:
            length = super().readinto(buffer) or 0
        except OSError as error:
            raise cannot_read(error) from error
        self._count(length)
        return length

    def readall(self) -> bytes:
        try:
            return super().readall()
        except OSError as error:
            raise cannot_read(error) from error


class ChunkStream(io.BufferedIOBase):
    """Reads from chunks, and only forwards.

    `io.BufferedReader` drops what it has gathered when a read fails. Here that read comes back
    short, and the next one raises.
    """

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = io.BytesIO()
        self._position = 0
        self._damage: Unreadable | None = None
        self._raised = False
        self.head = self._gather(HEAD_BYTES)
        self._chunk = io.BytesIO(self.head + self._chunk.read())

    @property
    def unraised_damage(self) -> Unreadable | None:
        """Damage that a reader came to, but stopped just short of being told about."""
        return None if self._raised else self._damage

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        data = self._gather(-1 if size is None else size)
        if not data and size != 0 and self._damage:
            self._raised = True
            raise self._damage
        self._position += len(data)
        return data

    def read1(self, size: int = -1, /) -> bytes:
        return self.read(CHUNK_BYTES if size < 0 else size)

    def tell(self) -> int:
        return self._position

    def skip_to(self, position: int) -> None:
        while self._position < position and self.read(min(position - self._position, CHUNK_BYTES)):
            pass

    def _gather(self, size: int) -> bytes:
        parts = []
        while size:
            part = self._chunk.read(size)
            if not part and not self._advance():
                break
            parts.append(part)
            if size > 0:
                size -= len(part)
        return b"".join(parts)

    def _advance(self) -> bool:
        try:
            self._chunk = io.BytesIO(next(self._chunks))
        except StopIteration:
            return False
        except Unreadable as damage:
            self._damage = damage
            return False
        return True
