"""Python stacks, captured cheaply and without keeping any frame alive."""

from __future__ import annotations

import functools
import itertools
import opcode
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from . import frames

RECORDER_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OWN_FOLDERS = (RECORDER_FOLDER, os.path.normpath(RECORDER_FOLDER + "../simulation") + os.sep)
_CACHE_LIMIT = 4096
_DEPTH_LIMIT = 200
LOOKUPS = 16


class Line(NamedTuple):
    file: str
    number: int
    function: str


class Stack:
    """The job's frames at a call. `capture` returns the same object for the same call site."""

    __slots__ = (
        "codes", "id", "is_waited_at_once", "lines", "looks", "looks_left", "lookups_left", "noted",
        "segment", "watches_left",
    )  # fmt: skip

    def __init__(self, lines: list[Line], codes: tuple[CodeType, ...] = ()) -> None:
        self.lines = lines  # innermost first
        self.codes = codes  # held so that the ids in the cache key stay unique
        # dist.send() and dist.recv() call the asynchronous functions beside them, and wait.
        self.is_waited_at_once = (
            len(lines) > 1
            and lines[1].function in ("send", "recv")
            and lines[1].file == lines[0].file
        )
        self.id = 0
        self.segment: object = None  # the segment that `id` was defined in
        self.watches_left = 3  # how many more operations from here get their buffers watched
        self.looks, self.looks_left = 0, 8  # the same for a close look at their arguments
        self.noted: frozenset[str] = frozenset()  # the kinds of misuse recorded here
        self.lookups_left = LOOKUPS  # how many more may turn out to serve no module or parameter


Cache = dict[tuple[int, ...] | int, Stack]

_cache: Cache = {}
key_of_own_stack: Callable[[], int] | None = None  # the native recorder's, which makes no frames


def capture(innermost: FrameType | None) -> Stack:
    """Return the stack that ends in a frame of the calling thread."""
    key: list[int] = []
    frame = innermost
    while frame is not None:
        key.append(id(frame.f_code))
        key.append(frame.f_lasti)
        frame = frame.f_back
    return _cache.get(tuple(key)) or of_positions(frames.positions(innermost))


def of_positions(positions: list[tuple[CodeType, int]], cache: Cache = _cache) -> Stack:
    key = tuple([part for code, offset in positions for part in (id(code), offset)])
    found = cache.get(key)
    if found is None:
        if len(cache) >= _CACHE_LIMIT:
            cache.clear()
        lines = _lines([(code, _line_at(code, offset)) for code, offset in positions])
        found = cache[key] = Stack(lines, tuple([code for code, _ in positions]))
    return found


def here() -> Stack:
    if key_of_own_stack is None:
        return capture(sys._getframe(1))
    key = key_of_own_stack()
    found = _cache.get(key)
    if found is None:
        found = _cache[key] = capture(sys._getframe(1))
    return found


def at_line(frame: FrameType, line: int) -> Stack:
    """Return a frame's stack as it was at a line that it has just left."""
    callers = traceback.walk_stack(frame.f_back) if frame.f_back else ()
    return _of_frames([(frame, line), *callers])


def of_traceback(outermost: TracebackType | None) -> Stack:
    return _of_frames(reversed(list(traceback.walk_tb(outermost))))


def is_leaving_handler() -> bool:
    """Tell whether the job's current instruction releases an exception that it has caught.

    That frees the frames that the exception unwound, and whatever only they held.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(RECORDER_FOLDER):
        frame = frame.f_back
    if frame is None:
        return False
    opcodes, now = frame.f_code.co_code[::2], frame.f_lasti // 2
    if opcode.opname[opcodes[now]] == "POP_EXCEPT":
        return True
    # `except ... as name` ends in POP_EXCEPT, then `name = None`, then `del name`.
    around = [opcode.opname[each] for each in opcodes[max(now - 4, 0) : now + 3]]
    return "POP_EXCEPT" in around[:4] and any(name.startswith("DELETE_") for name in around[5:])


def _of_frames(walked: Iterable[tuple[FrameType, int]]) -> Stack:
    return Stack(_lines([(frame.f_code, line) for frame, line in walked]))


def _lines(walked: list[tuple[CodeType, int]]) -> list[Line]:
    jobs = (each for each in walked if not each[0].co_filename.startswith(_OWN_FOLDERS))
    return [
        Line(_absolute(code.co_filename), line or 0, code.co_name)
        for code, line in itertools.islice(jobs, _DEPTH_LIMIT)
    ]


def _line_at(code: CodeType, offset: int) -> int:
    for start, end, line in code.co_lines():
        if start <= offset < end:
            return line or 0
    return code.co_firstlineno  # it has not run an instruction yet


@functools.lru_cache(maxsize=_CACHE_LIMIT)
def _absolute(file: str) -> str:
    return os.path.abspath(file) if os.path.exists(file) else file
