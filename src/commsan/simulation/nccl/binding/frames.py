"""Python frames where NCCL's would be native: ours stay out of stacks and out of torch.compile."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from types import CodeType, FrameType
from typing import Any

import torch
from torch._C._dynamo import eval_frame

from ...callers import OWN_FOLDER, is_job

# What lies between a job's line and a group's method, when it calls torch.distributed itself.
_PASSED_THROUGH = ("/distributed_c10d.py", "/c10d_logger.py", "/contextlib.py")

own_files = [OWN_FOLDER]  # how their names start


def uncompiled(code: CodeType) -> CodeType:
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))
    return code


def replace_method(owner: type, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    """Replace a method of one of torch's native classes by `make(original)`."""
    if not hasattr(owner, name):  # in this release
        return
    method = make(getattr(owner, name))
    # For a Python subclass, pybind11 would take it for an override and call it again, unless the
    # calling frame has the method's name.
    method.__code__ = uncompiled(method.__code__.replace(co_name=name))
    method.__name__ = name
    setattr(owner, name, method)


def replace_function(name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    """Replace a function of distributed_c10d, also where torch has imported it by name."""
    original = getattr(torch.distributed.distributed_c10d, name, None)
    if original is None:  # in this release
        return
    function = functools.wraps(original)(make(original))
    for module_name, module in list(sys.modules.items()):
        if (
            module_name.startswith("torch.")
            and getattr(module, "__dict__", {}).get(name) is original
        ):
            setattr(module, name, function)


def callers() -> Iterator[FrameType]:
    """Yield the frames that are not ours, innermost first."""
    own = tuple(own_files)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(own):
            yield frame
        frame = frame.f_back


def is_jobs_own_call() -> bool:
    """Tell whether no part of torch but its public functions lies between the job and here."""
    files = (frame.f_code.co_filename for frame in callers())
    return any(map(is_job, islice((f for f in files if not f.endswith(_PASSED_THROUGH)), 1)))
