"""Records every c10d operator as it passes the dispatcher, whoever called it.

BackendSelect is the one dispatch key that inference mode, sparse tensors, functional
collectives and DDP's C++ reducer all go through.
"""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch.distributed import ProcessGroup

from ..model.lanes import GRAPH_REPLAYS
from . import connections, fingerprints, format, groups, stacks
from .journal import Journal, Signature, Ticket
from .operators import Operator, c10d_operators, flatten
from .raised import summarise
from .session import CALLS, Call, contained, session, uncompiled

_SIGNATURES_PER_GROUP = 2048
_AWAITED_LIMIT = 1024
_AFTER = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

# Told of each operation that Python holds a handle for, before it is issued. It may return
# other arguments for the operator.
Observer = Callable[[Call, Operator, Ticket, tuple[Any, ...]], "tuple[Any, ...] | None"]

_libraries: list[Any] = []  # their kernels last as long as they do
_routes: dict[int, tuple[Any, bool]] = {}
_awaited: dict[int, Ticket] = {}  # functional collectives, by the address of their result


def install(observe: Observer) -> None:
    library, functional = (torch.library.Library(n, "IMPL") for n in ("c10d", "_c10d_functional"))
    _libraries.extend((library, functional))
    for operator in c10d_operators():
        library.impl(operator.name, _kernel(operator, observe), "BackendSelect", with_keyset=True)
    functional.impl("wait_tensor", _wait_tensor, "BackendSelect", with_keyset=True)


def _route(keyset: Any) -> tuple[Any, bool]:
    """Return the keys left to dispatch on, and whether the tensors are real."""
    route = keyset & _AFTER, not keyset.has(DispatchKey.Meta)
    _routes[keyset.raw_repr()] = route
    return route


def _kernel(operator: Operator, observe: Observer) -> Callable[..., Any]:
    redispatch = recorded = operator.overload._handle.redispatch_boxed
    if session.options.fingerprint:
        recorded = fingerprints.around(operator, redispatch)
    async_at = operator.at.get("async_op", sys.maxsize)
    has_handle = bool(operator.overload._schema.returns)

    def kernel(keyset: Any, *args: Any) -> Any:
        dispatch = keyset.raw_repr()
        remaining, real = _routes.get(dispatch) or _route(keyset)
        journal = session.journal
        if journal is None or not real:
            return redispatch(remaining, *args)
        call = session.calls[get_ident()]
        ticket = None
        try:
            from_python = call.group is not None
            ticket = _record(journal, call, operator, dispatch, args)
            if ticket and from_python and has_handle:
                call.ticket = ticket
                if len(args) <= async_at or args[async_at] or call.batch is not None:
                    args = observe(call, operator, ticket, args) or args
        except Exception:
            session.fail(CALLS)
        if ticket is None:
            if call.connection is not None:
                _end_connection(journal, call, None)
            return redispatch(remaining, *args)
        # Issuing can block: NCCL connects lazily, and a monitored barrier has no handle.
        call.waiting, call.may_time_out = (ticket,), not has_handle
        try:
            result = recorded(remaining, *args)
        except Exception as error:
            if call.connection is not None:
                _end_connection(journal, call, error)
            journal.refuse(ticket, error)
            raise
        finally:
            call.waiting = ()
            if call.connection is not None:
                _end_connection(journal, call, None)
        if not has_handle:
            journal.finish(ticket)
        return result

    return uncompiled(kernel)


def _end_connection(journal: Journal, call: Call, error: Exception | None) -> None:
    connection, call.connection = call.connection, None
    if connection is not None:
        has_failed = error and connection.may_block and summarise(error).is_from_peers
        journal.finish(connection.ticket, format.FAILED if has_failed else format.DONE)


def _record(
    journal: Journal, call: Call, operator: Operator, dispatch: int, args: tuple[Any, ...]
) -> Ticket | None:
    group, options, call.group = call.group, call.options, None
    from_python = group is not None
    if not from_python:
        group, options = ProcessGroup.unbox(args[operator.group_at or 0]), None
    info = session.groups.get(id(group))
    if info is None or info.reference() is not group:
        info = groups.info_of(group, journal)
    if not info.key:
        return None
    reduce_op = None
    if operator.reduce_at is not None:
        chosen = getattr(options, "reduceOp", None)
        reduce_op = _unboxed(args[operator.reduce_at]) if chosen is None else int(chosen.op)
    if from_python:
        stack = stacks.capture(sys._getframe(2).f_back)
    else:
        # An autograd thread has no Python frames: its work is the main thread's backward().
        caller = sys._getframe(1).f_back
        stack = stacks.capture(caller or sys._current_frames().get(session.main_thread))
    key = operator.key(args, dispatch, reduce_op)
    is_batched = call.batch is not None and call.batch_group == id(group)
    if is_batched:
        key += ("batched",)
    signature = info.signatures.get(key)
    if signature is None:
        if len(info.signatures) >= _SIGNATURES_PER_GROUP:
            info.signatures.clear()
        fields = operator.fields(args, info, reduce_op, is_batched)
        signature = info.signatures[key] = _new_signature(journal, group, info, fields)
        call.connection = connections.begin(journal, info, signature, stack)
    if signature.may_be_captured and torch._C._cuda_isCurrentStreamCapturing():
        session.unseen(GRAPH_REPLAYS)
        session.uncounted(signature.fields["group"])
        return None
    if from_python:
        ticket = journal.issue(signature, stack)
    else:
        ticket = journal.issue(signature, stack, format.ISSUE_NATIVE)
        _expect_wait(ticket, flatten(args[0]))
    error = sys.exc_info()[1]
    if error is not None and journal.is_news(("handling", id(error), type(error))):
        journal.event("handling", op=ticket[0], error=journal.describe(error))
    return ticket


def _new_signature(
    journal: Journal, group: Any, info: groups.GroupInfo, fields: dict[str, Any]
) -> Signature:
    if fields["device"] not in info.devices_used:
        info.devices_used.add(fields["device"])
        groups.announce(group, journal, fields["device"])  # a mesh may have described it since
    signature = journal.signature(**fields)
    signature.is_root = fields.get("peer") == info.own_rank
    signature.communicator = connections.communicator_of(info, fields)
    is_on_cuda = fields["device"] == "cuda" or bool(signature.communicator)
    signature.may_be_captured = is_on_cuda and hasattr(torch._C, "_cuda_isCurrentStreamCapturing")
    return signature


def _unboxed(reduce_op: Any) -> int | None:
    """Older releases of torch cannot tell which reduction a caller in C++ asked for."""
    if reduce_op._has_method("op"):
        return int(reduce_op.op())
    unbox = getattr(torch.distributed.ReduceOp, "unbox", None)
    return int(unbox(reduce_op).op.value) if unbox else None


def _expect_wait(ticket: Ticket, results: list[Any]) -> None:
    for tensor in results:
        if tensor.layout is torch.strided:
            if len(_awaited) >= _AWAITED_LIMIT:
                _awaited.clear()
            _awaited[tensor.data_ptr()] = ticket


@contained(CALLS)
def _awaited_by(tensor: Any) -> Ticket | None:
    return _awaited.pop(tensor.data_ptr(), None) if tensor.layout is torch.strided else None


@uncompiled
def _wait_tensor(keyset: Any, tensor: Any) -> Any:
    redispatch = torch.ops._c10d_functional.wait_tensor.default._handle.redispatch_boxed
    remaining, real = _routes.get(keyset.raw_repr()) or _route(keyset)
    journal = session.journal
    ticket = _awaited_by(tensor) if real and journal else None
    if ticket is None or journal is None:
        return redispatch(remaining, tensor)
    return wait_for(journal, (ticket,), False, redispatch, remaining, tensor)


def wait_for(
    journal: Journal,
    tickets: tuple[Ticket, ...],
    may_time_out: bool,
    wait: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call `wait`, showing the sampler meanwhile what this thread is blocked in."""
    call = session.calls[get_ident()]
    call.waiting, call.may_time_out = tickets, may_time_out
    try:
        result = wait(*args, **kwargs)
    except Exception:
        for ticket in tickets:
            journal.finish(ticket, format.FAILED)
            if may_time_out:
                journal.event("timed_out", op=ticket[0])
        raise
    finally:
        call.waiting = ()
    for ticket in tickets:
        journal.finish(ticket)
    return result
