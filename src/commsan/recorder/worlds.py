"""Records the creation and the destruction of process groups. Each world has its own ring."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import flight_recorder, format, identity, rings
from .async_ops import protect, tracking
from .calls import kernels, wrappers
from .comparing import lifecycle as comparing
from .fingerprints import operations as fingerprints
from .groups import creations, registry
from .groups.registry import known_groups
from .native import loading
from .sampling import device
from .session import GROUPS, SETTINGS, contained, session, uncompiled
from .subjects import lookup as subjects
from .training import hooks
from .training import install as training
from .writer import stacks
from .writer.journal import Journal, OpRef

_Arguments = dict[str, Any]

_intercepting = False
_journal_is_used = False
_initialising = False
_is_in_world = False
_worlds_at: Counter[str] = Counter()  # how many this process has joined, by address
_place = -1, -1  # this process's rank in the current world, and the world's size
_awaits_torch = False  # a library began the world, and init_process_group may yet join it
_has_lost_torch = False  # its default group is gone
holders: set[str] = set()  # the keys of a library's groups that work without the default group


def install() -> None:
    _wrap("init_process_group", _before_init, _after_init)
    _wrap("_new_group_with_tag", creations.before_new_group, creations.after_creation)
    _wrap("split_group", creations.before_split, creations.after_creation)
    _wrap("shrink_group", creations.before_shrink, creations.after_creation)
    _wrap("_new_process_group_helper", None, creations.after_helper)
    _wrap("destroy_process_group", _before_destroy, _after_destroy)
    _wrap("_abort_process_group", _before_abort, None)
    _wrap("_set_pg_timeout", None, _after_set_timeout)
    _wrap("set_timeout", None, _after_set_timeout)
    # This catches a job that imported the functions above by name before they were wrapped.
    _wrap("_update_default_pg", None, _after_default_changed)
    os.register_at_fork(after_in_child=_after_fork)
    if dist.is_initialized():
        _after_default_changed({"pg": dist.group.WORLD}, None)
        for group in list(c10d._world.pg_group_ranks):
            creations.after_creation({}, group)


def open_early() -> None:
    """Start a ring before the rendezvous, so that a rank that never gets there has a stack."""
    rank, size, address = identity.rendezvous({})
    if session.journal is None and rank >= 0:
        rings.open_early(rank, size, address)


@contained(None)
def join(rank: int, size: int, address: str) -> tuple[int, int] | None:
    """Begin a world for a library, if there is none. Return our rank in the world, and its size."""
    global _awaits_torch
    if not _is_in_world or _has_lost_torch:
        if not 0 <= rank < size:
            return None
        _begin_world(rank, size, address)
        _awaits_torch = True
    return _place


def release(key: str) -> None:
    """A library's group has ended."""
    holders.discard(key)
    if _has_lost_torch:
        _leave_world(is_waiting=False)


def _wrap(
    name: str,
    before: Callable[[_Arguments], OpRef | None] | None,
    after: Callable[[_Arguments, Any], None] | None,
) -> None:
    original = getattr(c10d, name, None)
    if original is None:
        return
    signature = inspect.signature(original)

    @functools.wraps(original)
    @uncompiled
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            arguments = dict(signature.bind(*args, **kwargs).arguments)
        except TypeError:
            return original(*args, **kwargs)
        if _has_ranks_as_threads():
            return original(*args, **kwargs)
        ref = before(arguments) if before else None
        if ref and session.journal:
            result = kernels.wait_for(session.journal, (ref,), False, original, *args, **kwargs)
        else:
            result = original(*args, **kwargs)
        if after:
            after(arguments, result)
        return result

    # Parts of torch, such as DeviceMesh, have already imported it by name.
    for module_name, module in list(sys.modules.items()):
        is_torchs = module_name.startswith("torch.distributed")
        if is_torchs and getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, wrapper)


@contained(GROUPS)
def _has_ranks_as_threads() -> bool:
    """torch's test helpers swap its registry for one that is local to each thread."""
    if type(c10d._world) is c10d._World:
        return False
    if session.journal:
        session.note_unseen("ranks that are threads")
    else:
        session.note_unrecorded("it runs ranks as threads")
    return True


def _enter_world(rank: int, size: int, address: str) -> Journal:
    """Return the journal of the world whose default group is being made."""
    if _awaits_torch and _is_in_world and session.journal and (rank, size) == _place:
        rings.write_settings(session.journal)
        return session.journal
    return _begin_world(rank, size, address)


def _begin_world(rank: int, size: int, address: str) -> Journal:
    global _journal_is_used, _is_in_world, _place, _awaits_torch, _has_lost_torch
    _place, _awaits_torch, _has_lost_torch = (rank, size), False, False
    holders.clear()
    journal = session.journal if session.journal and not _journal_is_used else rings.open_ring(size)
    if session.options.fingerprint:
        journal.on_finish = fingerprints.on_finish
    _journal_is_used = _is_in_world = True
    identity.claim_rank()  # the job may have set its variables after it imported torch
    registry.forget()
    device.being_destroyed.clear()
    tracking.forget()
    journal.set_sticky(
        "world", "world", rank=rank, size=size, address=address, nth=_worlds_at[address]
    )
    rings.write_settings(journal)
    _worlds_at[address] += 1
    intercept()
    loading.on_new_world()
    hooks.notify(hooks.on_new_world)
    return journal


def intercept() -> None:
    """Put in the hooks on calls and on training, which no process needs before its first world."""
    global _intercepting
    if not _intercepting:
        _intercepting = True
        kernels.install()
        wrappers.install()
        training.install()
        comparing.install()
        subjects.install()


@contained(None)
def _before_init(arguments: _Arguments) -> OpRef | None:
    global _initialising, _journal_is_used
    if dist.is_initialized():
        return None
    if session.options.flight_prefix:
        flight_recorder.fill_defaults(os.environ, session.options.flight_prefix)
    rank, size, address = identity.rendezvous(arguments)
    if rank < 0:
        return None  # MPI, for one, tells the rank only afterwards
    if _initialising and not _awaits_torch:  # the last try failed, and this is still the same world
        _journal_is_used = False
        _worlds_at[address] = max(_worlds_at[address] - 1, 0)
    journal = _enter_world(rank, size, address)
    _initialising = True
    call = journal.signature(group=format.INIT_GROUP, kind="init_process_group")
    if call.lane:
        call.lane.count = 0
    return journal.issue(call, stacks.here())


@contained(None)
def _after_default_changed(arguments: _Arguments, _: object) -> None:
    global _initialising, _awaits_torch
    group = arguments["pg"]
    if group is None:
        _leave_world(is_waiting=False)
    elif not _initialising:
        _enter_world(group.rank(), group.size(), identity.rendezvous({}).address)
    _initialising = _awaits_torch = False


@contained(GROUPS)
def _after_init(arguments: _Arguments, _: object) -> None:
    if session.journal:
        registry.record_group(dist.group.WORLD, session.journal)
        if arguments.get("timeout") is not None:
            seconds = arguments["timeout"].total_seconds()
            session.journal.set_sticky("timeout", "world_timeout", seconds=seconds)


@contained(GROUPS)
def _before_destroy(arguments: _Arguments) -> None:
    if dist.is_initialized():
        protect.flush()
        _close(arguments.get("group"), is_waiting=True)


@contained(GROUPS)
def _before_abort(arguments: _Arguments) -> None:
    if dist.is_initialized():
        _close(arguments.get("group"), is_waiting=False)


def _close(group: Any, is_waiting: bool) -> None:
    if group is None or group is dist.group.WORLD:
        _leave_world(is_waiting)
    elif session.journal:
        registry.close_group(group, session.journal)


@contained(GROUPS)
def _after_destroy(arguments: _Arguments, _: object) -> None:
    if session.journal and device.being_destroyed:
        device.being_destroyed.clear()
        session.journal.event("destroyed")


def _leave_world(is_waiting: bool) -> None:
    """`is_waiting`: the call that follows returns only once the device has finished its work."""
    global _is_in_world, _has_lost_torch
    journal, _has_lost_torch = session.journal, True
    holders.difference_update(info.key for info in known_groups.values())  # torch ends those
    if journal and _is_in_world and holders:
        for info in list(known_groups.values()):
            registry.close_group(info.reference(), journal)
    elif journal and _is_in_world:
        _is_in_world = False
        fingerprints.flush(journal, final=True)
        comparing.flush(final=True)
        rings.write_settings(journal)
        device.being_destroyed[:] = known_groups.values() if is_waiting else ()
        error = sys.exc_info()[1]
        journal.event(
            "left",
            stack=journal.stack_id(stacks.here()),
            error=error and journal.encode_error(error),
            is_waiting=bool(device.being_destroyed),
        )
        registry.forget()
        tracking.forget()


@contained(SETTINGS)
def _after_set_timeout(arguments: _Arguments, _: object) -> None:
    journal, group = session.journal, arguments.get("group") or dist.group.WORLD
    if journal is None:
        return
    registry.record_group(group, journal)
    info, seconds = registry.info_of(group, journal), arguments["timeout"].total_seconds()
    for device_type, backend in registry.backends_of(group).items() if info.key else ():
        actual = registry.timeout_of(backend)
        name = info.backends[device_type]
        missed = actual is None or abs(actual - seconds) > 0.001
        if missed and journal.under_rate_limit(("timeout", info.key, name)):
            stack = journal.stack_id(stacks.here())
            fields = {"group": info.key, "backend": name, "seconds": seconds, "stack": stack}
            journal.event("timeout_ignored", **fields)


def _after_fork() -> None:
    global _journal_is_used, _initialising, _is_in_world
    _journal_is_used = _initialising = _is_in_world = False
    registry.forget()
    _worlds_at.clear()
    tracking.forget()
