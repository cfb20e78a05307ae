"""Has fatal signals leave a stack beside the ring, until the job sets up faulthandler itself."""

from __future__ import annotations

import faulthandler
import functools
import os
import signal
import threading
import weakref

from .. import format

_is_enabled = faulthandler.is_enabled
_descriptors: list[int] = []


class _File:
    """Only faulthandler holds one, so it is freed when the job gives faulthandler another file."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        _descriptors.append(self._descriptor)

    def fileno(self) -> int:
        return self._descriptor

    def flush(self) -> None:
        pass


_in_use: weakref.WeakValueDictionary[str, _File] = weakref.WeakValueDictionary()


def redirect(path: str) -> None:
    release()
    if not _is_enabled():
        _in_use["faults"] = file = _File(path + format.FAULT_SUFFIX)
        faulthandler.enable(file, all_threads=False)
        faulthandler.is_enabled = _is_enabled_by_job
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and not _has_native_sigterm_handler():
        _in_use["sigterm"] = file = _File(path + format.TERM_SUFFIX)
        faulthandler.register(signal.SIGTERM, file, all_threads=False, chain=True)


def release() -> None:
    """Undo what is still ours, and nothing that the job has set since."""
    if "faults" in _in_use:
        faulthandler.disable()
    if "sigterm" in _in_use:
        handler = signal.getsignal(signal.SIGTERM)
        faulthandler.unregister(signal.SIGTERM)
        # Unregistering puts back the default, even over a handler that the job has set since.
        if handler is not signal.SIG_DFL and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
    while _descriptors:
        os.close(_descriptors.pop())


@functools.wraps(_is_enabled)
def _is_enabled_by_job() -> bool:
    """Hide our use of faulthandler from a job that enables it only if it is disabled."""
    return _is_enabled() and "faults" not in _in_use


def _has_native_sigterm_handler() -> bool:
    try:
        with open("/proc/self/status") as status:
            caught = next(line.split()[1] for line in status if line.startswith("SigCgt"))
    except (OSError, StopIteration):
        return False
    return bool(int(caught, 16) >> signal.SIGTERM - 1 & 1)
