"""What is kept of an exception: its text and its stack, and none of its frames."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import NamedTuple

from ...model.secrets import mask
from . import stacks

_MESSAGE_LIMIT = 2000
_CHAIN_LIMIT = 8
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
    origin: str = ""
    earlier: tuple[ExceptionSummary, ...] = ()  # those that led to it, the latest first


# A dry run sets this, and its verdict then also needs the exceptions that led to one.
origin_of: Callable[[BaseException], str] | None = None


def summarise(error: BaseException, traceback: TracebackType | None = None) -> ExceptionSummary:
    summary = _summarise_one(error, traceback)
    if origin_of is None:
        return summary
    earlier = itertools.islice(_leading_to(error), _CHAIN_LIMIT)
    return summary._replace(earlier=tuple(map(_summarise_one, earlier)))


def _summarise_one(
    error: BaseException, traceback: TracebackType | None = None
) -> ExceptionSummary:
    stack = stacks.of_traceback(traceback or error.__traceback__)
    name, origin = type(error).__name__, origin_of(error) if origin_of else ""
    return ExceptionSummary(name, _message(error), stack, _is_from_peers(error), origin)


def _leading_to(error: BaseException) -> Iterator[BaseException]:
    while (earlier := error.__cause__ or error.__context__) is not None:
        yield (error := earlier)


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
    for _ in range(_CHAIN_LIMIT):
        if error is None:
            break
        if _FROM_PEERS.search(f"{type(error).__name__}: {_message(error)}"):
            return True
        error = error.__cause__
    return False
