"""Follows asynchronous operations from their issue until they are waited for or dropped."""

from __future__ import annotations

import os
import sys
import weakref
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist

from .. import format
from ..groups.registry import info_by_key
from ..known_calls import remember
from ..operators import Operator
from ..session import BUFFERS, CALLS, contained, session
from ..writer import stacks
from ..writer.exceptions import ExceptionSummary, summarise
from ..writer.journal import OpRef, Signature
from ..writer.stacks import Stack
from . import protect, watch
from .buffers import Buffer, has_memory
from .pending import PendingOp, pending
from .watch import untrack

BUFFERS_PER_OP = 16
PENDING_LIMIT = 1024
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep

handles: dict[int, list[PendingOp]] = {}  # by the id of the Work
repeated_drops: dict[int, None] = {}  # the kinds of which no more are recorded


@contained(BUFFERS)
def before_issue(operator: Operator, ref: OpRef, args: tuple[Any, ...]) -> PendingOp | None:
    """Note the buffers of an operation about to be issued. Return None if it is a blocking one."""
    signature, is_blocking = ref.signature, ref.stack.is_waited_at_once
    if is_blocking and not pending:
        return None
    op = PendingOp(ref)
    with torch._C.DisableTorchFunction():
        inputs, outputs = operator.buffers(args, signature.is_root)
        results = {id(tensor) for tensor in outputs}
        tensors = [*outputs, *(tensor for tensor in inputs if id(tensor) not in results)]
        filled = filter(has_memory, outputs) if writes_versions(signature, outputs) else ()
        storages = {_storage_of(tensor) for tensor in filled}
        op.buffers = [
            Buffer(tensor, id(tensor) in results, _storage_of(tensor) in storages)
            for tensor in tensors[:BUFFERS_PER_OP]
            if has_memory(tensor) and tensor.numel()
        ]
        if operator.kind == "send":
            for buffer in op.buffers:
                buffer.remember_contents()
        watch.before_issue(op)
        if is_blocking:
            return None
        if session.options.protect_bytes and operator.kind == "send":
            op.send_copy = protect.copy_for_send(inputs)
    return op


def writes_versions(signature: Signature, outputs: list[Any]) -> bool:
    """Gloo's threads fill most results with tensor operations, which look like the job's writes."""
    fields, traits = signature.fields, signature.traits
    if (traits.runs_ahead and traits.is_known) or not outputs:
        return False
    if fields["kind"] in ("recv", "all_reduce", "broadcast") and len(outputs) == 1:
        is_plain = has_memory(outputs[0]) and outputs[0].is_cpu and outputs[0].is_contiguous()
        return not is_plain or fields.get("reduce_op") == "avg"
    return True


def _storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


@contained(BUFFERS)
def track(batch: list[PendingOp], work: Any, is_coalesced: bool) -> None:
    """Follow operations that have just been issued, and that share the handle `work`."""
    journal = session.journal
    if journal is None or not batch:
        return
    if is_coalesced:
        journal.event("batch", ops=[op.ref.slot for op in batch])
    if work is None or type(work).wait is not dist.Work.wait:  # or its waits would not be seen
        for op in batch:
            journal.finish(op.ref, format.DONE if work is None else format.HANDED_OVER)
            if op.send_copy:
                op.send_copy.release()
        return
    for op in batch:
        if op.send_copy:
            op.send_copy.hold_work(work)
    key = id(work)
    handle = weakref.ref(work, lambda _: on_handle_dropped(key))
    handles.setdefault(key, []).extend(batch)
    with torch._C.DisableTorchFunction():
        for op in batch:
            op.handle = handle
            for buffer in op.buffers:
                buffer.sync_version()
            if len(pending) >= PENDING_LIMIT:
                untrack(next(iter(pending)))
            pending[op] = None
            watch.maybe_start(op)


@contained(BUFFERS)
def on_wait(work: Any) -> tuple[OpRef, ...]:
    """Check the buffers as the job is about to wait, and return what it waits for."""
    batch = handles.pop(id(work), [])
    for op in batch:
        _check(op)
        untrack(op)
        if op.send_copy:
            op.send_copy.release()
    return tuple([op.ref for op in batch])  # a generator is slower, and every wait comes here


@contained(BUFFERS)
def release(work: Any, finished: bool) -> None:
    """Stop following a handle that was polled to completion, or that a future has replaced."""
    for op in handles.pop(id(work), []):
        untrack(op)
        if session.journal:
            kind = format.DONE if finished else format.HANDED_OVER
            session.journal.finish(op.ref, kind, format.NO_WAIT * finished)


@contained(BUFFERS)
def on_completed(ref: OpRef) -> None:
    """Work out which pending operations must have finished, now that this one has."""
    fields, is_p2p = ref.signature.fields, ref.signature.is_p2p
    # NCCL runs a group's collectives in order. Gloo does not, but its barrier waits for them all.
    flushes = not is_p2p and (ref.signature.traits.runs_ahead or fields["kind"] == "barrier")
    for op in list(pending):
        if op.ref.slot > ref.slot and not is_p2p:
            break
        op.others_completed = True
        is_earlier, communicator = op.ref.slot < ref.slot, ref.signature.communicator
        answers, lane = ref.signature.answers, op.ref.signature.lane
        if op.is_dropped and not session.options.strict:
            untrack(op)
        elif is_earlier and communicator and communicator == op.ref.signature.communicator:
            _check(op)
            untrack(op)
        elif op.fields["kind"] == "send":
            answers[lane] = op.is_answered_by(ref)
            if answers[lane]:
                _check(op)
                op.answer = ref
        elif op.fields["kind"] == "recv":
            answers[lane] = False
            if op.is_dropped and fields["kind"] == "barrier":
                untrack(op)
        elif flushes and op.fields["group"] == fields["group"]:
            _check(op)
            untrack(op)
        else:
            answers[lane] = False


@contained(CALLS)
def record_sender(ref: OpRef, work: Any) -> None:
    """Give a receive from any source its sequence number, now that the sender is known."""
    journal, fields = session.journal, ref.signature.fields
    info = info_by_key(fields["group"])
    if journal and info:
        resolved = journal.signature(**{**fields, "peer": info.ranks[work._source_rank()]})
        journal.finish(journal.issue(resolved, ref.stack))


@contained(BUFFERS)
def note_logged(error: BaseException, catcher: CodeType) -> None:
    """The job has caught an exception and prints it. It may have unwound past some waits."""
    ops = [op for batch in list(handles.values()) for op in batch if catcher in op.ref.stack.codes]
    raised = summarise(error) if ops else None
    for op in ops:
        if op.handled_at_issue != id(error):
            op.skipped_by = raised


def at_exit() -> None:
    """Stop following handles now, since Python may empty our modules before it frees them."""
    _drop_all()
    forget()
    watch.disable()


@contained(BUFFERS)
def _drop_all() -> None:
    for batch in list(handles.values()):
        for op in batch:
            if op.is_p2p and not op.send_copy:
                op.is_dropped = True
                op.record_hazard("dropped", None)


def forget() -> None:
    for op in [*pending, *(op for batch in handles.values() for op in batch)]:
        op.handle = None  # which also cancels the weak reference's callback
        untrack(op)
    handles.clear()
    repeated_drops.clear()


def _check(op: PendingOp) -> None:
    if op not in pending or op.is_dropped:
        return
    with torch._C.DisableTorchFunction():
        changes = {buffer.change() for buffer in op.buffers} - {None}
    for change in sorted(filter(None, changes)):
        watch.rearm(op, sure=change != "maybe_written")
        if change != "maybe_written":
            watch.report(op, change, None)


@contained(BUFFERS)
def on_handle_dropped(key: int, kind: int | None = None) -> None:
    """`kind` is the native recorder's key for drops like this one."""
    for op in handles.pop(key, []):
        _check(op)
        op.is_dropped = True
        stack = stacks.here()
        op.skipped_by = op.skipped_by or _exception_behind_drop(op, stack)
        # Dropping cancels a message, so it is recorded even after another hazard.
        is_repeated = (op in pending or op.is_p2p) and op.record_hazard("dropped", stack)
        if is_repeated and kind is not None and not session.options.strict:
            remember(repeated_drops, kind, None)
        if op.send_copy:
            op.send_copy.wait_in_background()
            op.send_copy = None
        if session.options.strict:
            watch.unwatch(op)
        elif not _may_be_used_early(op, stack):
            untrack(op)


def _exception_behind_drop(op: PendingOp, dropped_at: Stack) -> ExceptionSummary | None:
    error = sys.exc_info()[1]
    if isinstance(error, Exception) and id(error) != op.handled_at_issue:
        return summarise(error)
    if stacks.is_leaving_handler():
        # By now the exception is half freed, so only one that was seen earlier has a name.
        return op.last_raised or ExceptionSummary(
            "an exception", "", dropped_at, is_from_peers=False
        )
    return None


def _may_be_used_early(op: PendingOp, dropped_at: Stack) -> bool:
    """Tell whether a dropped collective is worth watching further, for a write to its result.

    torch hands some handles to C++, and on NCCL the job may synchronise the device instead.
    """
    is_by_job = bool(dropped_at.lines) and not dropped_at.lines[0].file.startswith(TORCH_FOLDER)
    is_on_host = not op.traits.runs_ahead
    is_used = is_by_job and not op.skipped_by
    return is_used and is_on_host and not op.is_p2p and watch.is_watched(op)
