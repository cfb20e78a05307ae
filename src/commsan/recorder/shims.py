"""Thin wrappers on ProcessGroup and Work, which tie each operation to its Python handle."""

from __future__ import annotations

from _thread import get_ident
from collections.abc import Callable
from functools import partial
from typing import Any

from torch._C._distributed_c10d import Backend
from torch.distributed import ProcessGroup, Work

from . import flights, groups
from .kernels import wait_for
from .session import CALLS, GROUPS, contained, session, uncompiled

_ISSUING = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv")
_BARRIERS = ("barrier", "monitored_barrier")
# Methods after which a group has other members or other traffic than its records show.
_UNFOLLOWED = {
    "reconfigure": "a group that was reconfigured",
    "merge_remote_group": "a merged group",
    "new_window": "one-sided windows",
}


def install() -> None:
    for name in vars(ProcessGroup).copy():
        if name.startswith(_ISSUING) or name in _BARRIERS:
            _wrap(ProcessGroup, name, _issuing)
    for name in vars(Backend).copy():
        if name.startswith(_ISSUING) or name in _BARRIERS:
            _wrap(Backend, name, _noting(_note_direct_call))
    for name, traffic in _UNFOLLOWED.items():
        _wrap(ProcessGroup, name, _noting(partial(_note_unfollowed, traffic)))
    _wrap(Backend, "eager_connect_single_device", _noting(_note_eager))
    _wrap(ProcessGroup, "abort", _noting(_note_abort))
    _wrap(ProcessGroup, "_start_coalescing", _starting_batch)
    _wrap(ProcessGroup, "_end_coalescing", _ending_batch)
    _wrap(Work, "wait", _waiting)
    _wrap(Work, "is_completed", _polling)
    for name in ("get_future", "get_future_result", "boxed", "block_current_stream", "synchronize"):
        _wrap(Work, name, _handing_over)


def _wrap(owner: type, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    original = getattr(owner, name, None)
    if original is None:  # in this release of torch
        return
    shim = make(original)
    # In a Python subclass, pybind11 takes the shim for an override, and calls it again for ever
    # unless the calling frame bears the method's name.
    shim.__code__ = shim.__code__.replace(co_name=name)
    shim.__name__, shim.__doc__ = name, original.__doc__
    setattr(owner, name, uncompiled(shim))


def _noting(note: Callable[[Any], None]) -> Callable[[Any], Callable[..., Any]]:
    def make(original: Any) -> Callable[..., Any]:
        def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
            if session.journal is not None:
                note(self)
            return original(self, *args, **kwargs)

        return noted

    return make


@contained(CALLS)
def _note_direct_call(backend: Any) -> None:
    """A call on a backend object passes no dispatcher, yet takes a place in its group's order."""
    if session.calls[get_ident()].waiting:
        return  # it is how a recorded call is carried out
    session.unseen("calls straight to a backend object")
    for info in list(session.groups.values()):
        group = info.reference()
        for device, each in groups.backends_of(group).items() if group else ():
            if each is backend:
                session.uncounted(info.key_on(device))


@contained(GROUPS)
def _note_unfollowed(traffic: str, group: Any) -> None:
    session.unseen(traffic)
    if info := session.groups.get(id(group)):
        for key in info.keys:
            session.uncounted(key)


@contained(GROUPS)
def _note_eager(backend: Any) -> None:
    if (uid := getattr(backend, "uid", None)) is not None:
        groups.eager_uids.add(uid)


@contained(GROUPS)
def _note_abort(group: Any) -> None:
    if session.journal and (info := session.groups.get(id(group))):
        for key in info.keys:
            session.journal.event("closed", group=key)


def _issuing(original: Any) -> Callable[..., Any]:
    def issue(self: Any, *args: Any, **kwargs: Any) -> Any:
        journal = session.journal
        if journal is None:
            return original(self, *args, **kwargs)
        call = session.calls[get_ident()]
        call.group, call.options, call.ticket = self, args[-1] if args else None, None
        try:
            work = original(self, *args, **kwargs)
        except BaseException:
            call.flight = None
            raise
        finally:
            call.group = call.options = None
        ticket = call.ticket
        if call.flight is not None:
            flights.launch(call, self, work)
        elif ticket is not None:
            if work is None:
                journal.finish(ticket)
                if flights.airborne:
                    flights.completed(ticket)
            else:
                call.blocking = id(work), ticket
        return work

    return issue


def _starting_batch(original: Any) -> Callable[..., Any]:
    def start(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        call = session.calls[get_ident()]
        call.batch, call.batch_group = [], id(self)
        return result

    return start


def _ending_batch(original: Any) -> Callable[..., Any]:
    def end(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = session.calls[get_ident()]
        batch, call.batch = call.batch or [], None
        call.waiting, call.may_time_out = tuple(flight.ticket for flight in batch), False
        try:
            work = original(self, *args, **kwargs)
        finally:
            call.waiting = ()
        flights.launch_batch(batch, work, is_coalesced=True)
        return work

    return end


def _waiting(original: Any) -> Callable[..., Any]:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        journal = session.journal
        if journal is None:
            return original(self, *args, **kwargs)
        call = session.calls[get_ident()]
        blocking, call.blocking = call.blocking, None
        if id(self) in flights.handles:
            tickets = flights.land(self) or ()
        elif blocking is not None and blocking[0] == id(self):
            tickets = (blocking[1],)
        else:
            return original(self, *args, **kwargs)
        result = wait_for(journal, tickets, bool(args or kwargs), original, self, *args, **kwargs)
        for ticket in tickets:
            if ticket[1].lane is None:
                flights.name_source(ticket, self)
            if flights.airborne:
                flights.completed(ticket)
        return result

    return wait


def _polling(original: Any) -> Callable[..., Any]:
    def is_completed(self: Any) -> Any:
        done = original(self)
        if done:
            flights.release(self, finished=True)
        return done

    return is_completed


def _handing_over(original: Any) -> Callable[..., Any]:
    def hand_over(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        flights.release(self, finished=False)
        return result

    return hand_over
