"""Makes simulated process groups, where torch would make them on NCCL."""

from __future__ import annotations

import copy
import inspect
import itertools
import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import PrefixStore, ProcessGroup, Store
from torch.distributed import distributed_c10d as c10d

from ... import gpus
from ...errors import NotSimulated
from ..model.flight_recorder import Group
from . import frames, gloo
from .backend import Backend, Options
from .host import host

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda")
_NAMES = {"nccl": ("nccl", "nccl-legacy"), "nccl2": ("nccl", "nccl2")}  # for each generation
_Arguments = dict[str, Any]  # of torch's _new_process_group_helper

_native_backend_of = ProcessGroup._get_backend
_device_types_of = ProcessGroup._device_types.fget
_new_real_group = inspect.unwrap(c10d._new_process_group_helper)
_backends: dict[Any, Backend] = {}  # by the native placeholder that the group holds
_ids = itertools.count()
_times_made: Counter[Hashable] = Counter()


def backend_of(group: object) -> Backend | None:
    if type(group) is not ProcessGroup or _CPU not in _device_types_of(group):
        return None
    return _backends.get(_native_backend_of(group, _CPU))


def install() -> None:
    frames.replace_function("_new_process_group_helper", _making_groups)
    frames.replace_function("_maybe_attach_flight_recorder", _unless_simulated)
    c10d._get_split_source = lambda *_: None  # groups of other backends are never split off
    methods: dict[str, Callable[..., Any]] = {
        "_get_backend": lambda backend, group, device: backend,
        "get_backend": lambda backend, group, device=None: backend,
        "shutdown": lambda backend, group: backend.shutdown(),
        "abort": lambda backend, group: backend.abort(),
        "set_timeout": lambda backend, group, timeout: backend.set_timeout(timeout),
        "split_group": _split,
        "monitored_barrier": lambda backend, *_, **__: backend.reject("monitoredBarrier"),
    }
    for name, method in methods.items():
        frames.replace_method(ProcessGroup, name, _routing_to(method))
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


def _unless_simulated(original: Any) -> Callable[..., Any]:
    return lambda group, *args: None if backend_of(group) else original(group, *args)


def _making_groups(original: Any) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def helper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given: _Arguments = bound.arguments
        if given["device_id"] is not None and given["device_id"].type == "cuda":
            gpus.check(given["device_id"].index)
        if host.is_dry_run and not given["global_ranks_in_group"]:
            given["store"].set_timeout(
                gloo.allowing_for_load(given["timeout"], given["group_size"])
            )
        backends = _backends_by_device(given["backend"])
        if "nccl" in backends.get("cuda", ""):
            return _new_simulated(given, backends)
        return _new_real(original, given)

    return helper


def _backends_by_device(name: str) -> dict[str, str]:
    if ":" in name:
        pairs = (each.partition(":") for each in name.split(","))
        return {device: backend for device, _, backend in pairs}
    return {"cuda": "nccl" if name == dist.Backend.UNDEFINED else name}


def _new_real(make: Callable[..., Any], given: _Arguments) -> Any:
    device_id, given = given["device_id"], {**given, "device_id": None}
    if not host.is_dry_run:
        return make(**given)
    timeout = given["timeout"]
    given["timeout"] = gloo.allowing_for_load(timeout, given["group_size"])
    with gloo.connecting(given["group_size"]):
        group, store = make(**given)
    if type(group) is ProcessGroup:
        group.bound_device_id = device_id
        if _CPU in _device_types_of(group):
            _adapt_gloo(group, timeout)
    return group, store


def _adapt_gloo(group: ProcessGroup, timeout: timedelta) -> None:
    backend = _native_backend_of(group, _CPU)
    if gloo.is_gloo(backend):
        # Reports show this one, while its connections keep the longer one.
        gloo.unwrapped(backend).options._timeout = timeout
        if _CUDA not in _device_types_of(group):  # our kernels reach it through torch's CUDA ones
            group._register_backend(_CUDA, ProcessGroup.BackendType.GLOO, backend)


def _new_simulated(given: _Arguments, backends: dict[str, str]) -> Any:
    generation, name, tag = host.generation, given["group_name"], given["pg_tag"]
    if backends["cuda"] not in _NAMES[generation.name] or given.get("enable_reconfigure"):
        raise NotSimulated(f"this kind of group on the backend {backends['cuda']}")
    c10d._check_valid_timeout(given["timeout"])
    ranks = tuple(given["global_ranks_in_group"] or range(given["group_size"]))
    if tag and (found := c10d._find_pg_by_ranks_and_tag(tag, list(ranks))):
        return found, c10d._world.pg_map[found][1]
    options = copy.copy(given["backend_options"] or Options())
    options._timeout = given["timeout"]
    is_lazy = generation.always_binds_device and options.lazy_init
    split = None
    if given["global_ranks_in_group"]:
        world = c10d._get_default_group()
        parent = backend_of(world)
        if parent and world.bound_device_id and parent.supports_splitting and not is_lazy:
            split = parent.take_part_in_split()
        if world.rank() not in ranks:
            return dist.GroupMember.NON_GROUP_MEMBER, None
    description = given["group_desc"] or "undefined"
    described = Group(next(_ids), name, description, ranks, given["group_rank"])
    store, device_id = given["store"], given["device_id"]
    group, made = _make(described, store, options, split or _address_of(store), "cpu" in backends)
    made.bound_device_id = device_id
    if device_id or generation.always_binds_device:
        group.bound_device_id = device_id or _guessed_device(ranks[described.rank])
        if not is_lazy:
            made.connect_eagerly(has_met=split is not None)
    _register(group, dist.Backend(given["backend"]), backends, tag)
    return group, made.store


def _guessed_device(rank: int) -> torch.device:
    if not host.is_dry_run:
        return torch.device("cpu", 0)
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", rank)) % gpus.count())


def _register(group: ProcessGroup, backend: str, backends: dict[str, str], tag: str | None) -> None:
    world, name = c10d._world, group.group_name
    world.pg_map[group] = backend, _backends[_native_backend_of(group, _CPU)].store
    world.pg_names[group] = name
    world.pg_backend_config[group] = ",".join(map(":".join, backends.items()))
    native._register_process_group(name, group)
    world.pg_to_tag[group] = f"user:{tag}" if tag else f"ptd:{name}"
    for each in [world.pg_to_tag[group], *([] if tag else [""])]:
        world.tags_to_pg.setdefault(each, []).append(group)


def _split(
    parent: Backend,
    parent_group: ProcessGroup,
    ranks: Sequence[int],
    timeout: timedelta | None = None,
    opts: Options | None = None,
    group_name: str = "",
    group_desc: str | None = None,
    device_types: Sequence[torch.device] | None = None,
) -> ProcessGroup | None:
    host.tell("note_split", parent.group.id)
    split = parent.take_part_in_split()
    if parent.rank() not in ranks:
        return None
    members = tuple(parent.group.ranks[rank] for rank in ranks)
    description = group_desc or f"{parent.group.description}:split"
    described = Group(next(_ids), group_name, description, members, ranks.index(parent.rank()))
    options = copy.copy(opts or parent.options)
    options._timeout = timeout or options._timeout
    is_mixed = parent.takes_host_tensors and _CPU in (device_types or [_CPU])
    group, made = _make(described, parent.store, options, split, is_mixed)
    made.connect_eagerly(has_met=True)
    return group


def _make(
    described: Group, store: Store, options: Options, origin: Hashable, is_mixed: bool
) -> tuple[ProcessGroup, Backend]:
    host.attach(dist.get_world_size() if dist.is_initialized() else len(described.ranks))
    place = described.rank, len(described.ranks)
    own_store = PrefixStore(f"{described.name}/", store)
    group, placeholder = ProcessGroup(own_store, *place), _placeholder(*place)
    group._set_default_backend(ProcessGroup.BackendType.NCCL)
    for device in (_CPU, _CUDA):
        group._register_backend(device, ProcessGroup.BackendType.NCCL, placeholder)
    group._set_group_name(described.name)
    group._set_group_desc(described.description)
    # It goes with every call, so it does not list the ranks.
    identity = origin, described.name, hash(described.ranks)
    _times_made[identity] += 1
    key = identity, _times_made[identity]
    backend = _backends[placeholder] = Backend(described, key, own_store, options)
    if is_mixed:
        backend.host_group = _host_group(described, own_store, options._timeout)
    return group, backend


def _placeholder(rank: int, size: int) -> Any:
    """Return a native backend that has no thread or socket, and holds the group's name."""
    fake = getattr(native, "FakeProcessGroup", None)
    if fake is None:
        from torch.distributed._backends.fake import FakeProcessGroup as fake  # type: ignore[no-redef]
    return getattr(fake, "_create_internal", fake)(rank, size)  # type: ignore[misc]


def _host_group(described: Group, store: Store, timeout: timedelta) -> ProcessGroup:
    """Make the Gloo half of a group that has both, as a group that the job cannot look up."""
    name = f"{described.name}:cpu"
    given = {
        "group_size": len(described.ranks),
        "group_rank": described.rank,
        "global_ranks_in_group": list(described.ranks) if dist.is_initialized() else [],
        "backend": dist.Backend.GLOO,
        "store": PrefixStore(f"{hash(described.ranks):x}/", store),  # splits can share a name
        "group_name": name,
        "timeout": timeout,
        "pg_tag": name,
        "device_id": None,
        "group_desc": described.description,
    }
    group, _ = _new_real(_new_real_group, given)
    c10d._world.pg_group_ranks[group] = {rank: at for at, rank in enumerate(described.ranks)}
    del c10d._world.pg_names[group]  # torch names later groups by how many there are
    return group


def _address_of(store: Store) -> Hashable:
    """Groups of one name are the same only if they meet through the same store."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return getattr(store, "port", None) or getattr(store, "path", None)
