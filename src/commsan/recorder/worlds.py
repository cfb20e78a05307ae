"""Records the making and the destruction of process groups. Each world has its own ring."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import (
    creations,
    device,
    endings,
    fingerprints,
    flight_recorder,
    flights,
    format,
    groups,
    identity,
    kernels,
    protect,
    shims,
    stacks,
)
from .journal import Journal, Ticket
from .session import GROUPS, SETTINGS, contained, session, uncompiled

_Arguments = dict[str, Any]

_intercepting = False
_journal_is_used = False
_initialising = False
_is_in_world = False
_worlds_at: Counter[str] = Counter()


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
    # This catches a job that took its own reference to the functions above before we came.
    _wrap("_update_default_pg", None, _after_default_changed)
    os.register_at_fork(after_in_child=_after_fork)
    if dist.is_initialized():
        _after_default_changed({"pg": dist.group.WORLD}, None)
        for group in list(c10d._world.pg_group_ranks):
            creations.after_creation({}, group)


def open_early() -> None:
    """Start a ring before the rendezvous, so that a rank that never gets there has a stack."""
    rank, size, address = identity.of_rank({})
    if session.journal is None and rank >= 0:
        _open().stand("world", "world", rank=rank, size=size, address=address, nth=0)


def _wrap(
    name: str,
    before: Callable[[_Arguments], Ticket | None] | None,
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
        ticket = before(arguments) if before else None
        if ticket and session.journal:
            result = kernels.wait_for(session.journal, (ticket,), False, original, *args, **kwargs)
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
        session.unseen("ranks that are threads")
    else:
        session.note_unrecorded("it runs ranks as threads")
    return True


def _open() -> Journal:
    path = os.path.join(session.options.spool, f"{time.monotonic_ns():020d}-{os.getpid()}")
    journal = Journal(path + format.RING_SUFFIX)
    if session.journal:
        session.journal.event("superseded")
        session.journal.ring.close()
    session.journal = journal
    if session.options.fingerprint:
        journal.on_finish = fingerprints.finished
    journal.stand("process", "process", **identity.of_process())
    session.write_gaps()
    endings.watch(path)
    return journal


def _begin_world(rank: int, size: int, address: str) -> Journal:
    global _intercepting, _journal_is_used, _is_in_world
    journal = session.journal if session.journal and not _journal_is_used else _open()
    _journal_is_used = _is_in_world = True
    groups.forget()
    device.leaving.clear()
    flights.forget()
    journal.stand("world", "world", rank=rank, size=size, address=address, nth=_worlds_at[address])
    _write_settings(journal)
    _worlds_at[address] += 1
    if not _intercepting:
        _intercepting = True
        kernels.install(flights.observe)
        shims.install()
    return journal


@contained(SETTINGS)
def _write_settings(journal: Journal) -> None:
    journal.stand("settings", "settings", **identity.settings())


@contained(None)
def _before_init(arguments: _Arguments) -> Ticket | None:
    global _initialising, _journal_is_used
    if dist.is_initialized():
        return None
    if session.options.flight_prefix:
        flight_recorder.fill_defaults(os.environ, session.options.flight_prefix)
    rank, size, address = identity.of_rank(arguments)
    if rank < 0:
        return None  # MPI, for one, tells the rank only afterwards
    if _initialising:  # the last try failed, and this is still the same world
        _journal_is_used = False
        _worlds_at[address] = max(_worlds_at[address] - 1, 0)
    journal = _begin_world(rank, size, address)
    _initialising = True
    call = journal.signature(group=format.INIT_GROUP, kind="init_process_group")
    if call.lane:
        call.lane.count = 0
    return journal.issue(call, stacks.here())


@contained(None)
def _after_default_changed(arguments: _Arguments, _: object) -> None:
    global _initialising
    group = arguments["pg"]
    if group is None:
        _leave_world(is_waiting=False)
    elif not _initialising:
        _begin_world(group.rank(), group.size(), identity.of_rank({})[2])
    _initialising = False


@contained(GROUPS)
def _after_init(arguments: _Arguments, _: object) -> None:
    if session.journal:
        groups.announce(dist.group.WORLD, session.journal)
        if arguments.get("timeout") is not None:
            seconds = arguments["timeout"].total_seconds()
            session.journal.stand("timeout", "world_timeout", seconds=seconds)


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
        groups.retire(group, session.journal)


@contained(GROUPS)
def _after_destroy(arguments: _Arguments, _: object) -> None:
    if session.journal and device.leaving:
        device.leaving.clear()
        session.journal.event("destroyed")


def _leave_world(is_waiting: bool) -> None:
    """`is_waiting`: the call that follows returns only once the device has finished its work."""
    global _is_in_world
    journal = session.journal
    if journal and _is_in_world:
        _is_in_world = False
        fingerprints.flush(journal, final=True)
        _write_settings(journal)
        device.leaving[:] = session.groups.values() if is_waiting else ()
        error = sys.exc_info()[1]
        journal.event(
            "left",
            stack=journal.stack_id(stacks.here()),
            error=error and journal.describe(error),
            is_waiting=bool(device.leaving),
        )
        groups.forget()
        flights.forget()


@contained(SETTINGS)
def _after_set_timeout(arguments: _Arguments, _: object) -> None:
    journal, group = session.journal, arguments.get("group") or dist.group.WORLD
    if journal is None:
        return
    groups.announce(group, journal)
    info, seconds = groups.info_of(group, journal), arguments["timeout"].total_seconds()
    for device_type, backend in groups.backends_of(group).items() if info.key else ():
        actual = groups.timeout_of(backend)
        name = info.backends[device_type]
        # Where torch hands the timeout on to TorchComms, there is no reading it back.
        handed_on = name.startswith("torchcomms") and c10d.__dict__.get("_TORCHCOMM_AVAILABLE")
        missed = not handed_on if actual is None else abs(actual - seconds) > 0.001
        if missed and journal.is_news(("timeout", info.key, name)):
            stack = journal.stack_id(stacks.here())
            fields = {"group": info.key, "backend": name, "seconds": seconds, "stack": stack}
            journal.event("timeout_ignored", **fields)


def _after_fork() -> None:
    """A child, such as a data loader's worker, is no rank until it makes a world of its own."""
    global _journal_is_used, _initialising, _is_in_world
    _journal_is_used = _initialising = _is_in_world = False
    session.journal = None
    groups.forget()
    session.calls.clear()
    _worlds_at.clear()
    flights.forget()
    endings.after_fork()
