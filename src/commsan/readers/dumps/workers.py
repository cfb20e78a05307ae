"""Digest dumps in child processes: on every core, and where a damaged pickle can harm nothing.

One wrong byte can make the unpickler ask for 64 GiB, overflow its stack or hash for ever.
"""

import os
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from commsan.readers.dumps.digest import Dump, digest
from commsan.readers.source import Unreadable

if TYPE_CHECKING:
    from concurrent.futures import Future, ProcessPoolExecutor

Content = Path | bytes
Digested = Dump | str  # or what is wrong with the file

MAX_WORKERS = 16
_BATCH_BYTES, _BATCH_FILES = 2 << 20, 32
_SPARE_MEMORY, _MEMORY_PER_BYTE = 256 << 20, 100
_SPARE_SECONDS, _BYTES_PER_SECOND = 10, 1 << 20


class Workers:
    """Takes files one by one, and gives their outcomes in the same order."""

    def __init__(self) -> None:
        self._outcomes: list[Digested] = []
        self._batch: list[Content] = []
        self._batch_bytes = 0
        self._running: deque[tuple[list[Content], Future[list[Digested]] | None]] = deque()
        self._pool: ProcessPoolExecutor | None = None
        self._count = 1
        self._shared: dict[bytes, bytes] = {}

    def submit(self, content: Content, size: int) -> None:
        self._batch.append(content)
        self._batch_bytes += size
        if self._batch_bytes >= _BATCH_BYTES or len(self._batch) >= _BATCH_FILES:
            if sys.platform == "linux":
                self._count = min(len(os.sched_getaffinity(0)), MAX_WORKERS)
            self._dispatch()
            while len(self._running) > 2 * self._count:
                self._collect()

    def finish(self) -> list[Digested]:
        try:
            self._dispatch()
            while self._running:
                self._collect()
        finally:
            self._close()
        return self._outcomes

    def _dispatch(self) -> None:
        if self._batch:
            self._running.append((self._batch, self._start(self._batch)))
        self._batch, self._batch_bytes = [], 0

    def _start(self, batch: list[Content]) -> "Future[list[Digested]] | None":
        """Return None where no child can be had, and the batch is to be read here."""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        # Other ways to start a child would run the caller's main module again.
        if sys.platform != "linux" or multiprocessing.current_process().daemon:
            return None
        for _ in range(2):
            try:
                self._pool = self._pool or ProcessPoolExecutor(
                    self._count, multiprocessing.get_context("fork"), _prepare_child
                )
                return self._pool.submit(_digest_confined, batch)
            except (OSError, RuntimeError):
                self._close()
        return None

    def _collect(self) -> None:
        batch, future = self._running.popleft()
        for outcome in self._await(batch, future):
            if isinstance(outcome, Dump):
                self._share(outcome)
            self._outcomes.append(outcome)

    def _await(
        self, batch: list[Content], future: "Future[list[Digested]] | None", alone: bool = False
    ) -> list[Digested]:
        from concurrent.futures import BrokenExecutor

        try:
            return future.result() if future else [_digest_file(content) for content in batch]
        except BrokenExecutor:
            self._close()
            if alone:
                return ["is damaged: loading it passed the limit on time or memory"]
            return [self._await([each], self._start([each]), alone=True)[0] for each in batch]

    def _share(self, dump: Dump) -> None:
        """Keep one copy of what most ranks have in common."""
        one = self._shared.setdefault
        dump.stacks = [one(each, each) for each in dump.stacks]
        dump.calls = [one(each, each) for each in dump.calls]
        dump.groups = {
            name: (sys.intern(description), sys.intern(members))
            for name, (description, members) in dump.groups.items()
        }

    def _close(self) -> None:
        if self._pool:
            self._pool.shutdown()
            self._pool = None


def _prepare_child() -> None:
    import faulthandler
    import gc
    import resource
    import signal

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    gc.freeze()


def _digest_confined(batch: list[Content]) -> list[Digested]:
    import resource
    import signal

    outcomes = []
    for content in batch:
        with suppress(OSError, ValueError):
            size = len(content) if isinstance(content, bytes) else content.stat().st_size
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            signal.setitimer(signal.ITIMER_VIRTUAL, _SPARE_SECONDS + size / _BYTES_PER_SECOND)
            hard = resource.getrlimit(resource.RLIMIT_AS)[1]
            allowed = used + _SPARE_MEMORY + _MEMORY_PER_BYTE * size
            resource.setrlimit(resource.RLIMIT_AS, (allowed, hard))
        outcomes.append(_digest_file(content))
    return outcomes


def _digest_file(content: Content) -> Digested:
    try:
        return digest(content if isinstance(content, bytes) else content.read_bytes())
    except Unreadable as damage:
        return str(damage)
    except OSError as error:
        return f"cannot be read: {error.strerror}"
