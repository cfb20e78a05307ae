"""Finds the line that touches a buffer in flight.

Watching is slow, so it covers only a call site's first few operations, and a few more once a
cheap check has tripped. It uses no torch mode, since a mode recompiles compiled code and steers
some operators to other kernels. Instead, Tensor's in-place methods are wrapped for the moment,
which tells overlapping views from disjoint ones, and a line tracer catches all other changes.
"""

from __future__ import annotations

import sys
from types import FrameType, MethodType, TracebackType
from typing import TYPE_CHECKING, Any

import torch

from . import stacks
from .buffers import Span, has_memory
from .raised import summarise
from .session import BUFFERS, contained, session, uncompiled

if TYPE_CHECKING:
    from .flights import Flight

_WATCHED_AT_ONCE = 32
_LINES_PER_WATCH = 20_000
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

_watched: dict[Flight, None] = {}
_watches_left = 300  # for the whole process, however many call sites it has
_stirs: dict[int, int] = {}
_replaced: list[tuple[type, str, Any]] = []


def consider(flight: Flight) -> None:
    global _watches_left
    stack = flight.ticket[2]
    if not flight.buffers or len(_watched) >= _WATCHED_AT_ONCE:
        return
    if stack.watches_left <= 0 or _watches_left <= 0:
        return
    stack.watches_left -= 1
    _watches_left -= 1
    _watched[flight] = None
    if not _replaced:
        _wrap_methods()
    if _import_guard not in sys.meta_path:
        sys.meta_path.insert(0, _import_guard)
    _tracer.start()


def rearm(flight: Flight, sure: bool) -> None:
    """Watch a call site again, ever more rarely, as gradient buckets stir each other all day."""
    global _watches_left
    stack = flight.ticket[2]
    if len(_stirs) > 4096:
        _stirs.clear()
    count = _stirs[id(stack)] = _stirs.get(id(stack), 0) + 1
    if (sure and count <= 8) or (count >= 64 and count & (count - 1) == 0):
        stack.watches_left = max(stack.watches_left, 3 if sure else 1)
        _watches_left += stack.watches_left


def covers(flight: Flight) -> bool:
    return flight in _watched


def drop(flight: Flight) -> None:
    if flight in _watched:
        del _watched[flight]
        if not _watched:
            _stop()


def end() -> None:
    global _watches_left
    _watches_left = -sys.maxsize
    _stop()


def _stop() -> None:
    _watched.clear()
    _tracer.stop()
    while _replaced:
        owner, name, original = _replaced.pop()
        if original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contained(BUFFERS)
def _look_for_changes(frame: FrameType, line: int) -> None:
    with torch._C.DisableTorchFunction():
        for flight in list(_watched):
            for buffer in flight.buffers:
                change = buffer.change()
                if change and change != "stirred":
                    flight.report(change, stacks.at_line(frame, line))
                    break


@contained(BUFFERS)
def _before_write(name: str, target: Any, args: tuple[Any, ...]) -> None:
    with torch._C.DisableTorchFunction():
        span = written_span(name, target, args)
    for flight in list(_watched) if span else ():
        if any(span and buffer.span.surely_overlaps(span) for buffer in flight.buffers):
            flight.report("written", stacks.here())


@contained(BUFFERS)
def _note_exception(frame: FrameType, error: object, traceback: TracebackType | None) -> None:
    flights = [flight for flight in _watched if frame.f_code in flight.ticket[2].codes]
    if flights and isinstance(error, Exception) and not isinstance(error, StopIteration):
        raised = summarise(error, traceback)
        for flight in flights:
            flight.last_raised = raised


def before_issue(later: Flight) -> None:
    """Catch an operation that uses the memory of one in flight. NCCL's streams may order them."""
    for flight in list(_watched):
        if flight.traits.runs_ahead:
            continue
        clashes = [
            theirs
            for ours in flight.buffers
            for theirs in later.buffers
            if (ours.is_result or theirs.is_result) and ours.span.surely_overlaps(theirs.span)
            if not ours.is_gone
        ]
        if clashes:
            if flight.fields["kind"] == "send" and flight.is_answered_by(later.ticket):
                flight.answer = later.ticket
            is_written = any(buffer.is_result for buffer in clashes)
            flight.report("written" if is_written else "read", later.ticket[2])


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


class _Method:
    """Stands in for a method, and equals it: tensor subclasses look functions up in tables."""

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
            _look_for_changes(caller, caller.f_lineno)
        return result


class _Data:
    """Stands in for `Tensor.data`, to see the assignments that swap a tensor's memory."""

    def __init__(self) -> None:
        self._original = torch.Tensor.data
        self._set = _Method("data", self._original.__set__, moves_storage=True)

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
    stand_ins: list[tuple[type, str, Any]] = [
        (torch.Tensor, name, _Method(name, getattr(torch.Tensor, name))) for name in WRITING_METHODS
    ]
    if not _CAN_TRACE or sys.gettrace() not in (None, _tracer.on_call):
        stand_ins.append((torch.Tensor, "data", _Data()))
        for owner, name in (
            (torch.UntypedStorage, "resize_"),
            *((torch.Tensor, name) for name in ("resize_", "set_", "backward")),
        ):
            stand_ins.append((owner, name, _Method(name, getattr(owner, name), True)))
    for owner, name, stand_in in stand_ins:
        _replaced.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, stand_in)


class _Tracer:
    """Runs the cheap checks after each line of one thread. It gives way to any debugger."""

    def __init__(self) -> None:
        self._lines_left = 0
        self._last: tuple[FrameType, int] | None = None

    def start(self) -> None:
        if not _CAN_TRACE or sys.gettrace() not in (None, self.on_call):
            return
        self._lines_left, self._last = _LINES_PER_WATCH, None
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if not frame.f_code.co_filename.startswith(stacks.OUR_FOLDER):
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
        if code.co_filename.startswith(stacks.OUR_FOLDER) or _called_by_us(frame):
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
            _look_for_changes(*last)
        return self.on_line


def _called_by_us(frame: FrameType) -> bool:
    caller = frame.f_back
    return caller is not None and caller.f_code.co_filename.startswith(stacks.OUR_FOLDER)


_tracer, _import_guard = _Tracer(), _ImportGuard()
