"""Applies each library's adapter when the job imports that library."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from ..session import contained, session
from ..training import hooks
from ..training.patching import when_imported
from . import unrecorded
from .serving_modules import SERVING_ADAPTERS


class Adapter(NamedTuple):
    """Names a function that is given the imported module, and raises if it does not fit."""

    function: str  # as "module.function" within this package; only a job that needs it loads it
    traffic: str  # what goes unseen without it, if anything


# By the name of the library's module.
ADAPTERS = {
    "torchcomms._comms": Adapter("torchcomms.adapter.adapt", "TorchComms used directly"),
    "torchcomms._transport": Adapter("torchcomms.adapter.adapt_transport", "TorchComms' transport"),
    "torchcomms.device_mesh": Adapter("torchcomms.adapter.adapt_meshes", ""),
}
ADAPTERS.update((module, Adapter(*row)) for module, row in SERVING_ADAPTERS.items())


def install() -> None:
    hooks.on_new_world.append(unrecorded.install)
    for name, adapter in ADAPTERS.items():
        when_imported(name, partial(apply, adapter))


@contained(None)
def apply(adapter: Adapter, module: ModuleType) -> None:
    file, _, function = adapter.function.rpartition(".")
    try:
        getattr(import_module(f".{file}", __package__), function)(module)
    except Exception as error:
        note_misfit(module.__name__, f"{type(error).__name__}: {error}", adapter.traffic)


@contained(None)
def note_misfit(module: str, reason: str, traffic: str) -> None:
    summary = f"cannot follow this version of {module} ({reason})"
    if summary in session.gaps:
        return
    session.note_gap(summary, "Please report this, with the library's version.")
    if traffic:
        note = partial(session.note_unseen, traffic)
        note()
        hooks.on_new_world.append(note)
