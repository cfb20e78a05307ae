"""Records the exceptions that the job catches and only reports, as it may then exit with 0.

Python tells nobody of a handler, so this looks whenever the job prints or logs.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from collections import Counter
from typing import Any

from ...recorder.session import ENDINGS, contained, session
from ...recorder.training import hooks
from ...recorder.writer import stacks
from ..redirects.replacing import Function, wrap

_MOST_STACKS, _MOST_REPEATS = 64, 16

_counts: Counter[tuple[stacks.Line, ...]] = Counter()
_latest: list[object] = []


def install() -> None:
    wrap(logging.Logger, "makeRecord", _looking)
    hooks.on_new_world.append(_watch_output)


@contained(ENDINGS)
def _watch_output() -> None:
    _counts.clear()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, TypeError):
            if "write" not in vars(stream):
                stream.write = _looking(stream.write)  # type: ignore[method-assign]


def _looking(original: Function) -> Function:
    def report(*args: Any, **kwargs: Any) -> Any:
        if isinstance(error := sys.exc_info()[1], Exception):
            _note(error)
        return original(*args, **kwargs)

    return report


@contained(ENDINGS)
def _note(error: Exception) -> None:
    if (journal := session.journal) is None:
        return
    lines = tuple(stacks.of_traceback(error.__traceback__).lines)
    if _latest == [lines, journal.last_activity]:  # one report has many writes
        return
    _latest[:] = lines, journal.last_activity
    if _counts[lines] < _MOST_REPEATS and (lines in _counts or len(_counts) < _MOST_STACKS):
        _counts[lines] += 1
        journal.event("caught", error=journal.encode_error(error))
