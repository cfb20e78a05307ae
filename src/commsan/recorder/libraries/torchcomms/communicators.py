"""Records the making and the end of communicators, and knows the group of each."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from ....model.backends import traits_of
from ....model.lanes import EVERY_GROUP
from ... import identity, worlds
from ...groups import creations, registry
from ...groups.registry import known_groups, library_groups
from ...session import GROUPS, contained, session, uncompiled
from ...writer.journal import OpRef
from .. import calls
from ..calls import Group
from .arguments import Arguments

_UNKNOWN_RANKS = "a TorchComms communicator whose ranks are not known"
# Where TorchComms looks for a rank and a size, in its order, and the launcher that sets each.
_RANK_VARIABLES = (
    ("", "TORCHCOMM_RANK", "TORCHCOMM_SIZE"),
    ("mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpi", "PMI_RANK", "PMI_SIZE"),
    *(("pals", "PALS_RANKID", size) for size in ("PALS_SIZE", "PMI_SIZE", "WORLD_SIZE")),
    ("torchrun", "RANK", "WORLD_SIZE"),
)


class Creation(NamedTuple):
    """A call of new_comm or split that is about to be made."""

    ref: OpRef | None
    group: Group | None  # None where this rank is left out


def group_of(comm: Any) -> Group | None:
    """Return a communicator's group, or else note that its traffic is not seen."""
    group: Group | None = library_groups.get(comm)
    if group is None or group.is_from_earlier_world:
        group = _made_by_torch(comm) or group
    if group is None and comm.get_backend() != "fake":
        session.note_unseen(_UNKNOWN_RANKS)
    return group


def _made_by_torch(comm: Any) -> Group | None:
    """torch makes its own under TORCH_DISTRIBUTED_USE_TORCHCOMMS, and a job can get at them."""
    for info in list(known_groups.values()):
        for device, each in info.communicators.items():
            if each is comm and session.journal:
                backends = {device: info.backends[device]}
                key = info.key_on(device)
                group = Group(session.journal, key, info.name, info.ranks, info.own_rank, backends)
                group.torch_key, library_groups[comm] = info.key, group
                return group
    return None


@contained(GROUPS)
def before_new_comm(given: Arguments) -> Creation | None:
    backend, name = given.get("backend"), given.get("name")
    device = given.get("device")
    if not isinstance(backend, str) or not isinstance(name, str) or backend == "fake":
        return None
    if not isinstance(device, torch.device):
        return None  # it is refused
    place, launched = _rank_and_size(), identity.rendezvous({})
    # A job that makes a communicator of some ranks sets TORCHCOMM_RANK, and leaves RANK alone.
    rank, size = launched[:2] if min(launched[:2]) >= 0 else place
    joined = worlds.join(rank, size, launched.address)
    if joined and joined != place and joined[1] == place[1]:
        session.note_uncounted(EVERY_GROUP)  # ranks that kept their numbers do record it
    if joined != place or given.get("enable_reconfigure"):
        return None
    # The ranks find each other under its name, unless they are given a store to use as it is.
    is_persistent = backend != "gloo" or "persistent_store" in (given.get("hints") or ())
    meeting = "" if given.get("store") is not None and is_persistent else name
    ranks, backends = list(range(place[1])), {device.type: f"torchcomms:{backend}"}
    group = _declare(name, ranks, place[0], backends, f"torchcomms/{meeting}", given)
    return Creation(_issue("new_comm", ranks, f"{backend}/{meeting}", name, backends), group)


def _rank_and_size() -> tuple[int, int]:
    method = os.environ.get("TORCHCOMM_BOOTSTRAP_RANKSIZE_QUERY_METHOD", "auto").lower()
    for launcher, *names in _RANK_VARIABLES:
        rank, size = (os.environ.get(name, "").strip() for name in names)
        if rank.isdecimal() and size.isdecimal() and (not launcher or method in ("auto", launcher)):
            return int(rank), int(size)
    return -1, -1


@contained(GROUPS)
def before_split(comm: Any, given: Arguments) -> Creation | None:
    parent, name = group_of(comm), given.get("name")
    if parent is None or not parent.is_open or not isinstance(name, str):
        return None
    try:
        ranks = [parent.ranks[index] if index >= 0 else -1 for index in given["ranks"][:]]
    except (LookupError, TypeError):
        return None
    if ranks and (parent.own_rank not in ranks or -1 in ranks or len(set(ranks)) < len(ranks)):
        return None  # it is refused, as above
    (backend,) = parent.backends.values()
    # Those that torch leaves out of a split of its own make this call, so it must look the same.
    kind, scope = ("split_group", parent.torch_key) if parent.torch_key else ("split", parent.key)
    # Only Gloo's ranks find each other under the name.
    meeting = f"/{name}" if backend == "torchcomms:gloo" else ""
    if traits_of(backend).splits_whole_parent:
        ref = _issue(kind, sorted(parent.ranks), scope, name, parent.backends)
    elif ranks:
        ref = _issue(kind, ranks, scope + meeting, name, parent.backends)
    else:
        return None
    if not ranks:
        return Creation(ref, None)
    group = _declare(name, ranks, parent.own_rank, parent.backends, parent.key + meeting, given)
    return Creation(ref, group)


def _declare(
    name: str, ranks: list[int], own: int, backends: dict[str, str], scope: str, given: Arguments
) -> Group | None:
    """It is declared before it is made, so that the report lists it if making it hangs."""
    timeout = given.get("timeout")
    if not isinstance(timeout, timedelta):
        timeout = sys.modules["torchcomms._comms"].CommOptions().timeout
    seconds = timeout.total_seconds()
    return calls.declare_group(name, ranks, own, backends, seconds, scope, description=name)


def _issue(
    kind: str, ranks: list[int], scope: str, name: str, backends: dict[str, str]
) -> OpRef | None:
    journal, subject = session.journal, creations.making(name, backends)
    return creations.issue_among(journal, kind, ranks, scope, subject) if journal else None


@uncompiled
def create(
    creation: Creation | None, make: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if creation is None:
        return make(*args, **kwargs)
    try:
        comm = calls.run_blocking(creation.ref, make, *args, **kwargs)
    except Exception:
        calls.withdraw_group(creation.group)
        raise
    if comm is not None and creation.group:
        _adopt(comm, creation.group)
    return comm


@contained(GROUPS)
def _adopt(comm: Any, group: Group) -> None:
    if (comm.get_rank(), comm.get_size()) != (group.group_rank, len(group.ranks)):
        calls.withdraw_group(group)  # a backend that is written in Python numbers them as it likes
        return
    library_groups[comm] = group
    group.timeout_s = comm.get_options().timeout.total_seconds()
    calls.record_group(group)
    worlds.holders.add(group.key)


@contained(GROUPS)
def after_end(comm: Any, _: object) -> None:
    group = library_groups.get(comm)
    if group and group.is_open and not group.torch_key:
        calls.close_group(group)
        worlds.release(group.key)


@contained(GROUPS)
def after_process_group(process_group: Any, *_: Any, **__: Any) -> None:
    """A mesh makes one for each dimension, out of torch's sight."""
    if session.journal:
        registry.record_group(process_group, session.journal)


@contained(GROUPS)
def after_wrapper_timeout(_: None, wrapper: Any, timeout: Any) -> None:
    comm = wrapper.get_comm()
    registry.wrapper_timeouts[comm] = timeout.total_seconds()
    for info in list(known_groups.values()):
        if comm in info.communicators.values() and (process_group := info.reference()):
            after_process_group(process_group)


@contained(GROUPS)
def after_timeout(_: None, comm: Any, timeout: Any) -> None:
    group = library_groups.get(comm)
    if group and not any(comm in each.communicators.values() for each in known_groups.values()):
        group.timeout_s = timeout.total_seconds()
        calls.record_group(group)
