"""`--protect`: sends go out from a private copy, and a dropped handle no longer cancels one."""

from __future__ import annotations

import threading
from typing import Any

from torch.distributed import Work

from ..session import PROTECT_THREAD, session

_FLUSH_S = 10
_THREAD_LIMIT = 256

_retained_bytes = 0
_wait_threads: list[threading.Thread] = []


class SendCopy:
    """A private copy of a send's tensors, kept until the send has finished."""

    def __init__(self, originals: list[Any], size: int) -> None:
        self.copies = [tensor.detach().clone() for tensor in originals]
        # The handle would have kept these alive, so the job may still drop its own references.
        self._originals = originals
        self._size = size
        self._boxed: Any = None

    def hold_work(self, work: Any) -> None:
        """Hold the C++ handle only, so that it is still seen if the job drops the Python one."""
        self._boxed = work.boxed()

    def release(self) -> None:
        global _retained_bytes
        _retained_bytes -= self._size
        self.copies, self._originals, self._boxed, self._size = [], [], None, 0

    def wait_in_background(self) -> None:
        """Wait for a send whose handle was dropped. On Gloo, only a wait tells when it is done."""
        self._originals = []
        if not all(copy.is_cpu for copy in self.copies):
            self.release()  # NCCL finishes a send whatever becomes of its handle
            return
        thread = threading.Thread(target=self._wait, name=PROTECT_THREAD, daemon=True)
        _wait_threads[:] = [*(other for other in _wait_threads if other.is_alive()), thread]
        thread.start()

    def _wait(self) -> None:
        try:
            Work.unbox(self._boxed).wait()
        except RuntimeError:
            pass  # the receiver reports what went wrong
        finally:
            self.release()


def copy_for_send(tensors: list[Any]) -> SendCopy | None:
    """Return None past the cap: the send then goes out as the job made it."""
    global _retained_bytes
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    too_many_threads = sum(thread.is_alive() for thread in _wait_threads) >= _THREAD_LIMIT
    if _retained_bytes + size > session.options.protect_bytes or too_many_threads:
        return None
    _retained_bytes += size
    return SendCopy(tensors, size)


def flush() -> None:
    """Let dropped sends finish before their connections close."""
    for thread in _wait_threads:
        thread.join(_FLUSH_S)
        if thread.is_alive():
            break
    _wait_threads.clear()
