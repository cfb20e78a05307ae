"""A Python that runs the job's imports once, and then forks its share of the ranks.

It forks when the script's opening imports are done, or earlier if going on would make the ranks
share something: when a rank's number is read, or before one of the `triggers`. So the job's own
work is done by each rank, and only the imports are common.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import gc
import os
import signal
import sys
import warnings
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, NoReturn

from ..ending import end_with_gap
from . import capacity, leaving, messages, output, script, triggers
from .inheritance import Inheritance
from .plan import Share
from .preload import MANY_RANKS, preload

_SPAWNS = r"\b(spawn|start_processes|notebook_launcher)\("
_MAY_SPAWN = rf"{_SPAWNS}|\bProcess\("
_SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")

current: Template | None = None


def start(share: Share) -> None:
    global current
    current = Template(share)


class Template:
    def __init__(self, share: Share) -> None:
        self._plan, self._ranks = share.plan, share.ranks
        os.set_inheritable(share.channel, False)
        self._channel = Connection(share.channel)
        self._own_names = set(self._plan.own_variables(0))
        self._has_own_arguments = self._plan.words_of(0, sys.argv) != sys.argv
        self._inheritance = Inheritance()
        self._main: FrameType | None = None
        self._outline = script.Outline(None, [])
        self._is_over = self._is_preloading = False
        self._teardown: leaving.Teardown | None = None
        self._is_undecided = False  # whether the script is a rank, or will start the ranks itself
        self._always = triggers.Triggers(triggers.THREADS, self._before_thread)
        self._groups = triggers.Triggers(triggers.GROUPS, self._fork)
        self._own_values = triggers.Triggers(triggers.OWN_VALUES, self._after_imports)
        self._always.turn(True)
        self._hooks: list[tuple[Any, str, Any, Any]] = []
        self._hook(builtins, "__import__", self._import)
        self._hook(sys, "excepthook", self._on_exception)
        self._hook(BaseProcess, "start", self._start_process)
        self._hook(type(os.environ), "__getitem__", self._use_variable)
        self._hook(type(os.environ), "__setitem__", self._use_variable)
        self._hook(type(os.environ), "__iter__", self._list_variables)
        atexit.register(self._at_exit)

    def after_torch(self) -> None:
        if not self._is_over:
            self._inheritance.note_torch()
            self._groups.turn(True)

    def _hook(self, owner: Any, name: str, hook: Any) -> None:
        original = getattr(owner, name)

        def hooked(*args: Any, **kwargs: Any) -> Any:
            try:
                if self._is_over:
                    return original(*args, **kwargs)
                return hook(original, *args, **kwargs)
            except BaseException as error:
                _leave_out_own_frames(error)
                raise

        self._hooks.append((owner, name, original, hooked))
        setattr(owner, name, hooked)

    def _unhook(self) -> None:
        self._is_over = True
        for each in (self._always, self._groups, self._own_values):
            each.turn(False)
        for owner, name, original, hooked in self._hooks:
            if getattr(owner, name) is hooked:
                setattr(owner, name, original)

    def _import(self, original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        caller: FrameType | None = sys._getframe()
        while caller and not (args and caller.f_globals is args[0]):  # others wrap it too
            caller = caller.f_back
        if caller is None:
            return original(name, *args, **kwargs)
        if self._main is None and caller.f_globals is vars(sys.modules["__main__"]):
            self._begin_script(caller)
        is_jobs = caller is self._main or script.is_jobs(caller.f_code.co_filename)
        was_on = self._own_values.is_on
        self._own_values.turn(False)
        try:
            return original(name, *args, **kwargs)
        finally:
            last = self._outline.last_opening
            is_last = last and caller is self._main and caller.f_lineno >= last.line
            if last and is_last and last.module.lstrip(".") == name:
                self._after_imports()
            is_watched = not (self._is_over or self._is_undecided or self._is_preloading)
            self._own_values.turn(is_watched and (is_jobs or was_on))

    def _begin_script(self, frame: FrameType) -> None:
        while frame.f_back and frame.f_back.f_globals is frame.f_globals:
            frame = frame.f_back
        self._main = frame
        self._own_values.turn(False)
        self._outline = script.outline(script.source_of(frame.f_code.co_filename))
        if self._has_own_arguments or self._outline.last_opening is None:
            self._after_imports()

    def _after_imports(self) -> None:
        if self._is_over or self._is_undecided:
            return
        self._own_values.turn(False)
        if not (self._plan.may_start_own_ranks and script.mentions(_MAY_SPAWN)):
            self._fork()
            return
        self._is_undecided = True
        os.environ["LOCAL_WORLD_SIZE"] = str(self._plan.size)  # which is the number of GPUs
        if 0 not in self._ranks:
            self._ask(messages.UNDECIDED)

    def _use_variable(self, original: Any, environ: Any, name: str, *value: str) -> Any:
        is_telling = name in self._own_names or (
            self._is_undecided and name in _SIZES and not value
        )
        if is_telling and environ is os.environ and not _is_read_by_us_or_torchs_import():
            self._fork()
        return original(environ, name, *value)

    def _list_variables(self, original: Any, environ: Any) -> Any:
        if self._own_values.is_on:
            self._after_imports()
        return original(environ)

    def _on_exception(self, original: Any, *args: Any) -> None:
        """Every rank would have raised it, and each has to record that."""
        if "torch" in sys.modules and not self._is_undecided:
            self._is_preloading = True
            self._fork()
        original(*args)

    def _before_thread(self) -> None:
        self._after_imports()
        if self._is_undecided and not self._is_over:
            self._run_alone() if script.mentions(_SPAWNS) else self._fork()

    def _start_process(self, original: Any, process: Any) -> Any:
        self._after_imports()
        target = getattr(process, "_target", None) or type(process).run
        file = getattr(getattr(target, "__code__", None), "co_filename", "")
        is_rank = file.endswith("torch/multiprocessing/spawn.py") or (file and script.is_jobs(file))
        if not self._is_over:
            self._run_alone() if is_rank else self._before_thread()
        return original(process)

    def _run_alone(self) -> None:
        self._unhook()
        self._ask(messages.ALONE)
        self._channel.close()
        for name, value in self._plan.common_variables().items():
            is_kept = name in ("LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
            if os.environ.get(name) == value and not is_kept:
                del os.environ[name]

    def _ask(self, *message: Any) -> None:
        try:
            self._channel.send(message)
            self._channel.recv()
        except (EOFError, OSError):
            os._exit(1)  # the launcher has gone

    def _fork(self) -> None:
        """Return in each rank, and never in the template."""
        self._own_values.turn(False)
        if not self._is_preloading and not self._is_over:
            self._is_preloading = True
            preload(len(self._ranks), self._outline.imports, lambda: self._is_over)
        if self._is_over:
            return
        self._unhook()
        self._ask(messages.READY, *capacity.footprint(templates=2))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self._inheritance.before_fork()
        self._teardown = leaving.Teardown(is_quick=len(self._ranks) >= MANY_RANKS)
        gc.freeze()  # or each rank's collections would write to every object that it inherits
        # The launcher may signal a rank at once, and must not reach this process's own handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ranks = {}
        for rank in self._ranks:
            if not (pid := self._fork_one(rank)):
                self._become(rank)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                return
            ranks[pid] = rank
            self._tell(messages.STARTED, rank, pid)
        self._wait_for(ranks)

    def _fork_one(self, rank: int) -> int:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # of an allocator's own thread
                return os.fork()
        except OSError as error:
            end_with_gap(f"rank {rank} cannot be started: {error.strerror}", "Try fewer ranks.")

    def _become(self, rank: int) -> None:
        os.setsid()
        self._channel.close()
        self._inheritance.take_over()
        if self._is_undecided:
            os.environ["LOCAL_WORLD_SIZE"] = str(self._plan.per_node)
        os.environ.update(self._plan.own_variables(rank))
        sys.argv[:] = self._plan.words_of(rank, sys.argv)
        with output.streams_of(self._plan, rank) as streams:
            for target, stream in enumerate(streams, 1):
                os.dup2(stream, target)
        if hasattr(sys, "_commsan_recorder"):
            from ...recorder.install import open_if_rank

            open_if_rank()

    def _wait_for(self, ranks: dict[int, int]) -> NoReturn:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        while ranks:
            pid, status = os.wait()
            if pid in ranks:
                self._tell(messages.ENDED, ranks.pop(pid), os.waitstatus_to_exitcode(status))
        os._exit(0)

    def _tell(self, *message: Any) -> None:
        with contextlib.suppress(OSError):  # as under torchrun, ranks outlive a killed launcher
            self._channel.send(message)

    def _at_exit(self) -> None:
        if self._teardown:
            self._teardown.begin()


def _leave_out_own_frames(error: BaseException) -> None:
    """An import that fails is to look as it would without this file."""
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    error.__traceback__ = traceback


def _is_read_by_us_or_torchs_import() -> bool:
    frame: FrameType | None = sys._getframe(3)
    while frame and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__", "").startswith("_commsan."):
        return True
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return bool(frame and frame.f_globals.get("__name__", "").partition(".")[0] == "torch")
