"""Reads a ring while its rank writes it."""

import fcntl
import mmap
import re
from pathlib import Path
from typing import NamedTuple

from commsan.model.frames import Frame
from commsan.readers.frames import find_frame
from commsan.recorder import format

_SLOT_BYTES = format.SLOT.size
_STAMP_WORDS = _SLOT_BYTES // 4
_FATAL = re.compile(r"Fatal Python error: (.*)")


class Fault(NamedTuple):
    """What faulthandler wrote as a process ended."""

    name: str  # such as "Segmentation fault"; empty where it only dumped the stack
    frames: tuple[Frame, ...]


class RingReader:
    """Maps one rank's ring file, and hands out the slots written since the last read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._slots = _slots_in(path)
        self._file = path.open("r+b")
        self._memory = mmap.mmap(self._file.fileno(), 0)
        self._next = 0

    def close(self) -> None:
        self._memory.close()
        self._file.close()

    @property
    def has_writer(self) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return True
        return False

    @property
    def heartbeat_ns(self) -> int:
        return int(format.WORD.unpack_from(self._memory, format.HEARTBEAT_AT)[0])

    @property
    def busy_bits(self) -> int:
        return int(format.WORD.unpack_from(self._memory, format.BUSY_AT)[0])

    def has_unread(self, slots: int) -> bool:
        """Tell whether the writer is more than this many slots ahead."""
        slot = self._next + slots
        stamp = self._stamps(slot, 1)[0]
        return bool(stamp) and (stamp - slot - 1) & format.STAMP_MASK < format.STAMP_MASK // 2

    def request_dump(self, is_stopping: bool) -> None:
        at = format.LAST_REQUEST_AT if is_stopping else format.REQUEST_AT
        format.WORD.pack_into(self._memory, at, format.WORD.unpack_from(self._memory, at)[0] + 1)

    def read(self, is_over: bool) -> tuple[int, int, bytes]:
        """Return how many slots were overwritten unread, and the next run of slots with its index.

        Once the writer is gone, a slot that one of its threads never filled is passed over.
        """
        lost = self._catch_up()
        first = self._next
        end = first
        room = min(self._slots - first % self._slots, format.SEGMENT_SLOTS)
        step = 64
        while end < first + room:
            stamps = self._stamps(end, min(step, first + room - end))
            count = _count_written(stamps, end, is_over)
            end += count
            if count < len(stamps):
                break
            step = min(2 * step, 4096)
        # Copied only now, so that no slot is caught half written.
        start = self._offset(first)
        data = self._memory[start : start + (end - first) * _SLOT_BYTES]
        if self._is_lapped():
            return lost, first, b""
        self._next = end
        return lost, first, data

    def _offset(self, slot: int) -> int:
        return format.HEADER_BYTES + slot % self._slots * _SLOT_BYTES

    def _stamps(self, first: int, count: int) -> list[int]:
        start = self._offset(first)
        words = memoryview(self._memory[start : start + count * _SLOT_BYTES]).cast("I")
        return words[_STAMP_WORDS - 1 :: _STAMP_WORDS].tolist()

    def _lead(self) -> int:
        """Return how far past the next slot the record now stored there is."""
        stamp = self._stamps(self._next, 1)[0]
        return (stamp - self._next - 1) & format.STAMP_MASK if stamp else 0

    def _is_lapped(self) -> bool:
        return 0 < self._lead() < format.STAMP_MASK // 2

    def _catch_up(self) -> int:
        """Move on to the start of a recent segment, if the writer has overtaken us."""
        if not self._is_lapped():
            return 0
        kinds = self._memory[format.HEADER_BYTES :: _SLOT_BYTES]
        checkpoints = (match.start() for match in re.finditer(bytes([format.CHECKPOINT]), kinds))
        leads = sorted(
            (self._stamps(slot, 1)[0] - self._next - 1) & format.STAMP_MASK for slot in checkpoints
        )
        # The oldest may be overwritten before it is read.
        lost = leads[min(1, len(leads) - 1)] if leads else 0
        self._next += lost
        return lost


def _count_written(stamps: list[int], first: int, is_over: bool) -> int:
    if stamps == list(range(first + 1, first + 1 + len(stamps))):
        return len(stamps)
    count = 0
    for number, stamp in enumerate(stamps, 1):
        if stamp == first + number & format.STAMP_MASK:
            count = number
        elif not is_over:
            break
    return count


def _slots_in(path: Path) -> int:
    with path.open("rb") as file:
        magic, _, slots = format.HEADER.unpack(
            file.read(format.HEADER.size).ljust(format.HEADER.size)
        )
    size = format.HEADER_BYTES + slots * _SLOT_BYTES
    if magic != format.RING_MAGIC or not slots or path.stat().st_size < size:
        raise ValueError(f"{path.name} is damaged")
    return int(slots)


def read_fault(path: Path) -> Fault | None:
    """Return the fault's name and the stack that faulthandler left in a file, if it left any."""
    try:
        with path.open(errors="replace") as file:
            text = file.read(1 << 16)
    except OSError:
        return None
    fatal = _FATAL.search(text)
    printed = filter(None, map(find_frame, text.split("\n")))
    frames = tuple(each.frame for each in printed if each.frame.line)
    return Fault(fatal[1].strip() if fatal else "", frames) if text else None
