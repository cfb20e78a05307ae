"""Finds the line that touches a buffer in flight.

Watching is slow, so it covers only a call site's first few operations, and a few more once the
check at a wait has found a change. It uses no torch mode, since a mode recompiles compiled code and
sends some operators to other kernels. Instead, Tensor's in-place methods are temporarily wrapped,
which tells overlapping views from disjoint ones, and a line tracer catches all other changes.
"""

from __future__ import annotations

import sys
from types import FrameType, MethodType, TracebackType
from typing import Any

import torch

from ..session import BUFFERS, contained, session, uncompiled
from ..writer import stacks
from ..writer.exceptions import summarise
from ..writer.stacks import Stack
from .buffers import Span, has_memory
from .pending import PendingOp, pending

_WATCHED_AT_ONCE = 32
_LINES_PER_WATCH = 20_000
_SITES_COUNTED = 4096
# A call site is watched again after each of its first few sure changes, and after that only when
# its number of changes reaches a large power of two.
_SURE_REARMS, _FIRST_BACKOFF_REARM = 8, 64
# Before 3.11, tracing copies each frame's locals, which would keep the job's tensors alive.
_CAN_TRACE = sys.version_info >= (3, 11)
_COMPILER_ENTRIES = ("compile_wrapper", "catch_errors", "_compile")

_MOVE_NO_DATA = {
    *("as_strided_", "detach_", "rename_", "requires_grad_", "resize_", "resize_as_", "set_"),
    *("share_memory_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
}
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
WRITING_METHODS = (
    frozenset(
        {name for name in dir(torch.Tensor) if name.endswith("_") and not name.startswith("_")}
        | {f"__i{name}__" for name in _OPERATORS}
        | {"__setitem__"}
    )
    - _MOVE_NO_DATA
)

watched: dict[PendingOp, None] = {}
_watches_left = 300  # for the whole process, however many call sites it has
_changes: dict[int, int] = {}  # by the id of the stack that issued the operation
_replaced: list[tuple[type, str, Any]] = []


def maybe_start(op: PendingOp) -> None:
    """Watch an operation, unless its call site or the process has used up its watches."""
    global _watches_left
    stack = op.ref.stack
    if _watches_left <= 0:
        stack.watches_left = 0  # so that the native recorder stops asking
    if not op.buffers or len(watched) >= _WATCHED_AT_ONCE or stack.watches_left <= 0:
        return
    stack.watches_left -= 1
    _watches_left -= 1
    watched[op] = None
    if not _replaced:
        _wrap_methods()
    if _import_guard not in sys.meta_path:
        sys.meta_path.insert(0, _import_guard)
    _tracer.start()


def rearm(op: PendingOp, sure: bool) -> None:
    """Watch a call site again, but ever more rarely: gradient buckets always look changed."""
    global _watches_left
    stack = op.ref.stack
    if len(_changes) > _SITES_COUNTED:
        _changes.clear()
    count = _changes[id(stack)] = _changes.get(id(stack), 0) + 1
    is_due = count >= _FIRST_BACKOFF_REARM and count & (count - 1) == 0
    if is_due or (sure and count <= _SURE_REARMS):
        stack.watches_left = max(stack.watches_left, 3 if sure else 1)
        _watches_left += stack.watches_left


def is_watched(op: PendingOp) -> bool:
    return op in watched


def unwatch(op: PendingOp) -> None:
    if op in watched:
        del watched[op]
        if not watched:
            _stop()


def untrack(op: PendingOp) -> None:
    """Stop caring what happens to an operation's buffers."""
    pending.pop(op, None)
    unwatch(op)


def report(op: PendingOp, hazard: str, stack: Stack | None) -> None:
    """Record the first thing that the job has done to an operation's buffers."""
    untrack(op)
    op.record_hazard(hazard, stack)


def disable() -> None:
    global _watches_left
    _watches_left = -sys.maxsize
    _stop()


def _stop() -> None:
    watched.clear()
    _tracer.stop()
    while _replaced:
        owner, name, original = _replaced.pop()
        if original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contained(BUFFERS)
def _check_buffers(frame: FrameType, line: int) -> None:
    with torch._C.DisableTorchFunction():
        for op in list(watched):
            for buffer in op.buffers:
                change = buffer.change()
                if change and change != "maybe_written":
                    report(op, change, stacks.at_line(frame, line))
                    break


@contained(BUFFERS)
def _before_write(name: str, target: Any, args: tuple[Any, ...]) -> None:
    with torch._C.DisableTorchFunction():
        span = written_span(name, target, args)
    for op in list(watched) if span else ():
        if any(span and buffer.span.surely_overlaps(span) for buffer in op.buffers):
            report(op, "written", stacks.here())


@contained(BUFFERS)
def _note_exception(frame: FrameType, error: object, traceback: TracebackType | None) -> None:
    ops = [op for op in watched if frame.f_code in op.ref.stack.codes]
    if ops and isinstance(error, Exception) and not isinstance(error, StopIteration):
        raised = summarise(error, traceback)
        for op in ops:
            op.last_raised = raised


def before_issue(later: PendingOp) -> None:
    """Catch an operation that uses the memory of one in flight. NCCL's streams may order them."""
    for op in list(watched):
        if op.traits.runs_ahead:
            continue
        clashes = [
            theirs
            for ours in op.buffers
            for theirs in later.buffers
            if (ours.is_result or theirs.is_result) and ours.span.surely_overlaps(theirs.span)
            if not ours.is_freed
        ]
        if clashes:
            if op.fields["kind"] == "send" and op.is_answered_by(later.ref):
                op.answer = later.ref
            is_written = any(buffer.is_result for buffer in clashes)
            report(op, "written" if is_written else "read", later.ref.stack)


def written_span(name: str, target: Any, args: tuple[Any, ...]) -> Span | None:
    """Return the memory that a writing method is sure to touch."""
    if not has_memory(target):
        return None
    if name == "__setitem__":
        parts = args[0] if isinstance(args[0], tuple) else args[:1]
        if not all(type(part) in (int, slice, type(None), type(...)) for part in parts):
            return None
        try:
            target = target.detach()[args[0]]
        except (IndexError, TypeError, ValueError, RuntimeError):
            return None  # the job's own call raises the same
    elif name.startswith(("index_", "scatter_", "masked_", "put_")):
        return None
    return Span(target)


class _MethodWrapper:
    """Wraps a method, and compares equal to it: tensor subclasses look functions up in tables."""

    def __init__(self, name: str, original: Any, moves_storage: bool = False) -> None:
        self.__name__, self.__wrapped__, self._moves_storage = name, original, moves_storage

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        # Code that asks the class for a method may keep it in a table, long after the watch.
        return self.__wrapped__ if instance is None else MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(other == self.__wrapped__)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    @uncompiled
    def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        if BUFFERS in session.failed_parts:
            _stop()
        if not self._moves_storage:
            _before_write(self.__name__, target, args)
            return self.__wrapped__(target, *args, **kwargs)
        result = self.__wrapped__(target, *args, **kwargs)
        caller = sys._getframe().f_back
        if caller:
            _check_buffers(caller, caller.f_lineno)
        return result


class _DataWrapper:
    """Wraps `Tensor.data`, to see the assignments that swap a tensor's memory."""

    def __init__(self) -> None:
        self._original = torch.Tensor.data
        self._set = _MethodWrapper("data", self._original.__set__, moves_storage=True)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self._original.__get__(instance, owner)

    @uncompiled
    def __set__(self, instance: Any, value: Any) -> None:
        self._set(instance, value)


class _ImportGuard:
    """Ends the watch before more of torch is imported: its compiler copies Tensor's __dict__."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if _replaced and name.startswith("torch"):
            _stop()


def _wrap_methods() -> None:
    wrappers: list[tuple[type, str, Any]] = [
        (torch.Tensor, name, _MethodWrapper(name, getattr(torch.Tensor, name)))
        for name in WRITING_METHODS
    ]
    if not _CAN_TRACE or sys.gettrace() not in (None, _tracer.on_call):
        wrappers.append((torch.Tensor, "data", _DataWrapper()))
        for owner, name in (
            (torch.UntypedStorage, "resize_"),
            *((torch.Tensor, name) for name in ("resize_", "set_", "backward")),
        ):
            wrappers.append((owner, name, _MethodWrapper(name, getattr(owner, name), True)))
    for owner, name, wrapper in wrappers:
        _replaced.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, wrapper)


class _Tracer:
    """Checks the watched buffers after each line of one thread, unless a debugger is tracing."""

    def __init__(self) -> None:
        self._lines_left = 0
        self._last: tuple[FrameType, int] | None = None

    def start(self) -> None:
        if not _CAN_TRACE or sys.gettrace() not in (None, self.on_call):
            return
        self._lines_left, self._last = _LINES_PER_WATCH, None
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if not frame.f_code.co_filename.startswith(stacks.RECORDER_FOLDER):
                frame.f_trace = self.on_line
            frame = frame.f_back
        sys.settrace(self.on_call)

    def stop(self) -> None:
        self._lines_left, self._last = 0, None
        if sys.gettrace() == self.on_call:
            sys.settrace(None)
            frame: FrameType | None = sys._getframe()
            while frame is not None:
                if frame.f_trace == self.on_line:
                    frame.f_trace = None
                frame = frame.f_back

    @uncompiled
    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if self._lines_left <= 0 or session.journal is None:
            self.stop()
            return None
        if "_dynamo" in code.co_filename and code.co_name in _COMPILER_ENTRIES:
            _stop()
            return None
        if code.co_filename.startswith(stacks.RECORDER_FOLDER) or _called_by_us(frame):
            return None
        return self.on_line

    @uncompiled
    def on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._lines_left -= 1
        if self._lines_left <= 0:
            self.stop()
            return None
        if event == "exception":
            _note_exception(frame, *argument[1:])
        last = self._last
        caller = frame.f_back if event == "return" else frame
        self._last = (caller, caller.f_lineno) if caller else None
        if last is not None:
            _check_buffers(*last)
        return self.on_line


def _called_by_us(frame: FrameType) -> bool:
    caller = frame.f_back
    return caller is not None and caller.f_code.co_filename.startswith(stacks.RECORDER_FOLDER)


_tracer, _import_guard = _Tracer(), _ImportGuard()
