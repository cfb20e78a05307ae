"""Process groups: who is in them, and which backend serves them."""

from __future__ import annotations

import weakref
import zlib
from collections import Counter
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ...model.backends import Traits, traits_of
from ...model.ranks import runs_of
from ..known_calls import known_calls
from ..session import session
from ..writer.journal import Journal, Signature

known_groups: dict[int, GroupInfo] = {}  # by the id of the Python object
# Groups that were made beside the default one with a store of their own, and that store's port.
store_ports: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
eager_uids: set[int] = set()  # of NCCL backends that were told to connect before their first call
# By a TorchComms communicator: its `libraries.calls.Group`, and the timeout that the job has set
# for calls that reach it through torch.
library_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
wrapper_timeouts: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
# Until then they have this one, whatever the communicator's own is and the wrapper's options say.
_WRAPPER_TIMEOUT_S = 600.0
_destroyed: Counter[str] = Counter()  # how many earlier groups had each key


class GroupInfo:
    """What the recorder knows of one process group, which it does not keep alive.

    `key` is empty for a group whose calls are not recorded, and `unseen` then says what kind it is.
    """

    def __init__(self, group: Any) -> None:
        self.reference = weakref.ref(group)
        self.key = self.base_key = self.name = self.unseen = ""
        self.description = ""  # a library's own name for it
        self.implementations: tuple[str, ...] = ()  # the library's other ways to make its calls
        self.ranks: list[int] = []  # global, or 0 to size - 1 in a group that spans worlds
        self.own_rank = -1  # this process, among `ranks`
        self.spans_worlds = self._has_lazy_init = False
        self.backends: dict[str, str] = {}
        self.uids: dict[str, int | None] = {}
        self.communicators: dict[str, Any] = {}  # TorchComms', which the group keeps alive anyway
        self.library_name = ""  # of the communicator whose key it shares, if the job made that
        self.devices_used: set[str] = set()
        self.connected: set[str] = set()  # the communicators that have had their first call
        self.signatures: dict[tuple[Any, ...], Signature] = {}
        if type(group) is not dist.ProcessGroup:
            self.unseen = "process groups written in Python"
        elif group not in c10d._world.pg_group_ranks and group not in store_ports:
            self.unseen = "process groups made outside torch.distributed's registry"
        else:
            self._describe(group)

    def _describe(self, group: Any) -> None:
        group_ranks = c10d._world.pg_group_ranks.get(group, {})
        default = c10d._world.default_pg
        if group is not default:
            own_group_rank = None if default is None else group_ranks.get(default.rank())
            self.spans_worlds = group in store_ports or own_group_rank != group.rank()
        # torch's table holds invented ranks for such a group, and stale ones for a shrunk world.
        self.ranks = sorted(group_ranks, key=group_ranks.__getitem__)
        if self.spans_worlds or group is default:
            self.ranks = list(range(group.size()))
        self.own_rank, self.name = self.ranks[group.rank()], group.group_name
        # Disjoint groups can share a name.
        identity = (self.ranks, store_ports.get(group)) if self.spans_worlds else self.ranks
        self.base_key = f"{self.name}/{zlib.crc32(repr(identity).encode()):08x}"
        earlier = _destroyed[self.base_key]
        self.key = f"{self.base_key}/{earlier}" if earlier else self.base_key
        for device, backend in backends_of(group).items():
            self.backends[device] = _name(backend)
            self.uids[device] = getattr(_unwrapped(backend), "uid", None)
            self._has_lazy_init |= bool(_option(backend, "lazy_init"))
            if (comm := _communicator(backend)) is not None:
                self.communicators[device] = comm
                self._share_with(library_groups.get(comm))

    def _share_with(self, own: Any) -> None:
        """Calls through torch and calls straight to its communicator form one sequence."""
        if own and own.is_open and not own.torch_key:
            self.key, self.library_name, self.spans_worlds = own.key, own.name, False
            self.ranks, self.own_rank = own.ranks, own.own_rank  # a mesh only guesses them

    def key_on(self, device: str) -> str:
        """Each backend of a group orders its calls separately, which async checkpoints rely on."""
        is_separate = device == "cpu" and len(set(self.backends.values())) > 1
        return f"{self.key}/cpu" if is_separate else self.key

    @property
    def keys(self) -> set[str]:
        return {self.key, self.key_on("cpu")}

    def traits_on(self, device: str) -> Traits:
        return traits_of(self.backends.get(device, ""))

    def is_eager(self, device: str) -> bool:
        """Tell whether the group's communicator was connected when the group was made."""
        is_bound = getattr(self.reference(), "bound_device_id", None) is not None
        return (is_bound and not self._has_lazy_init) or self.uids.get(device) in eager_uids

    def has_pair_communicators(self, device: str) -> bool:
        when = self.traits_on(device).pair_communicators
        return when == "always" or (when == "lazy" and not self.is_eager(device))


def info_of(group: Any, journal: Journal) -> GroupInfo:
    info = known_groups.get(id(group))
    if info is None or info.reference() is not group:
        info = GroupInfo(group)
        if info.key:
            known_groups[id(group)] = info
            record_group(group, journal)
        else:
            session.note_unseen(info.unseen)
    return info


def info_by_key(key: str) -> GroupInfo | None:
    return next((info for info in list(known_groups.values()) if key in info.keys), None)


def record_group(group: Any, journal: Journal, device: str = "") -> None:
    info = info_of(group, journal)
    key = info.key_on(device)
    if info.key:
        journal.set_group(
            key,
            name=info.library_name or info.name,
            description=info.description or _description(group, info),
            implementations=info.implementations,
            ranks=runs_of(info.ranks),
            backends=info.backends if key == info.key else {device: info.backends.get(device, "")},
            timeout_s=max(filter(None, map(timeout_of, backends_of(group).values())), default=None),
            member=info.own_rank if info.spans_worlds else None,
        )


def _description(group: Any, info: GroupInfo) -> str:
    if not info.library_name:
        return str(getattr(group, "group_desc", "")).replace("undefined", "")
    # A mesh names each process group after its dimension.
    names = {each.name for each in list(known_groups.values()) if each.key == info.key}
    return ", ".join(sorted(names - {info.library_name})) or info.library_name


def close_group(group: Any, journal: Journal) -> None:
    if info := known_groups.pop(id(group), None):
        known_calls.clear()
        if not info.name.isdecimal():  # torch reuses a name, but never a number
            _destroyed[info.base_key] += 1
        for key in info.keys:
            journal.close_group(key)


def forget() -> None:
    known_groups.clear()
    known_calls.clear()
    _destroyed.clear()


def backends_of(group: Any) -> dict[str, Any]:
    return {device.type: group._get_backend(device) for device in group._device_types}


def timeout_of(backend: Any) -> float | None:
    if (comm := _communicator(backend)) is not None:
        return wrapper_timeouts.get(comm, _WRAPPER_TIMEOUT_S)
    timeout = _option(backend, "_timeout")
    return None if timeout is None else float(timeout.total_seconds())


def _option(backend: Any, name: str) -> Any:
    try:
        return getattr(_unwrapped(backend).options, name)
    except (AttributeError, RuntimeError):
        return None


def _unwrapped(backend: Any) -> Any:
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it


def _communicator(backend: Any) -> Any:
    is_wrapper = type(backend).__name__.endswith("BackendWrapper")
    return backend.get_comm() if is_wrapper and hasattr(backend, "get_comm") else None


def _name(backend: Any) -> str:
    backend = _unwrapped(backend)
    if type(backend).__name__.endswith("BackendWrapper"):
        comm = _communicator(backend)
        return "torchcomms" if comm is None else f"torchcomms:{comm.get_backend()}"
    try:
        return str(backend.name()).lower()
    except RuntimeError:
        return type(backend).__name__.lower()
