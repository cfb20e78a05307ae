"""The files in a tar archive, read in one pass.

`tarfile.open(mode="r|")` alone loads a header of any size, keeps every member in memory, takes a
bad or missing header for the archive's end, and reads through checkpoints that it could seek past.
"""

import io
import tarfile
from collections.abc import Iterator
from typing import IO, cast

from commsan.readers.inputs import limits
from commsan.readers.inputs.compression import damaged
from commsan.readers.inputs.streams import CHUNK_BYTES, CUT_SHORT, ChunkStream
from commsan.readers.source import Unreadable


class _ForwardReader:
    """What `tarfile` reads from. It bounds each read, seeks only forwards, and keeps the last."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self.tell = stream.tell
        self.seekable = stream.seekable
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= limits.MAX_TAR_HEADER:
            raise limits.past_limit(f"has a header of more than {limits.MAX_TAR_HEADER >> 20} MiB")
        self.last_read = self._stream.read(size)
        return self.last_read

    def seek(self, position: int) -> None:
        if position < self.tell():
            raise Unreadable("is damaged (a member has a wrong size)")
        if isinstance(self._stream, ChunkStream):
            self._stream.skip_to(position)
        else:
            self._stream.seek(position)


def tar_members(
    stream: io.BufferedIOBase, budget: limits.Budget
) -> Iterator[tuple[str, Iterator[bytes]]]:
    reader = _ForwardReader(stream)
    try:
        archive = tarfile.TarFile(fileobj=cast(IO[bytes], reader), errors="replace")
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            budget.add_member()
            if member.issparse():
                yield member.name, _sparse_chunks(archive, member, budget)
            elif member.isfile():
                yield member.name, _chunks(reader, member.size)
    except (tarfile.TarError, ValueError, OverflowError, OSError, IndexError) as error:
        raise (damaged(error) if reader.last_read else Unreadable(CUT_SHORT)) from error
    except RecursionError as error:
        raise Unreadable("is damaged (a header leads only to further headers)") from error
    if len(reader.last_read) < tarfile.BLOCKSIZE:
        raise Unreadable(CUT_SHORT)
    # Reading to the end also has the compression around the archive test its checksum.
    while reader.last_read:
        if reader.last_read.strip(b"\0"):
            raise Unreadable("is damaged (a member has a bad header)")
        reader.read(CHUNK_BYTES)


def _chunks(reader: _ForwardReader, size: int) -> Iterator[bytes]:
    while size > 0:
        chunk = reader.read(min(size, CHUNK_BYTES))
        if not chunk:
            raise Unreadable(CUT_SHORT)
        size -= len(chunk)
        yield chunk


def _sparse_chunks(
    archive: tarfile.TarFile, member: tarfile.TarInfo, budget: limits.Budget
) -> Iterator[bytes]:
    try:
        file = archive.extractfile(member)
        while file and (chunk := file.read(CHUNK_BYTES)):
            budget.add_unpacked(len(chunk))
            yield chunk
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise damaged(error) from error
