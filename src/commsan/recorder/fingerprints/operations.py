"""Decides when the inputs and the outputs of an operation are fingerprinted.

An input is read just before the issue, and a result just after its wait. Where anything but the
operation itself may have written to that memory, it gets no fingerprint.
"""

from __future__ import annotations

import os
from _thread import get_ident
from collections.abc import Callable
from typing import Any

from torch._C import DisableTorchFunction

from .. import format
from ..async_ops.buffers import Span, has_memory
from ..operators import Operator
from ..session import FINGERPRINTS, contained, session, uncompiled
from ..thread_state import thread_states
from ..writer.journal import Journal, OpRef
from . import ddp
from .event_queue import EventQueue
from .measure import Measurement
from .results import Result
from .scalers import has_loss_scaler

_OPEN_LIMIT = 256
_KEEP_VERSIONS = ("recv", "all_reduce", "broadcast")  # Gloo's other results look written to
_NOTHING = Measurement(None)


class _OpenOp:
    """An operation whose results are yet to be read."""

    def __init__(self, journal: Journal, ref: OpRef) -> None:
        self.journal, self.ref, self.fields = journal, ref, ref.signature.fields
        self.input: Measurement | None = None
        self.results: list[Result] | None = None  # None where they cannot be read
        self.is_root_of_broadcast = False
        self.has_results = False
        self.is_followed = False  # Python holds its handle, so its wait will be seen
        self.barriers = _state.barriers
        self.marks = format.PICKLED * any(
            "_object" in line.function and line.file.endswith("distributed_c10d.py")
            for line in ref.stack.lines[:4]
        )


class _State:
    def __init__(self) -> None:
        self.open: dict[int, _OpenOp] = {}  # by the id of the ref, oldest first
        self.events = EventQueue()
        self.barriers = 0
        # By thread: the result and marks of a receive from any source, until its sender is known.
        self.from_any_source: dict[int, tuple[Measurement, str]] = {}
        self.has_looked_for_scaler = False


_state = _State()
os.register_at_fork(after_in_child=_state.__init__)  # type: ignore[misc]


def wrap(operator: Operator, redispatch: Callable[..., Any]) -> Callable[..., Any]:
    def fingerprinted(keyset: Any, *args: Any) -> Any:
        operation = _before(operator, args)
        result = redispatch(keyset, *args)
        if operation is not None:
            _after(operation, result)
        return result

    return uncompiled(fingerprinted)


@contained(FINGERPRINTS)
def on_finish(journal: Journal, ref: OpRef, kind: int) -> None:
    operation = _state.open.pop(id(ref), None)
    if operation is not None:
        _close(operation, is_done=kind == format.DONE)
    elif ref.signature.fields["kind"] == "recv" and get_ident() in _state.from_any_source:
        _state.events.put(journal, ref, "out", *_state.from_any_source.pop(get_ident()))
    _look_for_scaler(journal)


@contained(FINGERPRINTS)
def flush(journal: Journal, final: bool) -> None:
    if not session.options.fingerprint:
        return
    if not final:
        _state.events.write_ready()
        return
    for key in list(_state.open):
        _abandon(key)
    _state.events.drain()
    _look_for_scaler(journal)


@contained(FINGERPRINTS)
def _before(operator: Operator, args: tuple[Any, ...]) -> _OpenOp | None:
    journal, ref = session.journal, thread_states[get_ident()].waiting[0]
    _state.from_any_source.pop(get_ident(), None)
    _state.barriers += operator.kind == "barrier"
    if journal is None or operator.kind == "barrier" or not ref.signature.traits.communicates:
        return None
    operation = _OpenOp(journal, ref)
    is_root = operator.kind not in ("send", "recv") and ref.signature.is_root
    with DisableTorchFunction():
        inputs, outputs = operator.buffers(args, is_root)
        is_racing = _check_overlaps(inputs, outputs)
        operation.is_root_of_broadcast = is_root and operator.kind == "broadcast"
        if operator.kind == "reduce" and not is_root:
            outputs = []  # scratch space
        operation.has_results = bool(outputs) or operation.is_root_of_broadcast
        if all(map(has_memory, outputs)) and not is_racing:
            operation.results = [Result(tensor) for tensor in outputs]
    if inputs:
        operation.input = _NOTHING if is_racing else Measurement(inputs)
    return operation


def _check_overlaps(inputs: list[Any], outputs: list[Any]) -> bool:
    """Abandon the open results that this operation overwrites; tell if it races with any."""
    if not _state.open:
        return False
    read, written = ([Span(t) for t in tensors if has_memory(t)] for tensors in (inputs, outputs))
    is_racing = False
    for key, other in list(_state.open.items()):
        results = other.results or ()
        if any(result.overlaps(written) for result in results):
            _abandon(key)
            is_racing |= other.is_followed
        elif results and results[0].is_freed():
            _abandon(key)
        else:
            is_racing |= other.is_followed and any(result.overlaps(read) for result in results)
    return is_racing


@contained(FINGERPRINTS)
def _after(operation: _OpenOp, result: Any) -> None:
    journal, ref = operation.journal, operation.ref
    thread, lane = thread_states[get_ident()], ref.signature.lane
    operation.is_followed = thread.issued is ref
    if lane is not None and lane.count != ref.seq:
        operation.marks += format.UNORDERED
    if operation.input is not None:
        _state.events.put(journal, ref, "in", operation.input, operation.marks)
    if operation.has_results:
        if len(_state.open) >= _OPEN_LIMIT:
            _abandon(next(iter(_state.open)))
        _state.open[id(ref)] = operation
        with DisableTorchFunction():
            for each in operation.results or ():
                each.note_version()
        boxed = result[-1] if isinstance(result, tuple) else result
        if not operation.is_followed and ddp.is_waited_at_once(ref):
            _read_for_ddp(id(ref), boxed, may_block=True)
        elif not operation.is_followed and ddp.is_bucket(ref):
            ddp.after_backward(lambda: _read_for_ddp(id(ref), boxed, may_block=False))
    _look_for_scaler(journal)


def _read_for_ddp(key: int, boxed: Any, may_block: bool) -> None:
    operation = _state.open.pop(key, None)
    if operation is not None:
        is_done = ddp.finish(boxed, may_block or operation.ref.signature.traits.runs_ahead)
        _close(operation, is_done, may_be_written=not may_block)


def _abandon(key: int) -> None:
    operation = _state.open.pop(key, None)
    if operation is not None:
        _close(operation, is_done=False)


def _close(operation: _OpenOp, is_done: bool, may_be_written: bool = False) -> None:
    fields, results, marks = operation.fields, operation.results, operation.marks
    output = _NOTHING
    if is_done and operation.is_root_of_broadcast:
        output = operation.input or _NOTHING
    elif is_done and results is not None:
        # After a barrier or a device's synchronisation, the job may use a result before its wait.
        may_be_written |= fields["device"] != "cpu" or operation.barriers != _state.barriers
        has_versions = (
            operation.ref.signature.traits.connects_lazily or fields["kind"] in _KEEP_VERSIONS
        )
        with DisableTorchFunction():
            views = [result.view() for result in results]
            has_new_version = not has_versions or any(
                result.has_new_version() for result in results
            )
        marks += format.MAYBE_OVERWRITTEN * (may_be_written and has_new_version)
        if all(view is not None for view in views):
            output = Measurement(views)
    if operation.ref.signature.lane is not None:
        _state.events.put(operation.journal, operation.ref, "out", output, marks)
    elif is_done:
        _state.from_any_source[get_ident()] = output, marks


def _look_for_scaler(journal: Journal) -> None:
    if _state.events.has_seen_non_finite and not _state.has_looked_for_scaler:
        _state.has_looked_for_scaler = True
        if has_loss_scaler():
            journal.set_sticky("scaler", "fingerprint_scaler")
