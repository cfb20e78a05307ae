"""Reads the frames of other threads without letting those threads run in the meantime.

Python 3.11 makes a frame's object when it is first asked for, and may collect garbage just then.
If a finalizer releases the GIL, as a tensor's does, the other thread can leave that frame, and the
process reads freed memory. Inside `sys._current_frames` it can deadlock instead
(https://github.com/python/cpython/issues/106883). Python 3.10 has its frame objects already, and
3.12 collects only between instructions.
"""

from __future__ import annotations

import gc
import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain, repeat, starmap, takewhile, tee
from types import CodeType, FrameType
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_POSITION = operator.attrgetter("f_code", "f_lasti")
_RESTORE = {True: gc.enable, False: gc.disable}


def thread_idents() -> list[int]:
    """Return the threads that have a Python frame."""
    return _without_collection(partial(list, chain.from_iterable(_current_frames())))


def positions_of_thread(ident: int) -> list[tuple[CodeType, int]]:
    """Return another thread's `positions`, or none if it has no frame.

    No frame ever reaches Python code. One that did could outlast its function, and keep the job's
    tensors and handles alive: until this thread has the GIL again, or for longer in a cycle.
    """
    return _positions(map(operator.methodcaller("get", ident), _current_frames()))


def positions(innermost: FrameType | None) -> list[tuple[CodeType, int]]:
    """Return the code and instruction offset of a frame and of its callers, all at one moment."""
    return _positions(iter([innermost]))


def _current_frames() -> Iterator[dict[int, FrameType]]:
    return starmap(sys._current_frames, [()])


def _positions(innermost: Iterator[FrameType | None]) -> list[tuple[CodeType, int]]:
    # A loop written in Python could lose the GIL between two frames.
    steps: Any = chain(innermost, repeat("f_back"))
    walk = takewhile(bool, accumulate(steps, getattr))
    return _without_collection(partial(list, map(_POSITION, walk)))


def _without_collection(read: Callable[[], _Result]) -> _Result:
    """Call `read`, which must be written in C, with the garbage collector off."""
    if sys.version_info[:2] != (3, 11):
        return read()
    # The job may turn the collector on and off too, and must not see or lose a change. So `list`
    # asks, disables, reads and restores in one call, which keeps the GIL. Every iterator is made
    # beforehand, since making one can start a collection.
    call: Any = operator.call
    ask, restore = tee(map(_RESTORE.get, map(call, [gc.isenabled])))
    steps: Any = chain(ask, map(call, [gc.disable, read]), map(call, restore))
    try:
        result: _Result = list(steps)[2]
    except BaseException:
        list(map(call, restore))
        raise
    return result
