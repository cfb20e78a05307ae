"""What is kept of an exception: its text and its stack, and none of its frames."""

from __future__ import annotations

import inspect
import itertools
import re
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import NamedTuple

from ...model.secrets import mask
from . import stacks

_MESSAGE_LIMIT = 2000
# Errors that only say that other ranks did not answer. This is decided in the job, and not by the
# catalogue of signatures, because it decides whether the failed call keeps its sequence number
# (Journal.on_issue_error), on which the number of every later call depends.
_FROM_PEERS = re.compile(
    r"^Dist(Network|Store)Error|gloo/transport|Application timeout caused pair closure"
    r"|monitoredBarrier|NCCL communicator was aborted|ncclRemoteError|Watchdog caught"
    r"|retrieving ncclUniqueId|connectFullMesh|NCCL operation (timed out|failed)"
)


class ExceptionSummary(NamedTuple):
    """An exception with its credentials masked. It keeps no frame, and so no tensor, alive."""

    type: str
    message: str
    stack: stacks.Stack
    is_from_peers: bool


def summarise(error: BaseException, traceback: TracebackType | None = None) -> ExceptionSummary:
    stack = stacks.of_traceback(traceback or error.__traceback__)
    return ExceptionSummary(type(error).__name__, _message(error), stack, _is_from_peers(error))


def is_from_signal_handler(error: BaseException | None) -> bool:
    """Tell whether the job's handler raised this. Python runs one anywhere, even in our code."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)] if error is not None else []
    return any(_is_handler(frame, caller) for caller, frame in itertools.pairwise(frames))


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """A handler may have removed itself, so it is known by its arguments: a signal and a frame."""
    if frame.f_code.co_filename.startswith(stacks.RECORDER_FOLDER):
        return False
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest or "")
    arguments = [*map(values.get, names), *(extra if type(extra) is tuple else ())]
    return any(isinstance(a, int) and b is caller for a, b in itertools.pairwise(arguments))


def _message(error: BaseException) -> str:
    try:
        text = mask(str(error)[: 2 * _MESSAGE_LIMIT])  # before the cut, which could split a token
        return text[:_MESSAGE_LIMIT].encode(errors="replace").decode()
    except Exception:
        return ""


def _is_from_peers(error: BaseException | None) -> bool:
    """Tell whether an error, or one that led to it, only says that other ranks did not answer."""
    for _ in range(8):
        if error is None:
            break
        if _FROM_PEERS.search(f"{type(error).__name__}: {_message(error)}"):
            return True
        error = error.__cause__
    return False
