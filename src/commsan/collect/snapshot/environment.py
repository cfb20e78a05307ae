"""A process's environment as it is now.

/proc/PID/environ shows it as it was at the start, but Ray, mp.spawn and many frameworks set a
rank's variables later, and setproctitle wipes that copy. So follow libc's `environ` instead.
"""

import contextlib
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_FIXED_ADDRESS, _DYNAMIC_SYMBOLS = 2, 11
_MOST_VARIABLES, _LONGEST_VARIABLE = 20_000, 4096
_FIRST_MAPPING = re.compile(r"^([0-9a-f]+)-\S+ \S+ 0+ \S+ (\d+) +(/.*)$", re.MULTILINE)
_LIBC = re.compile(r"/(libc(-[\d.]+)?\.so[\d.]*|ld-musl[^/]*)$")


def environment_of(pid: int, maps: str) -> dict[str, str]:
    """Without permission to read the process's memory, this is its first environment."""
    entries: list[bytes] = []
    with contextlib.suppress(OSError, ValueError, IndexError, OverflowError, struct.error):
        entries = list(_live_entries(pid, maps))
    entries = entries or Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    pairs = (entry.decode(errors="replace").partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if equals}


def _live_entries(pid: int, maps: str) -> Iterator[bytes]:
    address = _address_of_environ(pid, maps)
    if address is None:
        return
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:

        def pointer(at: int) -> int:
            return int(struct.unpack("<Q", os.pread(memory.fileno(), 8, at))[0])

        table = pointer(address)
        for index in range(_MOST_VARIABLES):
            if not (entry := pointer(table + 8 * index)):
                return
            yield os.pread(memory.fileno(), _LONGEST_VARIABLE, entry).partition(b"\0")[0]


def _address_of_environ(pid: int, maps: str) -> int | None:
    """An executable that has its own copy of the variable overrides libc's."""
    executable = os.readlink(f"/proc/{pid}/exe")
    mapped = _FIRST_MAPPING.findall(maps)
    files = [(start, f"/proc/{pid}/exe") for start, _, path in mapped if path == executable][:1]
    files += [(start, f"/proc/{pid}/root{path}") for start, _, path in mapped if _LIBC.search(path)]
    for start, path in files:
        status = os.stat(path)
        if symbol := _environ_symbol(_File(status.st_dev, status.st_ino, path)):
            value, is_absolute = symbol
            return value if is_absolute else int(start, 16) + value
    return None


@dataclass(frozen=True)
class _File:
    """Equal to another where it is the same file, by whichever process's root it is reached."""

    device: int
    inode: int
    path: str = field(compare=False)


@cache
def _environ_symbol(file: _File) -> tuple[int, bool] | None:
    with open(file.path, "rb") as elf:

        def read(offset: int, size: int) -> bytes:
            return os.pread(elf.fileno(), min(size, 64 << 20), offset)

        magic, kind, table, count = struct.unpack("<6s10xH22xQ12xH2x", read(0, 64))
        if magic != _ELF64_LITTLE_ENDIAN:
            return None
        sections = list(struct.iter_unpack("<4xI16xQQI20x", read(table, 64 * count)))
        for section_kind, offset, size, link in sections:
            if section_kind == _DYNAMIC_SYMBOLS:
                _, names_offset, names_size, _ = sections[link]
                names = read(names_offset, names_size)
                for name, section, value in struct.iter_unpack("<I2xHQ8x", read(offset, size)):
                    if section and names.startswith((b"environ\0", b"__environ\0"), name):
                        return value, kind == _FIXED_ADDRESS
    return None
