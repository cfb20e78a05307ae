"""Records exits, and the exceptions that end a rank without reaching the top of its script."""

from __future__ import annotations

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any

from .. import upkeep
from ..session import ENDINGS, contained, session, uncompiled
from ..writer import stacks

# Their workers hand a task's exception to the parent, and live on while their peers wait.
_POOLS = ("multiprocessing/pool.py", "concurrent/futures/process.py")
# By file and function: the loops of servers' workers, and what to do when one logs an exception.
catchers: dict[tuple[str, str], Callable[[BaseException, CodeType], None]] = {}


def install() -> None:
    sys.exit = _ExitWrapper(sys.exit, "sys", is_final=False)
    os._exit = _ExitWrapper(os._exit, "os", is_final=True)
    # logging, multiprocessing and traceback's own functions all format an exception through this.
    original = traceback.TracebackException.__init__

    @functools.wraps(original)
    @uncompiled
    def formatting(*args: Any, **kwargs: Any) -> None:
        _note_formatted()
        original(*args, **kwargs)

    traceback.TracebackException.__init__ = formatting  # type: ignore[method-assign]


class _ExitWrapper:
    """Like the built-in function that it wraps, it pickles by name and binds to no instance."""

    def __init__(self, original: Any, module: str, is_final: bool) -> None:
        functools.update_wrapper(self, original)
        self.__module__ = module
        self._original, self._is_final = original, is_final

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_final or threading.get_ident() == session.main_thread:
            _note_exit(args[0] if args else kwargs.get("status"), self._is_final)
        return self._original(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(self._original.__name__)

    def __repr__(self) -> str:
        return repr(self._original)


@contained(ENDINGS)
def _note_exit(status: object, is_final: bool) -> None:
    journal, error = session.journal, sys.exc_info()[1]
    if journal:
        code = status if isinstance(status, int) else int(status is not None)
        described = journal.encode_error(error) if code and isinstance(error, Exception) else None
        journal.event("exiting", code=code, stack=journal.stack_id(stacks.here()), error=described)
        if is_final:
            journal.event("exited")


@contained(ENDINGS)
def _note_formatted() -> None:
    journal, (_, error, caught_at) = session.journal, sys.exc_info()
    if journal is None or error is None or caught_at is None:
        return
    catcher = caught_at.tb_frame.f_code
    if catcher.co_filename.endswith("multiprocessing/process.py"):
        journal.event("raised", error=journal.encode_error(error))  # it prints it, and exits with 1
    elif on_caught := catchers.get((catcher.co_filename, catcher.co_name)):
        on_caught(error, catcher)
    elif catcher.co_filename.endswith(_POOLS):
        journal.event("task_failed", error=journal.encode_error(error))
    elif not catcher.co_filename.startswith(stacks.RECORDER_FOLDER):
        upkeep.current.on_logged(error, catcher)
