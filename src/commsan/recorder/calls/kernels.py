"""Records every c10d operator as it passes the dispatcher, whoever called it.

BackendSelect is the one dispatch key that inference mode, sparse tensors, functional
collectives and DDP's C++ reducer all go through.
"""

from __future__ import annotations

import contextlib
import sys
from _thread import get_ident
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

import torch
from torch._C import DispatchKey
from torch.distributed import ProcessGroup

from ...model.lanes import EVERY_GROUP, GRAPH_REPLAYS
from .. import format
from ..arguments import inspection
from ..async_ops import tracking
from ..fingerprints import operations as fingerprints
from ..groups import connections, registry
from ..groups.registry import known_groups
from ..known_calls import KnownCall, known_calls, known_sites, remember
from ..operators import Operator, c10d_operators, flatten
from ..session import CALLS, contained, session, uncompiled
from ..subjects import lookup as subjects
from ..thread_state import ThreadState, thread_states
from ..writer import frames, stacks
from ..writer.exceptions import is_from_signal_handler, summarise
from ..writer.journal import Journal, OpRef, Signature

SIGNATURES_PER_GROUP = 2048
AWAITED_LIMIT = 1024
_IS_CAPTURING = "_cuda_isCurrentStreamCapturing"
_AFTER = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

_libraries: list[Any] = []  # their kernels last as long as they do
_routes: dict[int, tuple[Any, bool]] = {}  # what _route returned, by key set
awaited: dict[int, OpRef] = {}  # functional collectives, by the address of their result
installed: dict[Operator, Callable[..., Any]] = {}
wrapper_codes: set[int] = set()  # the ids of the code that stands for a method of ProcessGroup
before_next_call: list[Callable[[], None]] = []  # each is run once, by the thread that takes it


def install() -> None:
    library, functional = (torch.library.Library(n, "IMPL") for n in ("c10d", "_c10d_functional"))
    _libraries.extend((library, functional))
    for operator in c10d_operators():
        installed[operator] = _kernel(operator)
        library.impl(operator.name, installed[operator], "BackendSelect", with_keyset=True)
    functional.impl("wait_tensor", _wait_tensor, "BackendSelect", with_keyset=True)


def run_before_call() -> None:
    with contextlib.suppress(IndexError):  # another thread was first
        before_next_call.pop()()


def _route(keyset: Any) -> tuple[Any, bool]:
    """Return the keys left to dispatch on, and whether the tensors are real."""
    route = keyset & _AFTER, not keyset.has(DispatchKey.Meta)
    _routes[keyset.raw_repr()] = route
    return route


def _kernel(operator: Operator) -> Callable[..., Any]:
    redispatch = recorded = operator.overload._handle.redispatch_boxed
    if session.options.fingerprint:
        recorded = fingerprints.wrap(operator, redispatch)
    async_at = operator.at.get("async_op", sys.maxsize)
    has_handle = operator.has_handle

    def kernel(keyset: Any, *args: Any) -> Any:
        dispatch = keyset.raw_repr()
        remaining, real = _routes.get(dispatch) or _route(keyset)
        journal = session.journal
        if journal is None or not real:
            return redispatch(remaining, *args)
        thread = thread_states[get_ident()]
        ref, thread.recorded = thread.recorded, None
        try:
            if before_next_call:
                run_before_call()
            from_python = thread.group is not None  # and not yet recorded
            ref = ref or _record(journal, thread, operator, dispatch, args)
            if ref and from_python and has_handle:
                thread.issued = ref
                if ref.stack.looks_left:
                    thread.look = inspection.begin(operator, ref, args)
                if len(args) <= async_at or args[async_at] or thread.batch is not None:
                    op = thread.pending = tracking.before_issue(operator, ref, args)
                    if op and op.send_copy:
                        args = (op.send_copy.copies, *args[1:])
        except Exception as error:
            session.stop_part(CALLS)
            if is_from_signal_handler(error):
                raise
        except BaseException:
            # After Ctrl-C, the call may be counted though it is never issued.
            session.note_uncounted(EVERY_GROUP)
            raise
        if ref is None:
            if thread.connection is not None:
                _end_connection(journal, thread, None)
            return redispatch(remaining, *args)
        # Issuing can block: NCCL connects lazily, and a monitored barrier has no handle.
        thread.waiting, thread.may_time_out = (ref,), not has_handle
        try:
            result = recorded(remaining, *args)
        except Exception as error:
            if thread.connection is not None:
                _end_connection(journal, thread, error)
            journal.on_issue_error(ref, error)
            raise
        finally:
            thread.waiting = ()
            if thread.connection is not None:
                _end_connection(journal, thread, None)
        if not has_handle:
            journal.finish(ref)
        return result

    return uncompiled(kernel)


def _end_connection(journal: Journal, thread: ThreadState, error: Exception | None) -> None:
    connection, thread.connection = thread.connection, None
    if connection is not None:
        has_failed = error and connection.may_block and summarise(error).is_from_peers
        journal.finish(connection.ref, format.FAILED if has_failed else format.DONE)


def _record(
    journal: Journal, thread: ThreadState, operator: Operator, dispatch: int, args: tuple[Any, ...]
) -> OpRef | None:
    group, options, thread.group = thread.group, thread.options, None
    keys, thread.keys = thread.keys, None
    from_python = group is not None
    if not from_python:
        group, options = ProcessGroup.unbox(args[operator.group_at or 0]), None
    info = known_groups.get(id(group))
    if info is None or info.reference() is not group:
        info = registry.info_of(group, journal)
    if not info.key:
        return None
    reduce_op = None
    if operator.reduce_at is not None:
        chosen = getattr(options, "reduceOp", None)
        reduce_op = _unboxed(args[operator.reduce_at]) if chosen is None else int(chosen.op)
    if caller := sys._getframe(1).f_back:
        stack = stacks.capture(caller.f_back if id(caller.f_code) in wrapper_codes else caller)
    else:
        # An autograd thread has no Python frames: its work is the main thread's backward().
        stack = stacks.of_positions(frames.positions_of_thread(session.main_thread))
    key = operator.key(args, dispatch, reduce_op)
    is_batched = thread.batch is not None and thread.batch_group == id(group)
    if is_batched:
        key += ("batched",)
    signature = info.signatures.get(key)
    if signature is None:
        if len(info.signatures) >= SIGNATURES_PER_GROUP:
            info.signatures.clear()
        fields = operator.fields(args, info, reduce_op, is_batched)
        if from_python:
            inspection.on_new_signature(operator, args, fields, stack)
        signature = info.signatures[key] = _new_signature(journal, group, info, fields)
        thread.connection = connections.begin(journal, info, signature, stack)
    if keys and signature.lane and operator.has_handle:
        remember(known_sites, keys[1], stack)
        if keys[0] not in known_calls or known_calls[keys[0]].group is not info.reference:
            remember(known_calls, keys[0], _known_call(operator, args, signature, info))
    if signature.may_be_captured and note_capture(signature):
        return None
    subject = thread.subject
    if subject is None and stack.lookups_left:
        subject = subjects.subject_of(operator.kind, args[0], stack)
    if from_python:
        ref = journal.issue(signature, stack, format.ISSUE, subject)
    else:
        ref = journal.issue(signature, stack, format.ISSUE_NATIVE, subject)
        _expect_wait(ref, flatten(args[0]))
    note_handling(journal, ref)
    return ref


def note_capture(signature: Signature) -> bool:
    """Tell whether a call goes into a CUDA graph, whose replays will pass unseen."""
    is_captured = hasattr(torch._C, _IS_CAPTURING) and getattr(torch._C, _IS_CAPTURING)()
    if is_captured:
        session.note_unseen(GRAPH_REPLAYS)
        session.note_uncounted(signature.fields["group"])
    return bool(is_captured)


def note_handling(journal: Journal, ref: OpRef) -> None:
    """Record the exception in whose `except` block an operation was issued, if any."""
    error = sys.exc_info()[1]
    if error is not None and journal.under_rate_limit(("handling", id(error), type(error))):
        journal.event("handling", op=ref.slot, error=journal.encode_error(error))


def _new_signature(
    journal: Journal, group: Any, info: registry.GroupInfo, fields: dict[str, Any]
) -> Signature:
    if fields["device"] not in info.devices_used:
        info.devices_used.add(fields["device"])
        registry.record_group(group, journal, fields["device"])  # a DeviceMesh may have renamed it
    signature = journal.signature(**fields)
    signature.is_root = fields.get("peer") == info.own_rank
    signature.communicator = connections.communicator_of(info, fields)
    is_on_cuda = fields["device"] == "cuda" or bool(signature.communicator)
    signature.may_be_captured = is_on_cuda and hasattr(torch._C, _IS_CAPTURING)
    return signature


def _known_call(
    operator: Operator, args: tuple[Any, ...], signature: Signature, info: registry.GroupInfo
) -> KnownCall:
    is_send, options = operator.kind == "send", session.options
    with torch._C.DisableTorchFunction():
        inputs, outputs = operator.buffers(args, signature.is_root)
        return KnownCall(
            signature=signature,
            group=info.reference,
            kind=operator.kind,
            is_send=is_send,
            has_buffers=bool(inputs or outputs),
            has_results=bool(outputs),
            backend_writes_versions=tracking.writes_versions(signature, outputs),
            is_followed_in_python=is_send and options.protect_bytes > 0,
        )


def _unboxed(reduce_op: Any) -> int | None:
    """Older releases of torch cannot tell which reduction a caller in C++ asked for."""
    if reduce_op._has_method("op"):
        return int(reduce_op.op())
    unbox = getattr(torch.distributed.ReduceOp, "unbox", None)
    return int(unbox(reduce_op).op.value) if unbox else None


def _expect_wait(ref: OpRef, results: list[Any]) -> None:
    for tensor in results:
        if tensor.layout is torch.strided:
            if len(awaited) >= AWAITED_LIMIT:
                awaited.clear()
            awaited[tensor.data_ptr()] = ref


@contained(CALLS)
def _awaited_by(tensor: Any) -> OpRef | None:
    return awaited.pop(tensor.data_ptr(), None) if tensor.layout is torch.strided else None


@uncompiled
def _wait_tensor(keyset: Any, tensor: Any) -> Any:
    redispatch = torch.ops._c10d_functional.wait_tensor.default._handle.redispatch_boxed
    remaining, real = _routes.get(keyset.raw_repr()) or _route(keyset)
    journal = session.journal
    ref = _awaited_by(tensor) if real and journal else None
    if ref is None or journal is None:
        return redispatch(remaining, tensor)
    return wait_for(journal, (ref,), False, redispatch, remaining, tensor)


def wait_for(
    journal: Journal,
    refs: tuple[OpRef, ...],
    may_time_out: bool,
    wait: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call `wait`, showing the sampler meanwhile what this thread is blocked in."""
    thread = thread_states[get_ident()]
    thread.waiting, thread.may_time_out = refs, may_time_out
    began = monotonic_ns()
    try:
        result = wait(*args, **kwargs)
    except Exception:
        on_wait_error(journal, refs, may_time_out)
        raise
    finally:
        thread.waiting = ()
    waited = min((monotonic_ns() - began) // 1000 + 1, format.LONGEST_WAIT)
    for ref in refs:
        journal.finish(ref, format.DONE, waited)
    return result


@uncompiled
def on_wait_error(journal: Journal, refs: tuple[OpRef, ...], may_time_out: bool) -> None:
    for ref in refs:
        journal.finish(ref, format.FAILED)
        if may_time_out:
            journal.event("timed_out", op=ref.slot)
