"""Tells the simulation's own failures from the errors that only pass through its frames."""

from __future__ import annotations

import opcode
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType, TracebackType

import torch

from ...model import origins
from ..errors import is_as_on_gpu, unbound_names

_PACKAGE = __name__.rsplit(".", 2)[0]
_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_THE_JOBS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(_FOLDER[:-1]) + os.sep)
_PYTHONS = (os.path.dirname(os.__file__) + os.sep, "<frozen")
_MISSED_NAME = re.compile(r"(?:cannot import )?name '(\w+)'")
_WRONG_CALL = re.compile(r"([\w.<>]+)\(\) (?:got|takes|missing) ")


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_FOLDER)


def origin_of(error: BaseException) -> str:
    if is_as_on_gpu(error):
        return origins.AS_ON_GPU
    if not isinstance(error, Exception):
        return ""
    if _misses_part_of_a_stand_in(error):
        return origins.INCOMPLETE
    if _misses_a_failed_import(error):
        return origins.UNBOUND
    return origins.FAILED if _has_failed(error) else ""


def _has_failed(error: Exception) -> bool:
    entries = list(_entries(error.__traceback__))
    codes = [each.tb_frame.f_code for each in entries]
    last = max((index for index, code in enumerate(codes) if is_ours(code)), default=None)
    if last is None or isinstance(error, SyntaxError) or any(map(_is_jobs, codes[last:])):
        return False
    instruction = opcode.opname[codes[last].co_code[entries[last].tb_lasti]]
    if instruction == "CALL_FUNCTION_EX":  # f(*args, **kwargs) passes on what the job gave
        return False
    # Python 3.11 may point at the cache that follows a call, or at the instruction before it.
    is_call = "CALL" in instruction or instruction == "CACHE"
    is_torchs = type(error).__name__ in origins.TORCHS_ERRORS or (
        last + 1 < len(codes) and isinstance(error, AssertionError)
    )
    return not (is_call and is_torchs)


def _entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def _is_jobs(code: CodeType) -> bool:
    file = code.co_filename
    is_pythons = file.startswith(_PYTHONS) and "-packages" not in file
    return not is_pythons and not file.startswith(_NOT_THE_JOBS)


def _misses_a_failed_import(error: Exception) -> bool:
    """Jobs import what needs a GPU under `try`, and then use it all the same."""
    if not (missed := _MISSED_NAME.match(str(error))):
        return False
    modules = [each.tb_frame.f_globals.get("__name__") for each in _entries(error.__traceback__)]
    module = error.name if isinstance(error, ImportError) else modules[-1] if modules else None
    return isinstance(error, ImportError | NameError) and (module, missed[1]) in unbound_names


def _misses_part_of_a_stand_in(error: Exception) -> bool:
    if isinstance(error, AttributeError):
        owner = getattr(error, "obj", None)
        kind = owner if isinstance(owner, type) else type(owner)
        return str(kind.__module__).startswith(_PACKAGE)
    call = _WRONG_CALL.match(str(error)) if isinstance(error, TypeError) else None
    return bool(call and any(each.__qualname__ == call[1] for each in _our_functions()))


def _our_functions() -> Iterator[FunctionType]:
    """Those that are made in a loop are found only where they have been put."""
    modules: list[ModuleType] = [
        module
        for name, module in list(sys.modules.items())
        if module and name.startswith((_PACKAGE, "torch.cuda", "torch.accelerator"))
    ]
    members = [each for module in modules for each in list(vars(module).values())]
    classes = [each for each in members if issubclass(type(each), type)]
    for each in (*members, *(method for kind in classes for method in vars(kind).values())):
        if type(each) is FunctionType and is_ours(each.__code__):
            yield each
