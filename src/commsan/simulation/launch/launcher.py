"""Starts a plan's ranks and watches them as torchrun does, for one attempt."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

from ..ending import end_with_gap
from . import capacity, messages, output
from .plan import TEMPLATE_VARIABLE, Plan, Share

_POLL_S = 0.1
_CATCHING_UP_S = 10.0  # how long a failure waits for a template that is still importing
_SETTLING_S = 1.0
_GRACE_S = 30.0  # torchrun's, from its first signal until SIGKILL
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PYTHON = re.compile(r"python[\d.t]*")
_IGNORES_US = re.compile(
    r"-[a-zA-Z]*[EIS][a-zA-Z]*"
)  # such a Python loads no sitecustomize of ours


class Failure(NamedTuple):
    rank: int
    pid: int
    status: int  # negative for a signal


class Outcome(NamedTuple):
    failures: list[Failure]  # the first first, and none that came of our own signals
    signal: int = 0  # the one that ended the launch


def launch(plan: Plan) -> Outcome:
    try:
        capacity.check_limits(plan.size)
        return _launch(plan)
    except capacity.DoesNotFit as error:
        end_with_gap(*error.args)
    except Exception as error:  # it would otherwise pass for an error of the job's
        end_with_gap(f"the ranks could not be started: {type(error).__name__}: {error}")


def _launch(plan: Plan) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="commsan-ranks-") as folder:
        listener = _listen(plan.port)
        has_torch = find_spec("torch") is not None
        plan = plan._replace(port=listener.getsockname()[1], has_store=has_torch, folder=folder)
        launcher = _Launcher(plan, listener)
        with listener, launcher.taking_signals():
            try:
                launcher.start()
                outcome = launcher.watch()
            finally:
                launcher.stop(signal.SIGKILL)
        output.show_failures(plan, [failure.rank for failure in outcome.failures])
        return outcome


def python_of(command: list[str]) -> str | None:
    """Return the interpreter, if the command is a Python or a script that names one."""
    path = shutil.which(command[0])
    if path is None or any(map(_IGNORES_US.fullmatch, command[1:2])):
        return None
    if _PYTHON.fullmatch(os.path.basename(path)):
        return path
    line = _first_line(path)
    words = line[2:].split() if line.startswith("#!") else []
    is_python = bool(words) and _PYTHON.fullmatch(os.path.basename(words[-1]))
    return shutil.which(words[-1]) if is_python else None


def _first_line(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.readline(256))
    return ""


def _listen(port: int) -> socket.socket:
    """Keep the job's own port if possible, since its script may name it too."""
    try:
        return socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
    except (OSError, OverflowError):
        return socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)


def shares_of(size: int) -> list[list[int]]:
    """Divide the ranks between two Pythons, whose sets and addresses differ as real ranks' do.

    By the parity of a rank's bits, so that a group has ranks of both at any stride of a mesh.
    """
    shares = [[rank for rank in range(size) if bin(rank).count("1") % 2 == odd] for odd in (0, 1)]
    return list(filter(None, shares))


class _Child:
    """A process of the launcher's own: a template, or a rank that needs none."""

    def __init__(
        self, process: subprocess.Popen[bytes], ranks: list[int], channel: Connection | None
    ) -> None:
        self.process, self.channel = process, channel
        self.unfinished = set(ranks)
        self.is_forking = self.is_waiting = False


class _Launcher:
    def __init__(self, plan: Plan, listener: socket.socket) -> None:
        self._plan, self._listener = plan, listener
        self._store: Any = None
        self._children: list[_Child] = []
        self._pids: dict[int, int] = {}  # of the ranks that templates have forked, while they run
        self._failures: list[Failure] = []
        self._has_begun = False
        self._received = self._sent = 0  # signals

    @contextlib.contextmanager
    def taking_signals(self) -> Iterator[None]:
        def take(number: int, _: object) -> None:
            self._received = self._received or number

        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, take) for number in _SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def start(self) -> None:
        plan = self._plan
        if python_of(plan.command) and (plan.size > 2 or plan.may_start_own_ranks):
            for ranks in shares_of(plan.size):
                self._start_template(ranks)
            if plan.has_store:
                import torch.distributed  # noqa: F401  While the templates do the same.
        else:
            capacity.check_memory(plan.size, capacity.UNSHARED)
            for rank in range(plan.size):
                self._start_rank(rank)
            self._begin()

    def watch(self) -> Outcome:
        deadline = None
        while self._children:
            self._take_news()
            if deadline is None and (self._failures or self._received):
                self._let_others_start()
                deadline = time.monotonic() + _GRACE_S
                self.stop(self._received or signal.SIGTERM)
            elif deadline is not None and time.monotonic() > deadline:
                self.stop(signal.SIGKILL)
        return Outcome(self._failures, self._received)

    def _let_others_start(self) -> None:
        """Or an error that every rank makes at its start would be put down to one template's."""
        deadline = time.monotonic() + _CATCHING_UP_S
        until = 0.0
        while self._has_begun and self._children and not self._received:
            if any(c.channel and c.unfinished - self._pids.keys() for c in self._children):
                until = min(time.monotonic() + _SETTLING_S, deadline)
            if time.monotonic() >= until:
                return
            self._take_news()

    def stop(self, number: int) -> None:
        """A template that has forked is spared, as it tells how its ranks end."""
        self._sent = number
        unforked = [child.process.pid for child in self._children if not child.is_forking]
        for pid in (*self._pids.values(), *unforked):
            _signal_group(pid, number)

    def _environment(self) -> dict[str, str]:
        own = self._plan.own_variables(0)
        inherited = {name: value for name, value in os.environ.items() if name not in own}
        if self._plan.is_virtual and "CUDA_VISIBLE_DEVICES" in os.environ:
            inherited["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
        loopback = "lo" if sys.platform == "linux" else "lo0"
        return {
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
            "PYTHONUNBUFFERED": "1",
            **inherited,
            **self._plan.common_variables(),
            "GLOO_SOCKET_IFNAME": loopback,
        }

    def _start_template(self, ranks: list[int]) -> None:
        ours, theirs = Pipe()
        with theirs:
            share = Share(self._plan, ranks, theirs.fileno())
            process = subprocess.Popen(
                self._plan.command,
                env={**self._environment(), TEMPLATE_VARIABLE: share.encode()},
                pass_fds=[share.channel],
                start_new_session=True,
            )
        self._children.append(_Child(process, ranks, ours))

    def _start_rank(self, rank: int) -> None:
        plan = self._plan
        with output.streams_of(plan, rank) as (stdout, stderr):
            process = subprocess.Popen(
                plan.words_of(rank, plan.command),
                env={**self._environment(), **plan.own_variables(rank)},
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self._children.append(_Child(process, [rank], None))

    def _begin(self) -> None:
        """Now it is certain that the ranks are ours to start."""
        self._has_begun = True
        output.announce(self._plan)
        if not self._plan.has_store:
            self._listener.close()
            return
        from torch.distributed import TCPStore

        address, descriptor = ("127.0.0.1", self._plan.port), self._listener.detach()
        settings = {"is_master": True, "wait_for_workers": False, "master_listen_fd": descriptor}
        try:
            self._store = TCPStore(*address, **settings)
        except NotImplementedError:  # in torch 2.7, only the older server takes a bound socket
            self._store = TCPStore(*address, **settings, use_libuv=False)

    def _take_news(self) -> None:
        wait([child.channel for child in self._children if child.channel], _POLL_S)
        for child in list(self._children):
            status = child.process.poll()
            try:
                while child.channel and child.channel.poll():
                    self._take(child, *child.channel.recv())
            except (EOFError, OSError):
                child.channel = None
            if status is not None:
                self._children.remove(child)
                self._note_exit(child, status)
        self._release_waiting()

    def _take(self, child: _Child, kind: str, *values: int) -> None:
        if kind == messages.STARTED:
            rank, self._pids[rank] = values
            if self._sent:
                _signal_group(self._pids[rank], self._sent)
        elif kind == messages.ENDED:
            rank, status = values
            child.unfinished.remove(rank)
            self._note_end(rank, self._pids.pop(rank), status)
        elif kind == messages.UNDECIDED:
            child.is_waiting = True
        elif kind == messages.ALONE:
            self._listener.close()
            for other in [each for each in self._children if each is not child]:
                other.unfinished.clear()
                _signal_group(other.process.pid, signal.SIGKILL)
            _answer(child)
        else:
            if not self._has_begun:
                capacity.check_memory(self._plan.size, capacity.Footprint(*values))
                self._begin()
            child.is_forking = True
            _answer(child)

    def _release_waiting(self) -> None:
        """The first template goes ahead alone, until it shows whether the script is a rank."""
        is_first_ahead = not self._has_begun and any(0 in c.unfinished for c in self._children)
        for child in self._children:
            if child.is_waiting and not is_first_ahead:
                child.is_waiting = False
                _answer(child)

    def _note_exit(self, child: _Child, status: int) -> None:
        """A template that ends before it forks has ended as each of its ranks would have."""
        if child.unfinished:
            self._note_end(min(child.unfinished), child.process.pid, status)
        for rank in child.unfinished & self._pids.keys():
            _signal_group(self._pids.pop(rank), signal.SIGKILL)

    def _note_end(self, rank: int, pid: int, status: int) -> None:
        if status and not self._sent:
            self._failures.append(Failure(rank, pid, status))


def _answer(child: _Child) -> None:
    if child.channel:
        with contextlib.suppress(OSError):
            child.channel.send(None)


def _signal_group(pid: int, number: int) -> None:
    try:
        os.killpg(pid, number)
    except OSError:
        with contextlib.suppress(OSError):
            os.kill(pid, number)  # it has only just been forked, and has no group of its own yet
