"""Records a server's collectives that go through neither torch.distributed nor NCCL.

A server chooses among its implementations call by call, and each keeps its own order. So each
communicator is recorded as a group of its own.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from _thread import get_ident
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from torch.compiler import is_compiling

from ..groups import registry
from ..session import CALLS, SERVERS, contained, session, uncompiled
from ..training.patching import observe
from . import calls, serving_groups
from .calls import Call

CPU_SHM = "cpu-shm"

# Takes a method's own arguments, by position. None means that it will not communicate.
Describe = Callable[..., "Call | None"]

_groups: weakref.WeakKeyDictionary[Any, calls.Group] = weakref.WeakKeyDictionary()
_wrappers: set[Any] = set()
_in_call: set[int] = set()  # the threads inside a call that is accounted for


class _Result(NamedTuple):
    """Stands for an output that the method has yet to make."""

    dtype: Any
    shape: tuple[int, ...]


def all_reduce(_: Any, tensor: Any, *rest: Any) -> Call:
    return Call("all_reduce", [tensor], [tensor], reduce_op="sum")


def all_gather(communicator: Any, tensor: Any, *rest: Any) -> Call:
    whole = _Result(tensor.dtype, (communicator.world_size, *tensor.shape))
    return Call("all_gather", [tensor], [whole])


def all_gather_into(_: Any, output: Any, tensor: Any, *rest: Any) -> Call:
    return Call("all_gather", [tensor], [output])


def reduce_scatter(communicator: Any, tensor: Any, *rest: Any) -> Call:
    part = _Result(tensor.dtype, (tensor.shape[0] // communicator.world_size, *tensor.shape[1:]))
    return Call("reduce_scatter", [tensor], [part], reduce_op="sum")


def only_if(test: str, describe: Describe) -> Describe:
    """Describe a method that returns None for an input which the communicator's `test` refuses."""
    return lambda self, tensor, *rest: (
        describe(self, tensor, *rest) if getattr(self, test)(tensor) else None
    )


def follow(
    owner: type,
    backend: str,
    is_enabled: Callable[[Any], bool] = lambda each: not getattr(each, "disabled", False),
    /,
    **methods: Describe,
) -> None:
    """Record the calls of a communicator's class. If it lacks a method, raise before any change."""
    wrappers = {name: _recording(getattr(owner, name), backend, d) for name, d in methods.items()}
    for name, wrapper in wrappers.items():
        setattr(owner, name, wrapper)
        _wrappers.add(wrapper)

    @contained(SERVERS)
    def declare(_: None, communicator: Any, /, *args: Any, **kwargs: Any) -> None:
        if is_enabled(communicator):
            _declare(communicator, backend, (*args, *kwargs.values()))

    observe(owner, "__init__", _before_making, declare)


def stop_following(owner: type, backend: str, *names: str) -> None:
    """Give a class its own methods back, and report a gap if a group uses it."""
    for name in names:
        method = getattr(owner, name)
        if method in _wrappers:  # the job may have put its own around ours
            setattr(owner, name, method.__wrapped__)
    if any(group.is_open and backend in group.backends.values() for group in _groups.values()):
        session.note_unseen(f"{backend} in a compiled model")


def present(owner: type, **methods: Describe) -> dict[str, Describe]:
    """Return those methods that this release has."""
    return {name: describe for name, describe in methods.items() if hasattr(owner, name)}


def note_calls(owner: Any, name: str, traffic: str, may_decline: bool = False) -> None:
    """Report a gap once a function whose calls are not recorded has communicated.

    One that `may_decline` returns None when it has not.
    """

    @contained(SERVERS)
    def note(*args: Any, **kwargs: Any) -> None:
        if get_ident() not in _in_call and not (may_decline and args[0] is None):
            session.note_unseen(traffic)

    observe(owner, name, *((None, note) if may_decline else (note,)))


def follow_flashinfer(module: ModuleType) -> None:
    """Compiled models call this themselves, with a workspace and no group."""
    note_calls(module, "allreduce_fusion", "FlashInfer's fused all-reduce")


def follow_aiter(module: ModuleType) -> None:
    for name in ("custom_all_reduce", "custom_fused_ar_rms"):
        note_calls(module.CustomAllreduce, name, "AITER's all-reduce", may_decline=True)


@contained(SERVERS)
def _before_making(*args: Any, **kwargs: Any) -> None:
    serving_groups.name_current_group()


def _declare(communicator: Any, backend: str, arguments: tuple[Any, ...]) -> None:
    serving_groups.name_current_group()
    # The CPU's communicators are given no group.
    candidates = (*arguments, getattr(serving_groups.current_coordinator(), "device_group", None))
    info = next(filter(None, (registry.known_groups.get(id(each)) for each in candidates)), None)
    if info is None or info.spans_worlds or len(info.ranks) == 1:
        return
    name, device = info.description.removesuffix(":cpu"), "cpu" if backend == CPU_SHM else "cuda"
    unique = f"{name or info.name}:{backend}"
    backends = {device: backend}
    if group := calls.declare_group(unique, info.ranks, info.own_rank, backends, description=name):
        _groups[communicator] = group
        serving_groups.note_implementation(backend)


def _recording(original: Any, backend: str, describe: Describe) -> Any:
    parameters = list(inspect.signature(original).parameters)

    @contained(CALLS)
    def to_record(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        named = [kwargs[name] for name in parameters[len(args) :] if name in kwargs]
        call = None if get_ident() in _in_call else describe(*args, *named)
        if call and not ((group := _groups.get(args[0])) and group.is_open):
            session.note_unseen(f"{backend} in a group that is not recorded")
        return call

    @functools.wraps(original)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or session.journal is None or not (call := to_record(args, kwargs)):
            return original(*args, **kwargs)
        ref = calls.issue(_groups.get(args[0]), call)
        _in_call.add(get_ident())
        try:
            return calls.run_blocking(ref, original, *args, **kwargs)
        finally:
            _in_call.discard(get_ident())

    return uncompiled(recorded, with_callees=False)
