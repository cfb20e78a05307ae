"""Tells builds of a shared library apart, without reading its hundreds of megabytes."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

_ELF_64_LITTLE = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<6s26xQ14xHH")  # magic, and the segments' offset, size and number
_SEGMENT = struct.Struct("<I4xQ16xQ")  # type, offset, size
_NOTE = struct.Struct("<III")  # the sizes of its name and its value, and its type
_NOTES_SEGMENT, _BUILD_ID_NOTE = 4, 3


def build_id(path: str) -> str:
    """Return the GNU build id or, where the linker left none, the file's size and time."""
    with open(path, "rb") as file:
        for name, kind, value in _notes(file):
            if (name, kind) == (b"GNU\0", _BUILD_ID_NOTE):
                return value.hex()
        status = os.fstat(file.fileno())
    return f"{status.st_size}-{status.st_mtime_ns}"


def _notes(file: BinaryIO) -> Iterator[tuple[bytes, int, bytes]]:
    magic, table, size, count = _HEADER.unpack(file.read(_HEADER.size))
    for number in range(count if magic == _ELF_64_LITTLE else 0):
        file.seek(table + number * size)
        segment, start, length = _SEGMENT.unpack(file.read(_SEGMENT.size))
        file.seek(start)
        while segment == _NOTES_SEGMENT and file.tell() + _NOTE.size <= start + length:
            name_size, value_size, kind = _NOTE.unpack(file.read(_NOTE.size))
            yield _read_padded(file, name_size), kind, _read_padded(file, value_size)


def _read_padded(file: BinaryIO, size: int) -> bytes:
    return file.read(size + -size % 4)[:size]
