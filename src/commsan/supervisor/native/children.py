"""Runs the steps of a build as processes that give way to the job, and end when we do."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from commsan.recorder.native.target import Unavailable
from commsan.supervisor.native.memory import spare_bytes

_POLL_S = 0.1
_NICENESS = 10
_MARGIN_BYTES = 512 << 20
# Where memory runs out all the same, the kernel is to end this process and not a rank.
_FIRST_TO_GO = '{ echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null; ulimit -c 0; exec "$@"'


class Interrupted(Unavailable):
    """A step was cut short from outside, which says nothing about the next try."""


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def last_words(self) -> str:
        if self.status < 0:
            return signal.strsignal(-self.status) or f"signal {-self.status}"
        return self.stderr.strip().rpartition("\n")[2] or f"status {self.status}"


class Children:
    """Runs one command at a time, with its files in `folder`, until `stop` is set."""

    def __init__(self, folder: Path, stop: threading.Event, is_urgent: bool) -> None:
        self.folder, self.stop, self._is_urgent = folder, stop, is_urgent

    def run(
        self, what: str, command: Sequence[str], environ: Mapping[str, str], limit_s: float
    ) -> Finished:
        with (
            tempfile.TemporaryFile("w+", errors="replace", dir=self.folder) as stdout,
            tempfile.TemporaryFile("w+", errors="replace", dir=self.folder) as stderr,
            subprocess.Popen(
                ["/bin/sh", "-c", _FIRST_TO_GO, "sh", *command],
                env={**environ, "TMPDIR": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            ) as process,
        ):
            try:
                self._wait(what, process, limit_s)
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
            stdout.seek(0)
            stderr.seek(0)
            return Finished(process.returncode, stdout.read(), stderr.read())

    def _wait(self, what: str, process: subprocess.Popen[bytes], limit_s: float) -> None:
        if not self._is_urgent:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PGRP, process.pid, _NICENESS)
        deadline = time.monotonic() + limit_s
        while process.poll() is None:
            if self.stop.wait(_POLL_S):
                raise Interrupted(f"{what} was stopped")
            # Kubernetes ends a whole container that reaches its limit.
            if not self._is_urgent and spare_bytes() < _MARGIN_BYTES:
                raise Interrupted(f"{what} was stopped, to leave the job its memory")
            if time.monotonic() > deadline:
                raise Unavailable(f"{what} did not end in {limit_s:.0f} s")
        if -process.returncode in (signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            raise Interrupted(f"{what} was ended by {signal.Signals(-process.returncode).name}")
