"""Gets NCCL to load the plugin, unless that would displace another.

The plugin's folder goes last in LD_LIBRARY_PATH, which leaves NCCL_PROFILER_PLUGIN to the user and
suits NCCL 2.27.3, which takes no path from it. But where LD_LIBRARY_PATH is empty, filling it would
undo a script's `${LD_LIBRARY_PATH:-/opt/lib}` and break the job. There the variable names it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, MutableMapping
from typing import Literal, NamedTuple, cast, get_args

from ...model.errors import InputError
from ..native import cache
from ..native.target import Unavailable
from . import library
from .other_plugins import VARIABLE, other_plugin

SPOOL_VARIABLE = "COMMSAN_NCCL_SPOOL"
DEVICE_VARIABLE = "COMMSAN_NCCL_DEVICE_EVENTS"
OLD_NCCL_SUFFIX = ".old-nccl"  # the plugin's note on a process whose NCCL is too old for it
OTHER_PLUGIN_SUFFIX = ".other-plugin"  # its note with the path of the one that it handed NCCL

Mode = Literal["calls", "device", "off"]
MODES = get_args(Mode)
DEVICE_COST = (
    "NCCL polls the device from a thread and adds a host node to each CUDA graph; its makers "
    "measured 0.4% on 2.29.7 and 10% on 2.31.2, and 2.27.7 and 2.30.3 have failed with it"
)

_SEARCH_PATH = "LD_LIBRARY_PATH"


class PluginSetup(NamedTuple):
    """What was asked for, and the library or why there is none."""

    mode: Mode = "off"
    path: str = ""
    other_plugin: str = ""
    build_problem: str = ""

    @property
    def notice(self) -> str:
        """Return what the user is to be told at the start, if anything."""
        is_costly = self.mode == "device" and self.path
        return f"events from the device are on: {DEVICE_COST}" if is_costly else ""

    def export(self, environ: MutableMapping[str, str], spool: str) -> None:
        """Have NCCL find the plugin in every process that starts with this environment."""
        withdraw(environ)  # what an enclosing run has set
        if self.mode != "off":
            self._tell_plugin(environ, spool)
        if self.path and environ.get(_SEARCH_PATH):
            environ[_SEARCH_PATH] += os.pathsep + os.path.dirname(self.path)
        elif self.path:
            environ[VARIABLE] = self.path

    def load_here(self, spool: str) -> None:
        """Do the same for this process, whose search path was fixed when it started."""
        if self.path:
            self._tell_plugin(os.environ, spool)
            _load(self.path)

    def _tell_plugin(self, environ: MutableMapping[str, str], spool: str) -> None:
        environ[SPOOL_VARIABLE] = spool
        if self.mode == "device":
            environ[DEVICE_VARIABLE] = "1"


def follow_job(path: str) -> None:
    """Load the plugin in one of the job's processes, if a script has replaced the search path."""
    with contextlib.suppress(Exception):  # the job is to go on whatever happens here
        folders = os.environ.get(_SEARCH_PATH, "").split(os.pathsep)
        if VARIABLE not in os.environ and os.path.dirname(path) not in folders:
            _load(path)


def _load(path: str) -> None:
    """dlopen takes a library that is loaded already, if that calls itself by the name asked for."""
    with contextlib.suppress(ImportError, OSError):  # the supervisor notices its absence
        import ctypes

        if not other_plugin(os.environ):
            ctypes.CDLL(path)


def withdraw(environ: MutableMapping[str, str]) -> None:
    """Undo `export`, and keep what others have added since."""
    environ.pop(SPOOL_VARIABLE, None)
    environ.pop(DEVICE_VARIABLE, None)
    if library.is_ours(environ.get(VARIABLE, "")):
        del environ[VARIABLE]
    folders = environ.get(_SEARCH_PATH, "").split(os.pathsep)
    others = [folder for folder in folders if not library.is_our_folder(folder)]
    if not others:
        del environ[_SEARCH_PATH]
    elif others != folders:
        environ[_SEARCH_PATH] = os.pathsep.join(others)


def choose_mode(given: str) -> Mode:
    if given not in MODES:
        raise InputError(f"nccl_plugin is {given!r}; it must be 'calls', 'device' or 'off'")
    return cast(Mode, given)


def prepare(mode: Mode, build: Callable[[], str]) -> PluginSetup:
    """`build` returns the library's path, and is called only if the cache lacks it."""
    if mode == "off":
        return PluginSetup()
    try:
        if other := other_plugin(os.environ):
            return PluginSetup(mode, other_plugin=other)
        target = library.of_this_machine()
        found = cache.find_library(target.caches, target)
        return PluginSetup(mode, str(found[0]) if found else build())
    except Exception as error:  # the job is to start whatever happens here
        reason = str(error) if isinstance(error, (Unavailable, OSError)) else repr(error)
        return PluginSetup(mode, build_problem=reason)
