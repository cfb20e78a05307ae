"""Wraps TorchComms' functions and methods, whose own hooks show neither reductions nor handles.

A call through torch.distributed reaches its communicator in C++, and so passes none of these.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ...calls.wrappers import noting, wrap
from ...session import CALLS, GROUPS, contained, session, uncompiled
from ...training.patching import observe
from ...writer.journal import OpRef
from .. import calls, handles
from ..calls import Call, Group
from ..install import ADAPTERS, note_misfit
from . import communicators
from .arguments import METHODS, NEW_COMM, SPLIT, Arguments, Method, bind, check_fit, parameters_of
from .communicators import Creation, group_of

_Refs = tuple[OpRef, ...]

# Methods that open a way round those that are recorded, and whether its calls take a place among
# the communicator's collectives.
_UNFOLLOWED = {
    "new_window": ("one-sided windows", False),
    "get_device_transport": ("TorchComms' device transport", False),
    "all_gather_p_exec": ("TorchComms' persistent all-gather", True),
    "reconfigure": ("a group that was reconfigured", True),
}
_ISSUE = ("async_op", "options")  # the parameters with which a batch is issued
_NOT_WATCHED = "made direct calls to TorchComms, whose buffers are not watched or fingerprinted"

_batches: weakref.WeakKeyDictionary[Any, Group | None] = weakref.WeakKeyDictionary()


def adapt(module: Any) -> None:
    """torch imports this extension whenever it is installed, so only its use can be a gap."""
    original = module.new_comm
    try:
        _wrap_classes(module)
        before = partial(_before_new_comm, parameters_of(original))
    except (AttributeError, RuntimeError, TypeError) as error:
        before = partial(_note_misfit, module.__name__, f"{type(error).__name__}: {error}")
    _wrap_new_comm(original, before)


def _before_new_comm(names: list[str], args: tuple[Any, ...], kwargs: Arguments) -> Creation | None:
    return communicators.before_new_comm(bind(names, args, kwargs))


def _note_misfit(module: str, reason: str, *_: object) -> Creation | None:
    note_misfit(module, reason, ADAPTERS[module].traffic)
    return None


def _wrap_classes(module: Any) -> None:
    comm, batch = module.TorchComm, module.BatchSendRecv
    if "torchcomms.functional.collectives" in sys.modules:
        raise RuntimeError("its operators for torch.compile were registered before the recorder")
    methods = {name: method for name, method in METHODS.items() if hasattr(comm, name)}
    check_fit(module.new_comm, NEW_COMM)
    check_fit(comm.split, SPLIT)
    check_fit(batch.issue, _ISSUE)
    for name, method in methods.items():
        check_fit(getattr(comm, name), method.parameters)

    for name, method in methods.items():
        wrap(comm, name, partial(_issuing, method.parameters, partial(_record, method)))
    wrap(comm, "split", _splitting)
    for name in ("finalize", "abort"):  # on a device, they wait for unfinished work
        wrap(comm, name, partial(_then, communicators.after_end))
    wrap(comm, "batch_op_create", partial(_then, _remember_batch))
    wrap(batch, "issue", partial(_issuing, _ISSUE, _record_batch))
    handles.follow_class(module.TorchWork, ("wait", "wait_blocking"), "is_completed")
    for name, (traffic, is_counted) in _UNFOLLOWED.items():
        wrap(comm, name, noting(partial(_note_unfollowed, traffic, is_counted)))
    for name in ("get_backend_impl", "unsafe_get_backend"):
        wrap(comm, name, partial(_then, _note_backend))
    observe(comm, "set_timeout", after=communicators.after_timeout)
    wrapper = getattr(module, "_BackendWrapper", None)
    observe(wrapper, "_set_default_timeout", after=communicators.after_wrapper_timeout)


def adapt_meshes(module: Any) -> None:
    observe(module, "_create_torchcomm_process_group", after=communicators.after_process_group)


def adapt_transport(module: Any) -> None:
    note = contained(GROUPS)(lambda _: session.note_unseen("TorchComms' RDMA transport"))
    wrap(module.RdmaTransport, "connect", noting(note))


def _wrap_new_comm(original: Any, before: Callable[..., Creation | None]) -> None:
    """torch keeps the original, as the making of its groups is recorded already."""

    @uncompiled
    def new_comm(*args: Any, **kwargs: Any) -> Any:
        return communicators.create(before(args, kwargs), original, *args, **kwargs)

    new_comm.__module__, new_comm.__qualname__ = original.__module__, "new_comm"
    new_comm.__doc__ = original.__doc__
    for name, module in list(sys.modules.items()):
        is_theirs = name.partition(".")[0] == "torchcomms"
        if is_theirs and getattr(module, "__dict__", {}).get("new_comm") is original:
            module.new_comm = new_comm  # type: ignore[attr-defined]


def _splitting(original: Any) -> Callable[..., Any]:
    def split(self: Any, *args: Any, **kwargs: Any) -> Any:
        creation = communicators.before_split(self, bind(SPLIT, args, kwargs))
        return communicators.create(creation, original, self, *args, **kwargs)

    return split


def _issuing(
    parameters: Sequence[str], record: Callable[[Any, Arguments], _Refs | None], original: Any
) -> Callable[..., Any]:
    def issue(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = bind(parameters, args, kwargs)
        refs = record(self, given) if session.journal else None
        if not refs:
            return original(self, *args, **kwargs)
        # A batch has its timeout among its options, where zero means none.
        may_time_out = bool(given.get("timeout") or getattr(given.get("options"), "timeout", None))
        work = calls.start(refs, may_time_out, original, self, *args, **kwargs)
        handles.follow(work, refs, given.get("async_op", False), may_time_out)
        return work

    # torch.compile must break its graph here, as it does at the original.
    issue._torchdynamo_disable = True  # type: ignore[attr-defined]
    return issue


@contained(CALLS)
def _record(method: Method, comm: Any, given: Arguments) -> _Refs | None:
    if (group := group_of(comm)) is None:
        return None
    try:
        call = method.call(given, group.group_rank)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None  # TorchComms refuses these arguments
    tensors = (*call.inputs, *call.outputs)
    if not all(isinstance(each, torch.Tensor) for each in tensors):
        return None
    if not group.signatures:
        _note_options()
    ref = calls.issue(group, call)
    return None if ref is None else (ref,)


def _note_options() -> None:
    options = session.options
    if options.fingerprint or options.strict or options.protect_bytes:
        session.note_gap(_NOT_WATCHED)


def _then(note: Callable[[Any, Any], None], original: Any) -> Callable[..., Any]:
    """Give `note` the communicator and the method's result."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        note(self, result)
        return result

    return method


@contained(CALLS)
def _remember_batch(comm: Any, batch: Any) -> None:
    _batches[batch] = group_of(comm)


@contained(CALLS)
def _record_batch(batch: Any, _: Arguments) -> _Refs:
    messages = [
        Call("send", inputs=[op.tensor], peer=op.peer)
        if op.type.name == "SEND"
        else Call("recv", outputs=[op.tensor], peer=op.peer)
        for op in batch.ops
    ]
    group = _batches.get(batch)
    refs = tuple(filter(None, [calls.issue(group, message) for message in messages]))
    if refs and session.journal:
        session.journal.event("batch", ops=[ref.slot for ref in refs])
    return refs


@contained(GROUPS)
def _note_backend(comm: Any, backend: Any) -> None:
    """NCCLX's object has collectives of its own, while Gloo's has no methods at all."""
    if any(not name.startswith("_") for name in dir(backend)):
        _note_unfollowed("calls straight to a backend object", True, comm)


@contained(GROUPS)
def _note_unfollowed(traffic: str, is_counted: bool, comm: Any) -> None:
    session.note_unseen(traffic)
    if is_counted and (group := group_of(comm)):
        session.note_uncounted(group.key)
