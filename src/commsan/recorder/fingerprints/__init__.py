"""`--fingerprint`: records what each operation takes in and gives out.

An input is read just before the issue, and a result just after its wait. Where anything but the
operation itself may have written to that memory, no claim is made about it.
"""

from __future__ import annotations

import os
from _thread import get_ident
from collections.abc import Callable
from typing import Any

from .. import format
from ..buffers import Span, has_memory
from ..journal import Journal, Ticket
from ..operators import Operator
from ..session import FINGERPRINTS, contained, session, uncompiled
from . import native
from .measure import Measurement, unobserved
from .outbox import Outbox
from .results import Result
from .scalers import has_loss_scaler

# An event's marks.
PICKLED = "p"  # the bytes are those of a Python object
DOUBTFUL = "d"  # the job may have written over the result, and by right
UNORDERED = "u"  # threads raced in this lane, so its places may not be the backend's

_OPEN_LIMIT = 256
_KEEP_VERSIONS = ("recv", "all_reduce", "broadcast")  # Gloo's other results look written to
_NOTHING = Measurement(None)


class _Open:
    """An operation whose results are yet to be read."""

    def __init__(self, journal: Journal, ticket: Ticket) -> None:
        self.journal, self.ticket, self.fields = journal, ticket, ticket[1].fields
        self.taken: Measurement | None = None
        self.results: list[Result] | None = None  # None where they cannot be read
        self.is_root_of_broadcast = False
        self.has_results = False
        self.is_followed = False  # Python holds its handle, so its wait will be seen
        self.barriers = _state.barriers
        self.marks = PICKLED * any(
            "_object" in function and file.endswith("distributed_c10d.py")
            for file, _, function in ticket[2].lines[:4]
        )


class _State:
    def __init__(self) -> None:
        self.open: dict[int, _Open] = {}  # by the id of the ticket, oldest first
        self.outbox = Outbox()
        self.barriers = 0
        self.unnamed: dict[int, tuple[Measurement, str]] = {}  # received from any source, by thread
        self.knows_of_scaler = False


_state = _State()
os.register_at_fork(after_in_child=_state.__init__)  # type: ignore[misc]


def around(operator: Operator, redispatch: Callable[..., Any]) -> Callable[..., Any]:
    def fingerprinted(keyset: Any, *args: Any) -> Any:
        operation = _before(operator, args)
        result = redispatch(keyset, *args)
        if operation is not None:
            _after(operation, result)
        return result

    return uncompiled(fingerprinted)


@contained(FINGERPRINTS)
def finished(journal: Journal, ticket: Ticket, kind: int) -> None:
    operation = _state.open.pop(id(ticket), None)
    if operation is not None:
        _close(operation, is_done=kind == format.DONE)
    elif ticket[1].fields["kind"] == "recv" and get_ident() in _state.unnamed:
        _state.outbox.put(journal, ticket, "out", *_state.unnamed.pop(get_ident()))
    _look_for_scaler(journal)


@contained(FINGERPRINTS)
def flush(journal: Journal, final: bool) -> None:
    if not session.options.fingerprint:
        return
    if not final:
        _state.outbox.send()
        return
    for key in list(_state.open):
        _abandon(key)
    _state.outbox.send_all()
    _look_for_scaler(journal)


@contained(FINGERPRINTS)
def _before(operator: Operator, args: tuple[Any, ...]) -> _Open | None:
    journal, ticket = session.journal, session.calls[get_ident()].waiting[0]
    _state.unnamed.pop(get_ident(), None)
    _state.barriers += operator.kind == "barrier"
    if journal is None or operator.kind == "barrier" or not ticket[1].traits.communicates:
        return None
    operation = _Open(journal, ticket)
    is_root = operator.kind not in ("send", "recv") and ticket[1].is_root
    with unobserved():
        inputs, outputs = operator.buffers(args, is_root)
        is_racing = _collide(inputs, outputs)
        operation.is_root_of_broadcast = is_root and operator.kind == "broadcast"
        if operator.kind == "reduce" and not is_root:
            outputs = []  # scratch space
        operation.has_results = bool(outputs) or operation.is_root_of_broadcast
        if all(map(has_memory, outputs)) and not is_racing:
            operation.results = [Result(tensor) for tensor in outputs]
    if inputs:
        operation.taken = _NOTHING if is_racing else Measurement(inputs)
    return operation


def _collide(inputs: list[Any], outputs: list[Any]) -> bool:
    """Give up on the results that this operation overwrites, and tell if it touches any."""
    if not _state.open:
        return False
    read, written = ([Span(t) for t in tensors if has_memory(t)] for tensors in (inputs, outputs))
    is_racing = False
    for key, other in list(_state.open.items()):
        results = other.results or ()
        if any(result.overlaps(written) for result in results):
            _abandon(key)
            is_racing |= other.is_followed
        elif results and results[0].is_gone():
            _abandon(key)
        else:
            is_racing |= other.is_followed and any(result.overlaps(read) for result in results)
    return is_racing


@contained(FINGERPRINTS)
def _after(operation: _Open, result: Any) -> None:
    journal, ticket = operation.journal, operation.ticket
    call, lane = session.calls[get_ident()], ticket[1].lane
    operation.is_followed = call.ticket is ticket
    if lane is not None and lane.count != ticket[3]:
        operation.marks += UNORDERED
    if operation.taken is not None:
        _state.outbox.put(journal, ticket, "in", operation.taken, operation.marks)
    if operation.has_results:
        if len(_state.open) >= _OPEN_LIMIT:
            _abandon(next(iter(_state.open)))
        _state.open[id(ticket)] = operation
        with unobserved():
            for each in operation.results or ():
                each.note_version()
        boxed = result[-1] if isinstance(result, tuple) else result
        if not operation.is_followed and native.is_waited_at_once(ticket):
            _read_natively(id(ticket), boxed, may_block=True)
        elif not operation.is_followed and native.is_bucket(ticket):
            native.after_backward(lambda: _read_natively(id(ticket), boxed, may_block=False))
    _look_for_scaler(journal)


def _read_natively(key: int, boxed: Any, may_block: bool) -> None:
    operation = _state.open.pop(key, None)
    if operation is not None:
        is_done = native.settle(boxed, may_block or operation.ticket[1].traits.runs_ahead)
        _close(operation, is_done, may_be_written=not may_block)


def _abandon(key: int) -> None:
    operation = _state.open.pop(key, None)
    if operation is not None:
        _close(operation, is_done=False)


def _close(operation: _Open, is_done: bool, may_be_written: bool = False) -> None:
    fields, results, marks = operation.fields, operation.results, operation.marks
    given = _NOTHING
    if is_done and operation.is_root_of_broadcast:
        given = operation.taken or _NOTHING
    elif is_done and results is not None:
        # After a barrier or a device's synchronisation, a result is the job's even before its wait.
        may_be_written |= fields["device"] != "cpu" or operation.barriers != _state.barriers
        has_versions = (
            operation.ticket[1].traits.connects_lazily or fields["kind"] in _KEEP_VERSIONS
        )
        with unobserved():
            views = [result.view() for result in results]
            is_stirred = not has_versions or any(result.is_stirred() for result in results)
        marks += DOUBTFUL * (may_be_written and is_stirred)
        if all(view is not None for view in views):
            given = Measurement(views)
    if operation.ticket[1].lane is not None:
        _state.outbox.put(operation.journal, operation.ticket, "out", given, marks)
    elif is_done:
        _state.unnamed[get_ident()] = given, marks


def _look_for_scaler(journal: Journal) -> None:
    if _state.outbox.has_seen_non_finite and not _state.knows_of_scaler:
        _state.knows_of_scaler = True
        if has_loss_scaler():
            journal.stand("scaler", "fingerprint_scaler")
