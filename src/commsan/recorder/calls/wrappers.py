"""Thin wrappers on ProcessGroup and Work, which tie each operation to its Python handle."""

from __future__ import annotations

import inspect
from _thread import get_ident
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch._C._distributed_c10d import Backend
from torch.distributed import ProcessGroup, Work

from ..arguments import inspection
from ..async_ops import tracking
from ..async_ops.pending import pending
from ..groups import registry
from ..groups.registry import known_groups
from ..session import CALLS, GROUPS, contained, session, uncompiled
from ..thread_state import ThreadState, thread_states
from ..writer.journal import Journal
from .kernels import run_before_call, wait_for, wrapper_codes

_ISSUING = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv")
_BARRIERS = ("barrier", "monitored_barrier")
# Methods after which a group has other members or other traffic than its records show.
_UNFOLLOWED = {
    "reconfigure": "a group that was reconfigured",
    "merge_remote_group": "a merged group",
    "new_window": "one-sided windows",
}


class Wrapped(NamedTuple):
    owner: type
    name: str
    original: Any
    wrapper: Any


on_hot_path: list[Wrapped] = []  # the methods for which the native recorder has a wrapper too


def install() -> None:
    for name in vars(ProcessGroup).copy():
        if name.startswith(_ISSUING) or name in _BARRIERS:
            wrap(ProcessGroup, name, _issuing)
    for name in vars(Backend).copy():
        if name.startswith(_ISSUING) or name in _BARRIERS:
            wrap(Backend, name, noting(_note_direct_call))
    for name, traffic in _UNFOLLOWED.items():
        wrap(ProcessGroup, name, noting(partial(_note_unfollowed, traffic)))
    wrap(Backend, "eager_connect_single_device", noting(_note_eager))
    wrap(ProcessGroup, "abort", noting(_note_abort))
    wrap(ProcessGroup, "_start_coalescing", _starting_batch)
    wrap(ProcessGroup, "_end_coalescing", _ending_batch)
    wrap(Work, "wait", _waiting)
    wrap(Work, "is_completed", _polling)
    for name in ("get_future", "get_future_result", "boxed", "block_current_stream", "synchronize"):
        wrap(Work, name, _handing_over)
    run_before_call()


def wrap(owner: type, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    original = getattr(owner, name, None)
    if original is None:  # in this release of torch
        return
    wrapper = make(original)
    # In a Python subclass, pybind11 takes the wrapper for an override, and calls it again for
    # ever unless the calling frame has the method's name.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    wrapper.__name__, wrapper.__doc__ = name, original.__doc__
    setattr(owner, name, uncompiled(wrapper))
    if make is _issuing:
        wrapper_codes.update(id(f.__code__) for f in (wrapper, original) if inspect.isfunction(f))
    if make in (_issuing, _waiting):
        on_hot_path.append(Wrapped(owner, name, original, wrapper))


def noting(note: Callable[[Any], None]) -> Callable[[Any], Callable[..., Any]]:
    def make(original: Any) -> Callable[..., Any]:
        def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
            if session.journal is not None:
                note(self)
            return original(self, *args, **kwargs)

        return noted

    return make


@contained(CALLS)
def _note_direct_call(backend: Any) -> None:
    """A call on a backend object passes no dispatcher, but counts in its group's order."""
    if thread_states[get_ident()].waiting:
        return  # it is how a recorded call is carried out
    session.note_unseen("calls straight to a backend object")
    for info in list(known_groups.values()):
        group = info.reference()
        for device, each in registry.backends_of(group).items() if group else ():
            if each is backend:
                session.note_uncounted(info.key_on(device))


@contained(GROUPS)
def _note_unfollowed(traffic: str, group: Any) -> None:
    session.note_unseen(traffic)
    if info := known_groups.get(id(group)):
        for key in info.keys:
            session.note_uncounted(key)


@contained(GROUPS)
def _note_eager(backend: Any) -> None:
    if (uid := getattr(backend, "uid", None)) is not None:
        registry.eager_uids.add(uid)


@contained(GROUPS)
def _note_abort(group: Any) -> None:
    if session.journal and (info := known_groups.get(id(group))):
        for key in info.keys:
            session.journal.event("closed", group=key)


def _issuing(original: Any) -> Callable[..., Any]:
    def issue(self: Any, *args: Any, **kwargs: Any) -> Any:
        journal = session.journal
        if journal is None:
            return original(self, *args, **kwargs)
        thread = thread_states[get_ident()]
        thread.group, thread.options, thread.issued = self, args[-1] if args else None, None
        try:
            work = original(self, *args, **kwargs)
        except BaseException:
            if thread.issued is not None:
                thread.waiting = ()
            thread.pending = thread.look = None
            raise
        finally:
            thread.group = thread.options = None
        after_issue(journal, thread, self, work)
        return work

    return issue


@uncompiled
def after_issue(journal: Journal, thread: ThreadState, group: Any, work: Any) -> None:
    ref, op = thread.issued, thread.pending
    if ref is not None:
        thread.waiting = ()  # the native kernel leaves this to its wrapper
    if op is not None:
        thread.pending = None
        # In a batch, nccl2 and TorchComms return a handle that is complete and stands for nothing.
        defers = op.traits.runs_ahead or op.traits.defers_batches
        is_deferred = work is None or (defers and thread.batch_group == id(group))
        if thread.batch is not None and is_deferred:
            thread.batch.append(op)
        else:
            tracking.track([op], work, is_coalesced=False)
    elif ref is not None:
        if work is None:
            journal.finish(ref)
            if pending:
                tracking.on_completed(ref)
        else:
            thread.blocking, thread.blocking_work = ref, id(work)
    if thread.look is not None:
        look, thread.look = thread.look, None
        inspection.finish(look, thread.batch or ())


def _starting_batch(original: Any) -> Callable[..., Any]:
    def start(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        thread = thread_states[get_ident()]
        thread.batch, thread.batch_group = [], id(self)
        return result

    return start


def _ending_batch(original: Any) -> Callable[..., Any]:
    def end(self: Any, *args: Any, **kwargs: Any) -> Any:
        thread = thread_states[get_ident()]
        batch, thread.batch = thread.batch or [], None
        thread.waiting, thread.may_time_out = tuple(op.ref for op in batch), False
        try:
            work = original(self, *args, **kwargs)
        finally:
            thread.waiting = ()
        tracking.track(batch, work, is_coalesced=True)
        return work

    return end


def _waiting(original: Any) -> Callable[..., Any]:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        journal = session.journal
        if journal is None:
            return original(self, *args, **kwargs)
        thread = thread_states[get_ident()]
        blocking, thread.blocking = thread.blocking, None
        if id(self) in tracking.handles:
            refs = tracking.on_wait(self) or ()
        elif blocking is not None and thread.blocking_work == id(self):
            refs = (blocking,)
        else:
            return original(self, *args, **kwargs)
        result = wait_for(journal, refs, bool(args or kwargs), original, self, *args, **kwargs)
        for ref in refs:
            if ref.signature.lane is None:
                tracking.record_sender(ref, self)
            if pending:
                tracking.on_completed(ref)
        return result

    # Or torch.compile would trace it, and warn the job of what it finds here.
    wait._torchdynamo_disable = True  # type: ignore[attr-defined]
    return wait


def _polling(original: Any) -> Callable[..., Any]:
    def is_completed(self: Any) -> Any:
        done = original(self)
        if done:
            tracking.release(self, finished=True)
        return done

    return is_completed


def _handing_over(original: Any) -> Callable[..., Any]:
    def hand_over(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        tracking.release(self, finished=False)
        return result

    return hand_over
