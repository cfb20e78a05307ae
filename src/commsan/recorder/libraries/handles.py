"""Follows a library's handles, none of which it keeps alive, from their issue to their wait."""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import format
from ..calls.kernels import wait_for
from ..calls.wrappers import wrap
from ..session import CALLS, contained, session
from ..writer.journal import Journal, OpRef


class _Unfinished(NamedTuple):
    journal: Journal
    refs: tuple[OpRef, ...]
    may_time_out: bool
    reference: weakref.ref[Any]  # its callback lasts as long as it does


_unfinished: dict[int, _Unfinished] = {}  # by the id of the handle


def follow_class(handle: type, waits: Sequence[str], poll: str) -> None:
    for name in waits:
        wrap(handle, name, _waiting)
    wrap(handle, poll, _polling)


@contained(CALLS)
def follow(handle: Any, refs: tuple[OpRef, ...], is_async: bool, may_time_out: bool) -> None:
    """Take the handle of operations that `calls.start` has just issued."""
    journal, key = session.journal, id(handle)
    if journal and is_async and handle is not None:
        # A drop cancels nothing: it waits for the work, or leaves it on its stream.
        kind = format.HANDED_OVER if refs[0].signature.traits.runs_ahead else format.DONE
        reference = weakref.ref(handle, lambda _: _finish(key, kind))
        _unfinished[key] = _Unfinished(journal, refs, may_time_out, reference)
    elif journal:
        for ref in refs:
            journal.finish(ref)


def _take(key: int) -> _Unfinished | None:
    found = _unfinished.pop(key, None)
    return found if found and found.journal is session.journal else None


@contained(CALLS)
def _finish(key: int, kind: int) -> None:
    if found := _take(key):
        for ref in found.refs:
            found.journal.finish(ref, kind, format.NO_WAIT * (kind == format.DONE))


def _waiting(original: Any) -> Callable[..., Any]:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        found = _take(id(self))
        if found is None:
            return original(self, *args, **kwargs)
        may_time_out = found.may_time_out or bool(args or kwargs)
        return wait_for(found.journal, found.refs, may_time_out, original, self, *args, **kwargs)

    wait._torchdynamo_disable = True  # type: ignore[attr-defined]
    return wait


def _polling(original: Any) -> Callable[..., Any]:
    def poll(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_done = original(self, *args, **kwargs)
        if is_done:
            _finish(id(self), format.DONE)
        return is_done

    return poll


# Python may empty our modules before it frees the job's handles.
atexit.register(_unfinished.clear)
