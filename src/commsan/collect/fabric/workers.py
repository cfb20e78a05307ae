"""Subprocesses with deadlines. All that can hang or crash runs in one."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import IO, Any

from msgspec import Struct

from commsan.model.errors import InputError
from commsan.model.probe import ProbeFailure

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from commsan.collect.fabric.forkserver import main; main(int(sys.argv[1]))"
)
_IMPORT_S = 300  # from a cold network file system, torch takes minutes
_POLL_S = 0.5
_LOG_TAIL = 1 << 16
_NOISE = re.compile(r"^(frame #|Exception raised from|C\+\+ CapturedTraceback|#\d+ )")
_SOURCE_FOLDER = re.compile(r"(?<![\w/.])/\S*/(?=\w+\.(cc|cpp|h):\d)")
_LOGGED_ERROR = re.compile(r"NCCL WARN .*|Fatal Python error: .*|what\(\): .*|ERROR .*")


class Doing(Struct, frozen=True):
    """Yielded by a task, so that a failure can say what was under way."""

    what: str


class Result(Struct, frozen=True):
    """What a task yielded, and why it stopped early, if it did."""

    items: list[Any]
    failure: ProbeFailure | None = None


@contextlib.contextmanager
def fork_server() -> Iterator[Callable[[], "Worker"]]:
    """Yield a maker of workers. Raises `InputError` where torch cannot be imported."""
    ours, theirs = socket.socketpair()
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(ours)
        log = cleanup.enter_context(tempfile.TemporaryFile())
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-Xfaulthandler", "-c", _START, str(theirs.fileno()), *sys.path],
                env={"NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": "1", **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        cleanup.callback(_end, process)
        ours.settimeout(_IMPORT_S)
        try:
            ready = ours.recv(1)
        except TimeoutError:
            raise InputError(f"{sys.executable}: `import torch` took over {_IMPORT_S} s") from None
        if not ready:
            reason = _read(log).strip().rpartition("\n")[2] or "the interpreter died"
            raise InputError(
                f"{sys.executable}: cannot import torch ({reason}); "
                "install commsan in the job's own environment"
            )

        def new_worker() -> Worker:
            worker = Worker(ours, cleanup.enter_context(tempfile.TemporaryFile()))
            cleanup.callback(worker.stop)
            return worker

        yield new_worker


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)


class Worker:
    """A subprocess that runs tasks and keeps state between them. A failed one is replaced."""

    def __init__(self, requests: socket.socket, log: IO[bytes]) -> None:
        self._requests = requests
        self._log = log
        self._connection: Connection | None = None
        self._pid: int | None = None

    def run(
        self,
        task: str,
        *arguments: object,
        timeout_s: float,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> Result:
        """Run "module.function" of `commsan.collect.fabric.tasks`, and return what it yields."""
        deadline = time.monotonic() + timeout_s
        logged = os.fstat(self._log.fileno()).st_size
        items: list[Any] = []
        doing = ""
        try:
            connection = self._connection or self._fork()
            connection.send((task, arguments))
            while True:
                if connection.poll(_POLL_S):
                    kind, value = self._receive(connection)
                    if kind == "done":
                        self._forward(logged)
                        return Result(items)
                    if kind == "error":
                        failure = ProbeFailure("error", doing, _brief(value))
                        break
                    if isinstance(value, Doing):
                        doing = value.what
                    elif kind == "item":
                        items.append(value)
                elif time.monotonic() > deadline:
                    failure = ProbeFailure("timeout", doing, self._logged_error(logged))
                    break
                elif cancelled():
                    failure = ProbeFailure("cancelled", doing, self._logged_error(logged))
                    break
        except (EOFError, OSError):
            failure = ProbeFailure("crash", doing, self._logged_error(logged))
        self.stop()
        self._forward(logged)
        return Result(items, failure)

    def stop(self) -> None:
        if self._pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        if self._connection is not None:
            self._connection.close()
        self._pid = self._connection = None

    def _fork(self) -> Connection:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._requests, [b"!"], [theirs.fileno(), self._log.fileno()])
            self._connection = Connection(ours.detach())
        return self._connection

    def _receive(self, connection: Connection) -> tuple[str, Any]:
        if self._pid is None:
            self._pid = connection.recv()
            return "started", None
        message: tuple[str, Any] = connection.recv()
        return message

    def _logged_error(self, start: int) -> str:
        found = _LOGGED_ERROR.search(_read(self._log, start))
        return _brief(found[0]) if found else ""

    def _forward(self, start: int) -> None:
        """Stdout is for the report alone, but whoever asked for NCCL's log should get it."""
        if os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE"):
            sys.stderr.write(_read(self._log, start, most=1 << 30))


def _read(log: IO[bytes], start: int = 0, most: int = _LOG_TAIL) -> str:
    end = os.fstat(log.fileno()).st_size
    start = max(start, end - most)
    return os.pread(log.fileno(), end - start, start).decode(errors="replace")


def _brief(text: str) -> str:
    """Keep one line's worth: NCCL's own last error if it is there, and no C++ stack."""
    text = text.partition("Last error:\n")[2].strip() or text
    lines = (line.strip() for line in text.splitlines() if not _NOISE.match(line))
    return _SOURCE_FOLDER.sub("", " ".join(filter(None, lines)))[:400]
