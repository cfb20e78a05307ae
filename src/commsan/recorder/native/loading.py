"""Gets the library into a rank, and records which recorder runs there and why."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import machinery, util
from types import ModuleType

from ...model.secrets import mask
from ..session import contained, session
from ..writer.exceptions import is_from_signal_handler
from . import cache, hot_path, target, toolchain
from .exchange import Exchange
from .target import Target, Unavailable

WAIT_S = 300.0  # with --recorder native; other nodes wait meanwhile, within torch's own timeout

_POLL_S = 0.1
_NOT_READY = "the native recorder was not ready yet; `commsan build` builds it ahead"

_state: dict[str, str] = {}
_awaited: Target | None = None


def on_new_world() -> None:
    """The first world of a process chooses its recorder, and later ones repeat the answer."""
    global _awaited
    if _state:
        _note(**_state)
        return
    if session.options.recorder == "python":
        _note("python", "it was asked for")
        return
    with _falling_back():
        wanted = target.of_this_process(cache.folders())
        if found := cache.find_library(wanted.caches, wanted):
            _offer(found[1])
            return
        if reason := cache.find_failure(wanted.caches, wanted, toolchain.compile_command(wanted)):
            raise Unavailable(reason)
        Exchange(session.options.spool).ask(wanted)
        _note("python", _NOT_READY)
        if session.options.recorder == "native":
            _offer(_wait_for(wanted))
        else:
            _awaited = wanted


def poll() -> None:
    """Take the library into use if the supervisor has built it by now."""
    global _awaited
    if _awaited:
        with _falling_back():
            if library := Exchange(session.options.spool).answer_to(_awaited):
                _awaited = None
                _offer(library)


def _note(kind: str, reason: str = "") -> None:
    _state.update(kind=kind, reason=reason)
    if journal := session.journal:
        journal.set_sticky("recorder", "recorder", **_state)


@contained(None)
def _on_start() -> None:
    _note("native")


def _wait_for(wanted: Target) -> bytes:
    deadline = time.monotonic() + WAIT_S
    while not (library := Exchange(session.options.spool).answer_to(wanted)):
        if time.monotonic() > deadline:
            raise Unavailable(f"after {WAIT_S:.0f} s, {_NOT_READY}")
        time.sleep(_POLL_S)
    return library


def _offer(library: bytes) -> None:
    _note("python", "the native recorder was loaded, but had not taken over yet")
    hot_path.offer(_load(library), _on_start)


def _load(library: bytes) -> ModuleType:
    """Load a private copy of the bytes that were checked.

    A mapped file that another node replaces or deletes on a shared disk would end the job with
    SIGBUS. The descriptor stays open, because the dynamic loader knows the library by its number.
    """
    try:
        descriptor = os.memfd_create(target.MODULE)
    except (AttributeError, OSError):
        descriptor, name = tempfile.mkstemp(dir=session.options.spool)
        os.unlink(name)
    with open(descriptor, "wb", closefd=False) as copy:
        copy.write(library)
    loader = machinery.ExtensionFileLoader(target.MODULE, f"/proc/self/fd/{descriptor}")
    module = util.module_from_spec(machinery.ModuleSpec(loader.name, loader, origin=loader.path))
    loader.exec_module(module)
    return module


@contextlib.contextmanager
def _falling_back() -> Iterator[None]:
    global _awaited
    try:
        yield
    except Exception as error:
        _awaited = None
        if is_from_signal_handler(error):
            raise
        is_known = isinstance(error, Unavailable)
        reason = mask(str(error) if is_known else f"the native recorder did not load: {error!r}")
        _note("python", reason)
        if session.options.recorder == "native":
            summary = f"recorded in Python, despite --recorder native: {reason}"
            session.note_gap(summary, "`commsan build` shows whether it can be built.")
            if os.environ.get("LOCAL_RANK", "0") == "0":
                with contextlib.suppress(Exception):
                    sys.stderr.write(f"commsan: warning: this job is {summary}\n")
