"""From 3.12, Python warns of a fork in a process with threads. Ours alone must not cause that."""

from __future__ import annotations

import contextlib
import os
import warnings
from typing import Any

_MESSAGE = r"This process \(pid=\d+\) is multi-threaded, use of fork"
_filter: Any = None


def before_fork(own_threads: int) -> None:
    """Hide the warning for this fork, unless the job has threads of its own."""
    global _filter
    filters: Any = warnings.filters
    if _filter in filters:
        filters.remove(_filter)
    with contextlib.suppress(OSError):
        if own_threads and len(os.listdir("/proc/self/task")) == 1 + own_threads:
            warnings.filterwarnings("ignore", _MESSAGE, DeprecationWarning)
            _filter = warnings.filters[0]
