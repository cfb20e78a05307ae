"""Runs a command under the sanitizer, so that nothing that goes wrong here harms the command."""

import contextlib
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from commsan.knowledge.masking import masked
from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.model.report import Report
from commsan.readers.recording import stored
from commsan.recorder import flight_recorder, options
from commsan.recorder.flight_recorder import FlightRecorderConfig
from commsan.supervisor.job.output import Output
from commsan.supervisor.job.process import JobProcess
from commsan.supervisor.job.signals import ENDING, Signals
from commsan.supervisor.native.requests import serving_builds
from commsan.supervisor.nodes.joining import new_node_name
from commsan.supervisor.notifier import HOOK_DEADLINE_S, Notifier
from commsan.supervisor.options import RunOptions
from commsan.supervisor.report_files import not_written, prepare_formats

if TYPE_CHECKING:
    from commsan.supervisor.nodes.node import Node
    from commsan.supervisor.ranks.spool import Spool

LAST_BEAT_S = 20.0
_CONCLUSION_S = 100.0
_HURRIED_S = 2.0
_LAST_SIGNALS_S = 1.0


def supervise(
    command: Sequence[str],
    run: RunOptions,
    recording: options.Options,
    flight: FlightRecorderConfig,
) -> Report:
    """The report's `job_status` is 0 where it was we who ended the job, for the error it names."""
    say, name, environ = Notifier(run).say, new_node_name(), dict(os.environ)
    for conflict in flight_recorder.export_choices(flight, environ):
        say(f"warning: {conflict}")
    if run.nccl.notice:
        say(run.nccl.notice)
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    signals = Signals()
    with signals.caught(), contextlib.ExitStack() as cleanup:
        try:
            folder = _make_spool()
        except OSError as error:
            if run.prepare:  # without that, a dry run would be a real one
                raise InputError(f"cannot make a temporary folder: {error.strerror}") from None
            gap = Gap(summary=f"nothing was recorded: no temporary folder ({error.strerror})")
            say(gap.summary)
            say(not_written(run.out))
            status = JobProcess(command, environ, Output(None), signals).wait()
            return Report(command="run", gaps=(gap,), job_status=status)
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        dumps = run.out.absolute() / stored.FLIGHT_FOLDER / f"{name}{stored.NODE_SUFFIX}"
        recording = recording._replace(spool=str(folder), flight_prefix=str(dumps / "rank_"))
        recording.export(environ)
        run.nccl.export(environ, str(folder))
        cleanup.enter_context(serving_builds(folder, run.recorder))
        if run.dry_run:
            run.dry_run.begin(folder, dumps)
        if run.prepare:
            command = run.prepare(command, environ, folder)
        output = cleanup.enter_context(contextlib.closing(Output(folder, run.erase)))
        job = JobProcess(command, environ, output, signals)
        # The job takes seconds to import torch, so what is loaded only now does not delay it.
        from commsan.supervisor.nodes.node import Node
        from commsan.supervisor.ranks.spool import Spool

        prepare_formats()
        spool = Spool(folder, lambda: signals.first_ending_ns, recording.is_dry_run)
        report = SupervisorThreads(Node(name, run, spool, job), spool, signals).until(
            job.wait, dumps
        )
        is_our_doing = job.was_stopped and (report.root_cause or run.dry_run)
        return replace(report, job_status=0) if is_our_doing else report


def _make_spool() -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix="commsan-spool-"))
    except OSError:  # a container's root may be read-only
        return Path(tempfile.mkdtemp(prefix="commsan-spool-", dir="/dev/shm"))


class SupervisorThreads:
    """Does all of a supervisor's work in threads, which may fail or block without harm."""

    def __init__(self, node: "Node", spool: "Spool", signals: Signals) -> None:
        self._node, self._spool, self._signals = node, spool, signals
        self._done = threading.Event()
        self._reports: list[Report] = []
        self._gaps: list[Gap] = []
        self._endings = 0
        self._is_written = False

    def until(self, wait: Callable[[], int | None], dumps: Path) -> Report:
        """Drain and analyse until `wait` returns the job's status, and then conclude."""
        node = self._node
        self._start(lambda: self._spool.drain_until(self._done))
        watching = self._start(lambda: node.watch(self._done))
        pacing = self._start(lambda: node.watch_dry_run(self._done))
        try:
            status = wait()
        finally:
            self._done.set()
        self._endings = self._signals.endings
        is_signalled = not node.was_stopped and (status or 0) - 128 in ENDING
        if is_signalled or self._endings:
            self._endings = self._endings or 1  # the signal that ended the job does not hurry us
            self._wait_for(self._start(self._await_last_signals), LAST_BEAT_S)

        def finish() -> None:
            self._reports.append(node.finish())
            self._is_written = True
            for empty in (dumps, dumps.parent):
                with contextlib.suppress(OSError):
                    empty.rmdir()

        def finish_from_memory() -> None:
            node.end(status)
            self._reports.append(node.finish_from_memory())

        answers = self._wait_for(pacing, LAST_BEAT_S) and self._wait_for(watching, LAST_BEAT_S)
        if answers and self._wait_for(self._start(lambda: node.end(status)), LAST_BEAT_S):
            answers = self._wait_for(self._start(finish), _CONCLUSION_S)
        if not answers and not self._reports:
            self._note(Gap(summary="--out did not answer in time, so this covers one node only"))
            self._wait_for(self._start(finish_from_memory), LAST_BEAT_S)
        if not self._is_written:
            node.notifier.say(not_written(node.publisher.out))
        self._wait_for(self._start(node.notifier.wait_for_pager), HOOK_DEADLINE_S + 1)
        node.notifier.end_pager()
        report = next(iter(self._reports), Report(command="run", gaps=tuple(self._gaps)))
        return replace(report, job_status=status)

    def _await_last_signals(self) -> None:
        """A scheduler may signal the command before its ranks, or before us."""
        deadline = time.monotonic() + _LAST_SIGNALS_S
        while time.monotonic() < deadline and (not self._signals.ending or self._spool.has_writers):
            time.sleep(0.05)
            self._spool.drain()

    def _wait_for(self, thread: threading.Thread, seconds: float) -> bool:
        """Return whether it has ended. A signal that comes after the job's end hurries us."""
        deadline = time.monotonic() + seconds
        while thread.is_alive() and time.monotonic() < deadline:
            if self._signals.endings > self._endings:
                deadline = min(deadline, time.monotonic() + _HURRIED_S)
            thread.join(0.1)
        return not thread.is_alive()

    def _start(self, work: Callable[[], object]) -> threading.Thread:
        def contained() -> None:
            try:
                work()
            except Exception as error:
                self._done.set()  # records that are no longer read would look like a stall
                frame = traceback.extract_tb(error.__traceback__)[-1]
                where = f"{Path(frame.filename).name}:{frame.lineno}"
                summary = f"commsan failed, and left the job alone: {error!r} at {where}"
                self._note(Gap(summary=summary, remedy="Please report this as a bug."))

        thread = threading.Thread(target=contained, daemon=True)
        thread.start()
        return thread

    def _note(self, gap: Gap) -> None:
        gap = masked(gap)
        self._gaps.append(gap)
        self._node.publisher.note(gap)
