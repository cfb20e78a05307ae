"""The user's command as a child process, with all that it starts."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Mapping, Sequence

import psutil

from commsan.model.errors import InputError
from commsan.recorder import options
from commsan.supervisor.job.output import Output
from commsan.supervisor.job.signals import Signals

_POLL_S, _SIGNALS_S = 0.02, 0.5
_GRACE_S = 3.0
_KILLING_ROUNDS = 5


class JobProcess:
    """Starts the command, forwards signals to it, waits for it and can stop it."""

    def __init__(
        self, command: Sequence[str], environ: Mapping[str, str], output: Output, signals: Signals
    ) -> None:
        self.command, self.output, self.signals = command, output, signals
        self._mark = environ.get(options.VARIABLE)
        self._stopping = threading.Lock()
        self._output_at_stop: bytes | None = None
        try:
            # Launchers pass descriptors down, as MPI's PMI_FD.
            self._process = subprocess.Popen(
                command,
                env=environ,
                stdout=output.ends.get(1),
                stderr=output.ends.get(2),
                close_fds=False,
            )
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise InputError(f"cannot run {command[0]}: {reason}") from None
        finally:
            output.release_ends()
        self._missed = set(signals.so_far)  # these came before the job had started
        signals.pass_to(self._deliver)

    @property
    def was_stopped(self) -> bool:
        return self._output_at_stop is not None

    def wait(self) -> int:
        """Return the status as a shell would, once the job's output has all been passed on."""
        # Only this thread runs signal handlers, and a signal does not always end a blocking wait.
        waiter = threading.Thread(target=self._process.wait, daemon=True)
        waiter.start()
        while (status := self._process.returncode) is None:
            waiter.join(_SIGNALS_S)
        with self._stopping:  # wait for a stop() in progress to end every process
            endings = self.signals.endings
        while not self.output.is_drained() and self.signals.endings == endings:
            time.sleep(_POLL_S)
        return 128 - status if status < 0 else status

    def evidence(self) -> bytes:
        """Return its output, without what it printed once we began to stop it."""
        return self.output.kept() if self._output_at_stop is None else self._output_at_stop

    def processes(self) -> list[psutil.Process]:
        """Return the command and its descendants."""
        with contextlib.suppress(psutil.Error):
            if self._process.returncode is None:
                root = psutil.Process(self._process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def stop(self, delay_s: float = 0.0) -> None:
        """End the command and all that it started. A launcher first gets to end its ranks.

        A job that ends during the delay counts as stopped, since other nodes are stopping too.
        """
        with self._stopping:
            if not (tree := self.processes()):
                return
            self._output_at_stop = self.output.kept()
            time.sleep(delay_s)
            tree = [*tree, *self.processes()]
            _signal_and_wait(tree[:1], signal.SIGTERM)
            for number in (signal.SIGTERM, *[signal.SIGKILL] * _KILLING_ROUNDS):
                if not (tree := _with_descendants([*tree, *self._orphans()])):
                    break
                _signal_and_wait(tree, number)

    def kill(self) -> None:
        """End all of it at once, so that no process gets to tell of another's end."""
        with self._stopping:
            self._output_at_stop = self.output.kept()
            tree = self.processes()
            for _ in range(_KILLING_ROUNDS):
                if not (tree := _with_descendants([*tree, *self._orphans()])):
                    break
                _signal(tree, signal.SIGSTOP)
                _signal_and_wait(tree, signal.SIGKILL)

    def stop_ranks(self, pids: Iterable[int]) -> None:
        """End only these, and leave it to the launcher to start them again."""
        wanted = set(pids)
        ranks = _with_descendants(each for each in self.processes() if each.pid in wanted)
        for number in (signal.SIGTERM, signal.SIGKILL):
            _signal_and_wait(ranks, number)

    def _orphans(self) -> list[psutil.Process]:
        """Find those whose parents have gone, by the variable that only this job was given."""
        found = []
        for process in psutil.process_iter() if self._mark else ():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(options.VARIABLE) == self._mark:
                    found.append(process)
        return found

    def _deliver(self, number: int) -> None:
        """Ctrl-C and a scheduler reach the job by themselves, and it must not get them twice."""
        with contextlib.suppress(OSError):
            went_to_group = self.output.went_to_group(number) and number not in self._missed
            self._missed.discard(number)
            is_running = self._process.returncode is None
            if is_running and not (went_to_group and os.getpgid(self._process.pid) == os.getpgrp()):
                os.kill(self._process.pid, number)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _with_descendants(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    found: dict[int, psutil.Process] = {}
    for process in processes:
        if process.pid not in found and is_alive(process):
            found[process.pid] = process
            with contextlib.suppress(psutil.Error):
                found.update({child.pid: child for child in process.children(recursive=True)})
    return list(found.values())


def _signal(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _signal_and_wait(processes: Sequence[psutil.Process], number: int) -> None:
    _signal(processes, number)
    # psutil.wait_procs would reap the command, whose exit status Popen then reports as 0.
    deadline = time.monotonic() + _GRACE_S
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
