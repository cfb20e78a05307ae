"""Follows asynchronous operations from their issue to their wait, or the loss of their handle."""

from __future__ import annotations

import os
import sys
import weakref
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist

from . import format, protect, stacks, watch
from .buffers import Buffer, has_memory
from .journal import Signature, Ticket
from .operators import Operator
from .raised import Raised, summarise
from .session import BUFFERS, CALLS, Call, contained, session
from .stacks import Stack

_BUFFERS_PER_FLIGHT = 16
_AIRBORNE_LIMIT = 1024
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_EVERYONE_HAS_ARRIVED = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")


class Flight:
    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.fields, self.traits = ticket[1].fields, ticket[1].traits
        self.buffers: list[Buffer] = []
        self.handle: weakref.ref[Any] | None = None
        self.is_dropped = False
        self.shield: protect.Shield | None = None
        self.others_completed = False
        self.answer: Ticket | None = None  # since completed, and needed a send's receiver
        self.handled_at_issue = id(sys.exc_info()[1])
        self.last_raised: Raised | None = None  # through a function that issued it
        self.skipped_by: Raised | None = None  # the exception that is to blame if no wait follows

    @property
    def is_message(self) -> bool:
        return self.fields["kind"] in ("send", "recv")

    def is_answered_by(self, ticket: Ticket) -> bool:
        """Tell whether another operation needs this send's receiver to take part."""
        fields = ticket[1].fields
        from_receiver = fields["kind"] == "recv" and fields["peer"] == self.fields["peer"]
        return from_receiver or fields["kind"] in _EVERYONE_HAS_ARRIVED

    def report(self, hazard: str, stack: Stack | None) -> None:
        """Record a hazard, with the stack of the line that did it where that is known."""
        journal = session.journal
        if hazard != "dropped":
            _ground(self)
        if self.is_dropped and hazard in ("freed", "swapped", "resized"):
            return  # it may well have finished, and its result is not used
        if journal is None or (stack and hazard != "dropped" and self._device_has_finished()):
            return
        covered = self.shield is not None
        lines = tuple(stack.lines[:1]) if stack else ()
        if journal.is_news((hazard, id(self.ticket[2]), lines, covered, self.others_completed)):
            journal.event(
                "hazard",
                kind=hazard,
                op=journal.refer(self.ticket),
                stack=journal.stack_id(stack) if stack else None,
                dropped=self.is_dropped,
                covered=covered,
                others_completed=self.others_completed,
                answer=journal.refer(self.answer) if self.answer else None,
                error=self.skipped_by and journal.describe(self.skipped_by),
            )

    def _device_has_finished(self) -> bool:
        """The job may have synchronised the device, which orders things as well as a wait."""
        work = self.handle and self.handle()
        if not self.traits.runs_ahead or work is None:
            return False
        is_capturing = self.ticket[1].may_be_captured and torch._C._cuda_isCurrentStreamCapturing()
        return not is_capturing and _is_completed(work)


handles: dict[int, list[Flight]] = {}  # by the id of the Work
airborne: dict[Flight, None] = {}  # those whose buffers still matter, oldest first
_is_completed = dist.Work.is_completed  # taken before its shim replaces it


@contained(BUFFERS)
def observe(call: Call, operator: Operator, ticket: Ticket, args: tuple[Any, ...]) -> Any:
    """Note the buffers of an operation about to be issued, and return other arguments, if any."""
    signature, lines = ticket[1], ticket[2].lines
    # dist.send() and dist.recv() wait at once.
    is_blocking = len(lines) > 1 and lines[1][2] in ("send", "recv") and lines[1][0] == lines[0][0]
    if is_blocking and not airborne:
        return None
    flight = Flight(ticket)
    with torch._C.DisableTorchFunction():
        inputs, outputs = operator.buffers(args, signature.is_root)
        results = {id(tensor) for tensor in outputs}
        tensors = [*outputs, *(tensor for tensor in inputs if id(tensor) not in results)]
        flight.buffers = [
            Buffer(tensor, id(tensor) in results, _writes_version(signature, tensor, outputs))
            for tensor in tensors[:_BUFFERS_PER_FLIGHT]
            if has_memory(tensor) and tensor.numel()
        ]
        if operator.kind == "send":
            for buffer in flight.buffers:
                buffer.remember_contents()
        watch.before_issue(flight)
        if is_blocking:
            return None
        call.flight = flight
        if session.options.protect_bytes and operator.kind == "send":
            flight.shield = protect.shield(inputs)
            if flight.shield:
                return (flight.shield.copies, *args[1:])
    return None


def _writes_version(signature: Signature, tensor: Any, outputs: list[Any]) -> bool:
    """Gloo's threads fill most results with tensor operations, which look like the job's writes."""
    fields, traits = signature.fields, signature.traits
    if (traits.runs_ahead and traits.is_known) or not outputs:
        return False
    if fields["kind"] in ("recv", "all_reduce", "broadcast") and len(outputs) == 1:
        return not (tensor.is_cpu and tensor.is_contiguous() and fields.get("reduce_op") != "avg")
    storage = tensor.untyped_storage()._cdata
    return any(has_memory(o) and o.untyped_storage()._cdata == storage for o in outputs)


def launch(call: Call, group: Any, work: Any) -> None:
    flight, call.flight = call.flight, None
    if flight is None:
        return
    # Inside a batch, nccl2 returns a handle that is complete already, and stands for nothing.
    is_deferred = work is None or (flight.traits.runs_ahead and call.batch_group == id(group))
    if call.batch is not None and is_deferred:
        call.batch.append(flight)
    else:
        launch_batch([flight], work, is_coalesced=False)


@contained(BUFFERS)
def launch_batch(batch: list[Flight], work: Any, is_coalesced: bool) -> None:
    journal = session.journal
    if journal is None or not batch:
        return
    if is_coalesced:
        journal.event("batch", ops=[flight.ticket[0] for flight in batch])
    if work is None or type(work).wait is not dist.Work.wait:  # or its waits would not be seen
        for flight in batch:
            journal.finish(flight.ticket, format.DONE if work is None else format.HANDED_OVER)
            if flight.shield:
                flight.shield.release()
        return
    for flight in batch:
        if flight.shield:
            flight.shield.keep(work)
    key = id(work)
    handle = weakref.ref(work, lambda _: _dropped(key))
    handles.setdefault(key, []).extend(batch)
    with torch._C.DisableTorchFunction():
        for flight in batch:
            flight.handle = handle
            for buffer in flight.buffers:
                buffer.sync_version()
            if len(airborne) >= _AIRBORNE_LIMIT:
                _ground(next(iter(airborne)))
            airborne[flight] = None
            watch.consider(flight)


@contained(BUFFERS)
def land(work: Any) -> tuple[Ticket, ...]:
    """Run the cheap checks as the job is about to wait, and return what it waits for."""
    batch = handles.pop(id(work), [])
    for flight in batch:
        _check(flight)
        _ground(flight)
        if flight.shield:
            flight.shield.release()
    return tuple(flight.ticket for flight in batch)


@contained(BUFFERS)
def release(work: Any, finished: bool) -> None:
    for flight in handles.pop(id(work), []):
        _ground(flight)
        if session.journal:
            session.journal.finish(flight.ticket, format.DONE if finished else format.HANDED_OVER)


@contained(BUFFERS)
def completed(ticket: Ticket) -> None:
    """Draw the consequences of one operation's end for those still in flight."""
    fields = ticket[1].fields
    is_message = fields["kind"] in ("send", "recv")
    # NCCL runs a group's collectives in order. Gloo does not, but its barrier waits for them all.
    flushes = not is_message and (ticket[1].traits.runs_ahead or fields["kind"] == "barrier")
    for flight in list(airborne):
        if flight.ticket[0] > ticket[0] and not is_message:
            continue
        flight.others_completed = True
        is_earlier, communicator = flight.ticket[0] < ticket[0], ticket[1].communicator
        if flight.is_dropped and not session.options.strict:
            _ground(flight)
        elif is_earlier and communicator and communicator == flight.ticket[1].communicator:
            _check(flight)
            _ground(flight)
        elif flight.fields["kind"] == "send":
            if flight.is_answered_by(ticket):
                _check(flight)
                flight.answer = ticket
        elif flight.fields["kind"] == "recv":
            if flight.is_dropped and fields["kind"] == "barrier":
                _ground(flight)
        elif flushes and flight.fields["group"] == fields["group"]:
            _check(flight)
            _ground(flight)


@contained(CALLS)
def name_source(ticket: Ticket, work: Any) -> None:
    """Give a receive from any source its place, now that the sender is known."""
    journal, fields = session.journal, ticket[1].fields
    infos = session.groups.values()
    info = next((i for i in infos if i.key_on(fields["device"]) == fields["group"]), None)
    if journal and info:
        resolved = journal.signature(**{**fields, "peer": info.ranks[work._source_rank()]})
        journal.finish(journal.issue(resolved, ticket[2]))


@contained(BUFFERS)
def note_logged(error: BaseException, catcher: CodeType) -> None:
    """The job has caught an exception and prints it. It may have unwound past some waits."""
    flights = [f for batch in list(handles.values()) for f in batch if catcher in f.ticket[2].codes]
    raised = summarise(error) if flights else None
    for flight in flights:
        if flight.handled_at_issue != id(error):
            flight.skipped_by = raised


def at_exit() -> None:
    """Stop following handles now, since Python may empty our modules before it frees them."""
    _drop_all()
    forget()
    watch.end()


@contained(BUFFERS)
def _drop_all() -> None:
    for batch in list(handles.values()):
        for flight in batch:
            if flight.is_message and not flight.shield:
                flight.is_dropped = True
                flight.report("dropped", None)


def forget() -> None:
    for flight in [*airborne, *(flight for batch in handles.values() for flight in batch)]:
        flight.handle = None  # and with it goes the callback
        _ground(flight)
    handles.clear()


def _check(flight: Flight) -> None:
    if flight not in airborne or flight.is_dropped:
        return
    with torch._C.DisableTorchFunction():
        changes = {buffer.change() for buffer in flight.buffers} - {None}
    for change in sorted(filter(None, changes)):
        watch.rearm(flight, sure=change != "stirred")
        if change != "stirred":
            flight.report(change, None)


def _ground(flight: Flight) -> None:
    airborne.pop(flight, None)
    watch.drop(flight)


@contained(BUFFERS)
def _dropped(key: int) -> None:
    for flight in handles.pop(key, []):
        _check(flight)
        flight.is_dropped = True
        stack = stacks.here()
        flight.skipped_by = flight.skipped_by or _exception_behind_drop(flight, stack)
        # Dropping cancels a message, whatever else has been said of it.
        if flight in airborne or flight.is_message:
            flight.report("dropped", stack)
        if flight.shield:
            flight.shield.deliver()
            flight.shield = None
        if session.options.strict:
            watch.drop(flight)
        elif not _may_be_used_early(flight, stack):
            _ground(flight)


def _exception_behind_drop(flight: Flight, dropped_at: Stack) -> Raised | None:
    error = sys.exc_info()[1]
    if isinstance(error, Exception) and id(error) != flight.handled_at_issue:
        return summarise(error)
    if stacks.is_leaving_handler():
        # By now the exception is half freed, so only one that was seen earlier has a name.
        return flight.last_raised or Raised("an exception", "", dropped_at, is_from_peers=False)
    return None


def _may_be_used_early(flight: Flight, dropped_at: Stack) -> bool:
    """Tell whether a dropped collective is worth watching on, for a write to its result.

    torch hands some handles to C++, and on NCCL the job may synchronise the device instead.
    """
    is_ours = bool(dropped_at.lines) and not dropped_at.lines[0][0].startswith(_TORCH_FOLDER)
    is_on_host = not flight.traits.runs_ahead
    is_used = is_ours and not flight.skipped_by
    return is_used and is_on_host and not flight.is_message and watch.covers(flight)
