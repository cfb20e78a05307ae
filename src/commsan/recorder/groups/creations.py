"""Records the creation of groups as operations, each with the ranks that it waits for."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ...model.backends import traits_of
from ...model.ranks import runs_of
from .. import format, identity
from ..session import GROUPS, contained, session
from ..writer import stacks
from ..writer.journal import Journal, OpRef, Subject
from . import registry

_Arguments = dict[str, Any]


@contained(GROUPS)
def before_new_group(arguments: _Arguments) -> OpRef | None:
    journal = session.journal
    if journal is None or not dist.is_initialized():
        return None
    given, is_local = arguments.get("ranks"), arguments.get("use_local_synchronization")
    try:
        ranks = sorted(map(int, range(dist.get_world_size()) if given is None else given[:]))
    except (TypeError, ValueError):
        return None if is_local else _issue(journal, "new_group", None)
    if not is_local:
        return _issue(journal, "new_group", ranks, awaits_all=_splits_world(journal, arguments))
    return _issue_if_among(journal, "new_group", ranks)


def _splits_world(journal: Journal, arguments: _Arguments) -> bool:
    """With a device_id, NCCL splits a new group off the world, which takes non-members too."""
    world = registry.info_of(dist.group.WORLD, journal)
    is_lazy = getattr(arguments.get("backend_options"), "lazy_init", False)
    is_eager = dist.group.WORLD.bound_device_id is not None and world.is_eager("")
    if not is_eager or is_lazy or not _has_communicators(world):
        return False
    asked = str(arguments.get("backend") or "").lower()
    return not asked or any(traits_of(b.split(":")[-1]).connects_lazily for b in asked.split(","))


@contained(GROUPS)
def before_split(arguments: _Arguments) -> OpRef | None:
    journal = session.journal
    if journal is None or not dist.is_initialized():
        return None
    parent = _info_in_world(journal, arguments.get("parent_pg"))
    if parent is None:
        return None
    members = parent.ranks  # NCCL's split is a collective of the parent
    is_whole = any(traits_of(name).splits_whole_parent for name in parent.backends.values())
    if not is_whole:  # while Gloo only connects each part
        try:
            parts = (
                [parent.ranks[group_rank] for group_rank in part]
                for part in arguments["split_ranks"]
            )
            members = next((part for part in parts if parent.own_rank in part), [])
        except (LookupError, TypeError):
            return None  # torch refuses it
    if parent.communicators and members:
        subject = making(arguments.get("group_desc") or "a group", parent.backends)
        return issue_among(journal, "split_group", sorted(members), parent.key, subject)
    return _issue_if_among(journal, "split_group", sorted(members), parent.key)


def making(name: str, backends: dict[str, str]) -> Subject:
    """Say what a call makes, where the job has several kinds of backend to choose from."""
    return Subject({"name": f"{name} on {'/'.join(sorted(set(backends.values())))}"})


@contained(GROUPS)
def before_shrink(arguments: _Arguments) -> OpRef | None:
    journal, excluded = session.journal, arguments["ranks_to_exclude"]
    if journal is None or not dist.is_initialized() or not isinstance(excluded, list):
        return None
    parent = _info_in_world(journal, arguments.get("group"))
    if parent is None:
        return None
    staying = [rank for group_rank, rank in enumerate(parent.ranks) if group_rank not in excluded]
    return _issue_if_among(journal, "shrink_group", sorted(staying), parent.key)


@contained(GROUPS)
def after_creation(arguments: _Arguments, group: Any) -> None:
    if session.journal and isinstance(group, dist.ProcessGroup):
        registry.record_group(group, session.journal)


@contained(GROUPS)
def after_helper(arguments: _Arguments, result: Any) -> None:
    """Note a group that is made like a default one, but beside it, and so may span worlds."""
    group = result[0]
    is_like_default = not arguments["global_ranks_in_group"] and c10d._world.default_pg is not None
    if is_like_default and isinstance(group, dist.ProcessGroup):
        own = identity.rendezvous({"store": arguments["store"], "rank": 0, "world_size": 1})
        registry.store_ports[group] = own.address.rpartition(":")[2]  # hosts agree only on the port


def _info_in_world(journal: Journal, group: Any) -> registry.GroupInfo | None:
    group = group or dist.group.WORLD
    info = registry.info_of(group, journal) if isinstance(group, dist.ProcessGroup) else None
    return info if info and info.key and not info.spans_worlds else None


def _has_communicators(info: registry.GroupInfo) -> bool:
    return any(traits_of(name).connects_lazily for name in info.backends.values())


def _issue_if_among(
    journal: Journal, kind: str, ranks: list[int], parent: str = ""
) -> OpRef | None:
    return issue_among(journal, kind, ranks, parent) if dist.get_rank() in ranks else None


def issue_among(
    journal: Journal, kind: str, ranks: list[int], parent: str, subject: Subject | None = None
) -> OpRef:
    """Only these ranks make the call, so each set of them is a sequence of its own."""
    scope = f"/{kind}/{parent}" if parent else ""
    return _issue(journal, kind, ranks, f"{scope}/{runs_of(ranks)}", subject=subject)


def _issue(
    journal: Journal,
    kind: str,
    ranks: list[int] | None,
    scope: str = "",
    awaits_all: bool = False,
    subject: Subject | None = None,
) -> OpRef:
    members = None if ranks is None else runs_of(ranks)
    group = format.CREATION_GROUP + scope
    call = journal.signature(group=group, kind=kind, members=members, awaits_all=awaits_all)
    return journal.issue(call, stacks.here(), subject=subject)
