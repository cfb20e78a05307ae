"""Counts who holds a call's outputs, to tell a copy such as `x.float()` from `x` itself.

When an output is freed says nothing, since the backend may keep it for a while. Nor do its
references during the call, most of which are torch's. So they are counted at the moment at which
torch's outermost function returns. The reader then finds out from the source whether it matters.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

import torch

from ..misuses import Flaw, record
from ..session import ARGUMENTS, contained, uncompiled
from ..writer import stacks
from ..writer.journal import OpRef

_OUTPUTS_COUNTED = 16
# In a kernel, C++ holds a tensor for its Python object, for the method's argument and boxed.
_OWNERS_IN_KERNEL = 3
_PLAIN = ("distributed_c10d.py", "c10d_logger.py")
_DECORATORS = ("typing_extensions.py", "warnings.py", "overrides.py", "_device.py")


def plain_call() -> tuple[FrameType, str] | None:
    """Return the outermost frame of the running function of torch.distributed, and its name."""
    frame: FrameType | None = sys._getframe()
    outermost, name = None, ""
    while frame is not None:
        file = frame.f_code.co_filename
        if os.path.basename(file) in (*_PLAIN, *_DECORATORS):
            outermost = frame
            name = frame.f_code.co_name if file.endswith(_PLAIN[0]) else name
        elif not file.startswith(stacks.RECORDER_FOLDER) and (outermost or file[:1] != "<"):
            break
        frame = frame.f_back
    return (outermost, name) if outermost and name and "object" not in name else None


def own_their_memory(outputs: list[Any]) -> bool:
    """Tell, in a kernel, whether only Python's references to these tensors lead to their memory."""
    if not outputs or _calibration() is None:
        return False
    return all(
        # Autograd holds more references during the call. C++ may own a leaf, as a `.grad`.
        (not tensor.is_leaf or tensor._use_count() <= _OWNERS_IN_KERNEL)
        and tensor.untyped_storage().resizable()  # not if it is NumPy's or shared
        and _sharers(tensor) in _calibration()[1]
        for tensor in outputs[:_OUTPUTS_COUNTED]
    )


def _sharers(tensor: Any) -> tuple[int, ...]:
    base = tensor._base
    storages = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return (storages,) if base is None else (storages, base._use_count(), sys.getrefcount(base))


def count_on_return(frame: FrameType, name: str, ref: OpRef, outputs: list[Any]) -> None:
    caller = frame.f_back
    if caller is None or "temporary" in ref.stack.noted:
        return
    position = id(caller), caller.f_lasti

    @contained(ARGUMENTS)
    def on_return(returned_to: FrameType, references: int) -> None:
        holders = references - _calibration()[0]
        # Something else, such as a traceback, may have kept the frame until later.
        if holders in (0, 1) and (id(returned_to), returned_to.f_lasti) == position:
            record(Flaw("temporary"), ref.stack, ref, name=name, holders=holders)

    frame.f_trace = _Counter(outputs[:_OUTPUTS_COUNTED], on_return, frame.f_trace)


class _Counter:
    """Counts references when it is freed with a frame, whose `f_trace` is its only owner."""

    def __init__(self, tensors: list[Any], then: Callable[..., None], tracer: Any = None) -> None:
        # Since torch 2.10, an owner in C++ adds one reference. This makes sure that there is one.
        self._tensors = torch._C.ScriptList(tensors)
        self._then, self._tracer = then, tracer

    @uncompiled
    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        if self._tracer is not None:
            self._tracer = self._tracer(frame, event, argument) or self._tracer

    @uncompiled
    def __del__(self, getframe: Any = sys._getframe, count: Any = sys.getrefcount) -> None:
        if caller := getframe().f_back:
            self._then(caller, max(count(self._tensors[at]) for at in range(len(self._tensors))))


@cache
def _calibration() -> Any:
    """Return what is counted for a temporary, which depends on Python's release and on torch's."""
    if not hasattr(torch._C, "ScriptList") or not hasattr(torch._C, "_storage_Use_Count"):
        return None
    counts: list[int] = []

    def call(*args: Any) -> None:
        sys._getframe().f_trace = _Counter([*args], lambda _, count: counts.append(count))

    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        named = torch.empty(1, device="cpu")
        call(named.clone())
        call(named)
        sharers = _sharers(named), _sharers(named.clone().view(1))
    return (counts[0], sharers) if len(counts) == 2 and counts[1] == counts[0] + 1 else None
