"""pytest's connection to the daemon: one JSON question and one answer for each phase of a test."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from commsan.model.suppression import Suppression
from commsan.recorder.native import exchange
from commsan.recorder.nccl.setup import PluginSetup
from commsan.recorder.options import Recorder

INTERRUPT = signal.SIGVTALRM  # which neither tests nor their timeouts use
BUSY_FILE = "busy"  # in the spool, while the daemon has something to say

_ANSWER_S = 180.0
_LEAVING_S = 15.0
_START = "import sys; sys.path[:] = sys.argv[3:]; import commsan.testing.daemon as d; d.main()"


class Settings(msgspec.Struct):
    out: str
    stall_limit_s: float | None
    suppressions: tuple[Suppression, ...]
    recorder: Recorder = "auto"
    nccl: PluginSetup = msgspec.field(default_factory=PluginSetup)
    is_dry_run: bool = False
    may_interrupt: bool = False
    spool: str = ""
    pytest_pid: int = 0


class Question(msgspec.Struct):
    test: str
    is_last: bool


class Answer(msgspec.Struct):
    text: str
    has_error: bool


def files_of_ranks(spool: Path) -> list[Path]:
    return [path for path in spool.iterdir() if path.name not in (BUSY_FILE, exchange.FOLDER)]


class DaemonClient:
    """Starts the daemon, and asks it after each phase of a test what it has found.

    The daemon is a detached process, because tests fork and check for leaked threads and children.
    """

    def __init__(self, settings: Settings) -> None:
        self.spool = tempfile.mkdtemp(prefix="commsan-spool-")
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_ANSWER_S)
        self._answers = self._socket.makefile("rb")
        self._is_lost, self._unanswered = False, 0
        settings.spool, settings.pytest_pid = self.spool, os.getpid()
        words = [sys.executable, "-c", _START, str(theirs.fileno())]
        words += [msgspec.json.encode(settings).decode(), *sys.path]
        with theirs:
            started = subprocess.run(
                ["/bin/sh", "-c", '"$@" >/dev/null & echo $!', "sh", *words],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                check=True,
            )
        self._pid = int(started.stdout)

    def ask(self, test: str, is_last: bool) -> Answer | None:
        """Return None where no rank ran, which costs only the listing of an empty folder."""
        with contextlib.suppress(OSError):  # a test may have faked the file system
            if set(os.listdir(self.spool)) <= {exchange.FOLDER}:
                return None
        if self._is_lost:
            return None
        try:
            self._socket.sendall(msgspec.json.encode(Question(test, is_last)) + b"\n")
            self._unanswered += 1
            while self._unanswered:  # a test's timeout may have cut an earlier wait short
                line = self._answers.readline()
                self._unanswered -= 1
            return msgspec.json.decode(line, type=Answer | None)
        except (OSError, msgspec.DecodeError) as error:
            # Passing in silence would claim that the remaining tests had been checked.
            self._is_lost = True
            return Answer(
                f"commsan's supervisor is lost ({error}): no more tests are checked", True
            )

    def close(self) -> None:
        """Return once the daemon has ended, which closes its end of the connection."""
        self._socket.settimeout(_LEAVING_S)
        with contextlib.suppress(OSError):
            try:
                self._socket.shutdown(socket.SHUT_WR)  # forked children hold it open too
                while self._socket.recv(1 << 16):
                    pass
            except TimeoutError:
                os.kill(self._pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, 0)  # a container's first process inherits orphans
        shutil.rmtree(self.spool, ignore_errors=True)
        self._answers.close()
        self._socket.close()
