"""What Linux tells of the main thread's wait for a processor."""

from __future__ import annotations

import contextlib
import os


def starved_ns() -> int:
    """Return how long it has waited in all. A wait counts only once it is over."""
    fields = _read("/proc/self/schedstat").split()
    return int(fields[1]) if len(fields) > 1 else 0


def is_runnable() -> bool:
    """Tell whether it runs, or waits for a processor now."""
    return _read(f"/proc/self/task/{os.getpid()}/stat").rpartition(b") ")[2].startswith(b"R")


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError):
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 128)
        finally:
            os.close(file)
    return b""
