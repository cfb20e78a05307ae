"""The bounded, memory-mapped file that a rank writes. What is in it survives SIGKILL."""

from __future__ import annotations

import fcntl
import itertools
import json
import mmap
import os
from time import monotonic_ns
from typing import NamedTuple

from .. import format
from ..format import HEADER_BYTES, RING_SLOTS, STAMP_MASK, TEXT_BYTES

_SLOT_BYTES = format.SLOT.size
_pack_slot, _pack_text = format.SLOT.pack_into, format.TEXT.pack_into
_encode = json.JSONEncoder(separators=(",", ":")).encode


class DumpRequests(NamedTuple):
    """How often the supervisor has asked for a Flight Recorder dump."""

    on_stall: int = 0
    before_stop: int = 0


class Ring:
    """Writes fixed-size slots to the file, overwriting the oldest.

    It takes no lock: under the GIL, drawing slot numbers from a counter is atomic.
    """

    __slots__ = ("_fd", "_memory", "_numbers")

    def __init__(self, path: str, slots: int = RING_SLOTS) -> None:
        size = HEADER_BYTES + slots * _SLOT_BYTES
        unfinished = path + ".new"
        self._fd = os.open(unfinished, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            _reserve(self._fd, size)
            self._memory = mmap.mmap(self._fd, size)
            # The kernel drops this lock when the process ends, in any PID namespace.
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            format.HEADER.pack_into(self._memory, 0, format.RING_MAGIC, format.VERSION, slots)
            os.rename(unfinished, path)
        except OSError:
            os.close(self._fd)
            os.unlink(unfinished)
            raise
        self._numbers = itertools.count()
        self.write_heartbeat()

    def put(
        self, kind: int, value: int = 0, signature: int = 0, stack: int = 0, subject: int = 0
    ) -> int:
        slot = next(self._numbers)
        offset = HEADER_BYTES + slot * _SLOT_BYTES % (len(self._memory) - HEADER_BYTES)
        now, stamp = monotonic_ns(), slot + 1 & STAMP_MASK
        _pack_slot(self._memory, offset, kind, subject, signature, stack, value, now, stamp)
        return slot

    def put_event(self, event: dict[str, object]) -> int:
        return self.put_json(_encode(event))

    def put_json(self, event: str) -> int:
        text = event.encode()
        count = max(-(-len(text) // TEXT_BYTES), 2)
        kind, start, slot = format.TEXT_START, 0, 0
        room = len(self._memory) - HEADER_BYTES
        # All its slots are drawn in one call, so that no other thread's come between.
        for slot in list(itertools.islice(self._numbers, count)):
            part, stamp = text[start : start + TEXT_BYTES], slot + 1 & STAMP_MASK
            offset = HEADER_BYTES + slot * _SLOT_BYTES % room
            _pack_text(self._memory, offset, kind, len(part), part, stamp)
            start, count = start + TEXT_BYTES, count - 1
            kind = format.TEXT_END if count == 1 else format.TEXT_MORE
        return slot

    def write_heartbeat(self) -> None:
        format.WORD.pack_into(self._memory, format.HEARTBEAT_AT, monotonic_ns())

    def dump_requests(self) -> DumpRequests:
        offsets = format.REQUEST_AT, format.LAST_REQUEST_AT
        return DumpRequests(*(format.WORD.unpack_from(self._memory, at)[0] for at in offsets))

    def close(self) -> None:
        """Close the file. The mapping stays until its last user is gone."""
        os.close(self._fd)


def _reserve(fd: int, size: int) -> None:
    """Claim the disk space now, since a write to a sparse mapping on a full disk is a SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, 0, size)
    elif os.write(fd, bytes(size)) < size:
        raise OSError("no room for the recording")
