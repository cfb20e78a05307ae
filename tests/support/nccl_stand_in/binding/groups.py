"""Makes process groups on the stand-in, where torch would make them on NCCL."""

from __future__ import annotations

import dataclasses
import itertools
import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed import PrefixStore, ProcessGroup, Store
from torch.distributed import distributed_c10d as c10d

from ..model.flight_recorder import Group
from . import frames
from .backend import DEFAULT_TIMEOUT, Backend, Options
from .host import host

DEVICE = torch.device("cpu", 0)
_DEVICE_TYPES = (torch.device("cpu"), torch.device("cuda"))
_NCCL_VERSION = 2 << 32 | 30 << 16 | 7
# These choose to split only where there is an accelerator.
_SPLITTERS = ("split_group", "_init_one_process_group")

_native_backend_of = ProcessGroup._get_backend
_backends: dict[FakeProcessGroup, Backend] = {}  # by the native placeholder that the group holds
_ids = itertools.count()
_times_made: Counter[Hashable] = Counter()


def backend_of(group: ProcessGroup) -> Backend | None:
    if type(group) is not ProcessGroup or _DEVICE_TYPES[0] not in group._device_types:
        return None
    return _backends.get(_native_backend_of(group, _DEVICE_TYPES[0]))


def install() -> None:
    c10d._NCCL_AVAILABLE = True
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = Backend
    torch._C._nccl_version = lambda: _NCCL_VERSION  # torch logs it with every failed call
    torch._C._nccl_version_suffix = lambda: b""
    c10d.default_pg_nccl_timeout = DEFAULT_TIMEOUT
    c10d._new_process_group_helper = _making_groups(c10d._new_process_group_helper)
    c10d._get_split_source = lambda group: None  # groups of other backends are never split off
    for name, method in (
        ("_get_backend", lambda backend, group, device: backend),
        ("shutdown", lambda backend, group: backend.shutdown()),
        ("abort", lambda backend, group: backend.abort()),
        ("set_timeout", lambda backend, group, timeout: backend._set_default_timeout(timeout)),
        ("split_group", _split),
    ):
        frames.replace_method(ProcessGroup, name, _routing_to(method))
    for name, answer in (("is_available", True), ("current_accelerator", DEVICE)):
        setattr(torch.accelerator, name, _for_splitters(getattr(torch.accelerator, name), answer))
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    global _ids
    _ids = itertools.count()
    _times_made.clear()


def _routing_to(ours: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    def make(original: Any) -> Callable[..., Any]:
        def method(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            backend = backend_of(self)
            if backend is None:
                return original(self, *args, **kwargs)
            return ours(backend, self, *args, **kwargs)

        return method

    return make


def _for_splitters(original: Callable[..., Any], answer: object) -> Callable[..., Any]:
    def ask(*args: Any, **kwargs: Any) -> Any:
        is_splitter = sys._getframe(1).f_code.co_name in _SPLITTERS
        return answer if is_splitter and host.client else original(*args, **kwargs)

    return ask


def _making_groups(original: Callable[..., Any]) -> Callable[..., Any]:
    def helper(
        group_size: int,
        group_rank: int,
        global_ranks_in_group: Sequence[int],
        backend: str,
        store: Store,
        group_name: str,
        backend_options: Any = None,
        timeout: timedelta = DEFAULT_TIMEOUT,
        pg_tag: str | None = None,
        device_id: torch.device | None = None,
        group_desc: str | None = None,
    ) -> Any:
        is_default = not dist.is_initialized()
        if "nccl" not in backend and not (is_default and backend in ("gloo", "undefined")):
            head = group_size, group_rank, global_ranks_in_group, backend, store, group_name
            return original(*head, backend_options, timeout, pg_tag, None, group_desc)
        c10d._check_valid_timeout(timeout)
        ranks = tuple(global_ranks_in_group or range(group_size))
        if pg_tag and (found := c10d._find_pg_by_ranks_and_tag(pg_tag, list(ranks))):
            return found, c10d._world.pg_map[found][1]
        options = dataclasses.replace(backend_options or Options(), _timeout=timeout)
        is_lazy = host.generation.always_binds_device and options.lazy_init
        split = None
        if global_ranks_in_group:
            world = c10d._get_default_group()
            parent = backend_of(world)
            if parent and world.bound_device_id and parent.supports_splitting and not is_lazy:
                split = parent.take_part_in_split()
            if world.rank() not in ranks:
                return dist.GroupMember.NON_GROUP_MEMBER, None
        if host.generation.always_binds_device:
            device_id = device_id or DEVICE
        described = Group(next(_ids), group_name, group_desc or "undefined", ranks, group_rank)
        group, made = _make(described, store, options, split or _address_of(store))
        if device_id:
            group.bound_device_id = device_id
            if not is_lazy:
                made.connect_eagerly(has_met=split is not None)
        c10d._register_pg_in_world(
            group,
            backend_name=dist.Backend("nccl"),
            store=group.get_group_store(),
            group_name=group_name,
            backend_config="cuda:nccl",
            pg_tag=f"user:{pg_tag}" if pg_tag else None,
            add_to_default_tag=not pg_tag,
        )
        return group, group.get_group_store()

    return helper


def _split(
    parent: Backend,
    parent_group: ProcessGroup,
    ranks: Sequence[int],
    timeout: timedelta | None = None,
    opts: Options | None = None,
    group_name: str = "",
    group_desc: str | None = None,
    device_types: object = None,
) -> ProcessGroup | None:
    host.ask("note_split", parent.group.id)
    split = parent.take_part_in_split()
    if parent.rank() not in ranks:
        return None
    members = tuple(parent.group.ranks[rank] for rank in ranks)
    description = group_desc or f"{parent.group.description}:split"
    described = Group(next(_ids), group_name, description, members, ranks.index(parent.rank()))
    options = opts or parent.options
    options = dataclasses.replace(options, _timeout=timeout or options._timeout)
    group, made = _make(described, parent_group.get_group_store(), options, split)
    made.connect_eagerly(has_met=True)
    return group


def _make(
    described: Group, store: Store, options: Options, origin: Hashable
) -> tuple[ProcessGroup, Backend]:
    host.attach()
    place = described.rank, len(described.ranks)
    group = ProcessGroup(PrefixStore(f"{described.name}/", store), *place)
    placeholder = FakeProcessGroup._create_internal(*place)
    group._set_default_backend(ProcessGroup.BackendType.NCCL)
    for device in _DEVICE_TYPES:
        group._register_backend(device, ProcessGroup.BackendType.NCCL, placeholder)
    group._set_group_name(described.name)
    group._set_group_desc(described.description)
    identity = origin, described.name, described.ranks
    _times_made[identity] += 1
    backend = _backends[placeholder] = Backend(
        described, (identity, _times_made[identity]), options
    )
    return group, backend


def _address_of(store: Store) -> Hashable:
    """Groups of one name are the same only if they meet through the same store."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return getattr(store, "port", None) or getattr(store, "path", None)
