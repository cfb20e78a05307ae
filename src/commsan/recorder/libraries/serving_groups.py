"""Names an inference server's groups, and says which implementations serve them.

vLLM and SGLang both keep a group in a `GroupCoordinator`, whose constructor makes two of torch's
groups and then a communicator for each implementation.
"""

from __future__ import annotations

import functools
import weakref
from types import ModuleType
from typing import Any

from ..groups import registry
from ..nccl.naming import making_communicator
from ..session import SERVERS, contained, session, uncompiled
from ..training.patching import observe

_being_made: list[weakref.ref[Any]] = []


def follow_coordinators(module: ModuleType) -> None:
    observe(module.GroupCoordinator, "__init__", _before_making, _after_making, _after_making)


def follow_pynccl(module: ModuleType, traffic: str) -> None:
    """The calls are the NCCL plugin's to record. A disabled communicator never gets this far."""
    library = module.NCCLLibrary
    names = [name for name in vars(library) if name.startswith("ncclCommInitRank")]
    if not names:
        raise AttributeError("NCCLLibrary has no ncclCommInitRank")
    for name in names:
        setattr(library, name, _naming(getattr(library, name), traffic))


def _naming(original: Any, traffic: str) -> Any:
    @functools.wraps(original)
    @uncompiled
    def make(*args: Any, **kwargs: Any) -> Any:
        with making_communicator(traffic, name_current_group() or ""):
            communicator = original(*args, **kwargs)
        note_implementation("pynccl")
        return communicator

    return make


def current_coordinator() -> Any:
    """Return the coordinator whose constructor is running, if any."""
    return _being_made[-1]() if _being_made else None


@contained(SERVERS)
def name_current_group() -> str:
    """Name the groups early, since a job often hangs or fails as their communicators are made."""
    coordinator = current_coordinator()
    if coordinator is None or not hasattr(coordinator, "unique_name"):
        return ""
    name = str(coordinator.unique_name).removesuffix(":0")
    _describe(getattr(coordinator, "cpu_group", None), description=f"{name}:cpu")
    _describe(getattr(coordinator, "device_group", None), description=name)
    return name


@contained(SERVERS)
def note_implementation(backend: str) -> None:
    _describe(getattr(current_coordinator(), "device_group", None), implementation=backend)


def _describe(group: Any, description: str = "", implementation: str = "") -> None:
    info = registry.known_groups.get(id(group))
    if info and session.journal and info.reference() is group:
        info.description = description or info.description
        if implementation and implementation not in info.implementations:
            info.implementations += (implementation,)
        for device in ("", *info.devices_used):
            registry.record_group(group, session.journal, device)


@contained(SERVERS)
def _before_making(coordinator: Any, *args: Any, **kwargs: Any) -> None:
    _being_made.append(weakref.ref(coordinator))


@contained(SERVERS)
def _after_making(*args: Any, **kwargs: Any) -> None:
    name_current_group()
    _being_made.pop()
