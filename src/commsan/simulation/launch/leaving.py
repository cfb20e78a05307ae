"""Ends a forked rank without Python's teardown, which would copy every page that it shares."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import opcode
import os
import sys
import types
from types import FrameType
from typing import Any

from . import script

_exit = os._exit  # the recorder will wrap it, and has noted the exit by then
_SUSPENDED = (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)


class QuickExit:
    """Made in the template just before it forks, where looking at every module costs no copy."""

    def __init__(self, main: FrameType) -> None:
        self._main = main
        self._modules, self._newest = script.own_modules(), next(reversed(sys.modules))
        self._exiting: list[tuple[FrameType, int]] = []  # the stack of the latest sys.exit(0)
        self._watch_exits()

    def _watch_exits(self) -> None:
        """No exit hook is told the status, so it has to be inferred."""
        original = sys.exit

        def exit(status: Any = None, /) -> Any:
            self._exiting.clear()
            frame: FrameType | None = sys._getframe(1)
            while frame and (status is None or status == 0):
                self._exiting.append((frame, frame.f_lasti))
                frame = frame.f_back
            original(status)

        exit.__module__, exit.__qualname__ = "sys", "exit"
        sys.exit = exit

    def leave_if_successful(self) -> None:
        """Call this as the last exit hook. A rank that may have failed ends in the ordinary way."""
        main, exiting = self._main, self._exiting
        has_returned = opcode.opname[main.f_code.co_code[main.f_lasti]].startswith("RETURN_")
        if has_returned or (exiting and all(frame.f_lasti == at for frame, at in exiting)):
            _run_destructors([*self._modules, *script.own_modules(after=self._newest)])
            ctypes.CDLL(None).fflush(None)
            _exit(0)


def _run_destructors(modules: list[object]) -> None:
    """Finalise what the rank has made, and what the job's own modules hold."""
    held = [value for module in modules for value in vars(module).values()]
    objects = {id(each): each for each in (*held, *gc.get_objects())}.values()
    files = [sys.stdout, sys.stderr]
    for each in objects:
        kind = type(each)
        if not hasattr(kind, "__del__") or kind in _SUSPENDED or gc.is_finalized(each):
            continue
        if issubclass(kind, io.IOBase):
            files.append(each)
        else:
            with contextlib.suppress(Exception):
                each.__del__()
    # A wrapper's last bytes need the file under it, so the plain files come last.
    plain = (io.BufferedWriter, io.BufferedRandom, io.FileIO)
    files.sort(key=lambda file: (isinstance(file, plain), not isinstance(file, io.TextIOBase)))
    for file in files:
        with contextlib.suppress(Exception):
            file.flush() if isinstance(file, (*plain, io.TextIOBase)) else file.close()
