"""Does to a rank what its watchdog's thread would do from within."""

from __future__ import annotations

import contextlib
import os
import pickle
from datetime import datetime

from ..model.cluster import Rank, Timeout


def write_log(timeout: Timeout, stderr: int) -> None:
    stamp = f"{datetime.now():%m%d %H:%M:%S.%f}000"
    prefix = f"[rank{_global_rank(timeout.rank)}]:[E{stamp.lstrip('0')}"
    text = "".join(f"{prefix} {file}:1] {line}\n" for file, line in timeout.log)
    with contextlib.suppress(OSError):
        os.write(stderr, text.encode())


def write_dump(rank: Rank) -> None:
    if rank.settings.dump_prefix and rank.recorder.is_enabled and rank.watchdogs:
        path = f"{rank.settings.dump_prefix}{_global_rank(rank)}"
        with contextlib.suppress(OSError), open(path, "wb") as file:
            pickle.dump(rank.recorder.dump(as_json=False), file, protocol=2)


def _global_rank(rank: Rank) -> int:
    group = next(iter(rank.watchdogs.values())).group
    return group.ranks[group.rank]
