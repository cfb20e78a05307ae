"""Keeps the stand-in's frames from passing for the job's, since NCCL's are native."""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from torch._C._dynamo import eval_frame

_PACKAGE = __name__.partition(".")[0]


def disguise() -> None:
    """Give our code a file name in angle brackets, like the interpreter's own, and no compiling."""
    modules = [m for name, m in sys.modules.items() if name.startswith(f"{_PACKAGE}.")]
    for function in gc.get_referrers(*map(vars, modules)):
        if isinstance(function, FunctionType) and function.__module__.startswith(_PACKAGE):
            function.__code__ = _disguised(function.__code__, f"<{function.__module__}>")


def _disguised(code: CodeType, file: str) -> CodeType:
    inner = (_disguised(c, file) if isinstance(c, CodeType) else c for c in code.co_consts)
    return _uncompiled(code.replace(co_filename=file, co_consts=tuple(inner)))


def _uncompiled(code: CodeType) -> CodeType:
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))
    return code


def replace_method(owner: type, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    """Replace a method of one of torch's native classes by `make(original)`."""
    method = make(getattr(owner, name))
    # For a Python subclass, pybind11 would take it for an override and call it again, unless the
    # calling frame has the method's name.
    method.__code__ = _uncompiled(method.__code__.replace(co_name=name))
    method.__name__ = name
    setattr(owner, name, method)


def callers() -> list[tuple[str, str, int]]:
    """Return the stack without our frames, innermost first, as Flight Recorder keeps it."""
    return [
        (frame.f_code.co_name, frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith(f"<{_PACKAGE}")
    ]
