"""Ends a dry run for a reason that is not the job's fault. Nothing here needs torch."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from ..recorder import options
from ..recorder.files import write_atomically
from ..recorder.writer import stacks
from .channel import CUT_SUFFIX, LIMIT_FILE

_POLL_S = 1.0


def end_with_gap(
    summary: str,
    remedy: str = "",
    error: BaseException | None = None,
    ranks: Iterable[int] = (),
) -> NoReturn:
    """Have the supervisor stop the whole job, and report the run as incomplete.

    `summary` is a whole clause, such as "flash_attn's kernels need a GPU". The site is where
    `error` was raised, or else the caller's. What this process has raised is then no finding, and
    nor is the end of the other `ranks`, which a launcher can name. The calling thread waits to be
    killed, so that none of the job's handlers runs and no peer loses it.
    """
    traceback = error and error.__traceback__
    stack = stacks.of_traceback(traceback) if traceback else stacks.here()
    note = {
        "summary": summary,
        "remedy": remedy,
        "pid": os.getpid(),
        "ranks": list(ranks),
        "frames": stack.lines,
    }
    flush_output()
    with contextlib.suppress(KeyError, OSError):
        name = f"{time.monotonic_ns():020d}-{os.getpid()}{CUT_SUFFIX}"
        write_atomically(spool() / name, json.dumps(note).encode(), "job")
        while (spool() / LIMIT_FILE).exists():
            time.sleep(_POLL_S)
    leave(summary)


@functools.cache
def spool() -> Path:
    return Path(options.Options.decode(os.environ[options.VARIABLE]).spool)


def flush_output() -> None:
    """The supervisor kills the process, which would lose what it has printed."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def leave(reason: str) -> NoReturn:
    """End a process that no supervisor is going to end."""
    with contextlib.suppress(OSError):
        os.write(2, f"commsan: the dry run ends here: {reason}\n".encode(errors="replace"))
    os._exit(1)
