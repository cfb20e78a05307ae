"""One run of the supervisor, over ranks that a test started and it did not."""

import contextlib
import hashlib
import itertools
import re
import shutil
import tempfile
import time
from pathlib import Path

import psutil
from msgspec.structs import replace

from commsan.model.errors import InputError
from commsan.model.recording import Limits
from commsan.model.report import Report
from commsan.readers.report import load_report
from commsan.recorder.format import NCCL_SUFFIX, RING_SUFFIX
from commsan.render.text import render_text
from commsan.supervisor.dry_run.watch import DryRunWatch
from commsan.supervisor.job.output import Output
from commsan.supervisor.job.process import JobProcess
from commsan.supervisor.job.signals import Signals
from commsan.supervisor.nodes.joining import new_node_name
from commsan.supervisor.nodes.node import Node
from commsan.supervisor.options import RunOptions
from commsan.supervisor.ranks.spool import Spool
from commsan.supervisor.session import SupervisorThreads
from commsan.testing.channel import Channel
from commsan.testing.client import Answer, files_of_ranks

_SETTLE_S = 1.5  # for ranks to exit, or else for the analysis to catch up with them


class SpoolProcesses(JobProcess):
    """A job that consists of whichever processes write into the spool."""

    def __init__(self, spool: Path, signals: Signals) -> None:
        super().__init__(["/bin/sh", "-c", ":"], {}, Output(None), signals)
        self._spool = spool

    def processes(self) -> list[psutil.Process]:
        found = {}
        rings = (self._spool.glob(f"*{suffix}") for suffix in (RING_SUFFIX, NCCL_SUFFIX))
        for ring in itertools.chain(*rings):
            with contextlib.suppress(psutil.Error, ValueError):
                process = psutil.Process(int(ring.stem.rpartition("-")[2]))
                # Its id may since have passed to a stranger.
                if any(Path(file.path).name.startswith(ring.name) for file in process.open_files()):
                    found[process.pid] = process
        return list(found.values())


class SupervisedRun:
    """Supervises ranks from the first one's start until their test ends or they are stopped."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._signals = channel, Signals()
        self._out = Path(tempfile.mkdtemp(prefix="commsan-pytest-"))
        self._ranks = SpoolProcesses(channel.spool, self._signals)
        self._report = Report()
        self._activity: dict[int, int] = {}
        self._finished_files: list[Path] = []
        self._told: set[object] = set()
        self._is_only_copy = False

    def supervise(self) -> None:
        settings, folder = self._channel.settings, self._channel.spool
        dumps, limit_s = self._out / "flight" / "none", settings.stall_limit_s
        dry_run = DryRunWatch(None, limit_s, stops_hangs=True) if settings.is_dry_run else None
        if dry_run:
            dry_run.begin(folder, dumps)
        options = RunOptions(
            out=self._out,
            run_id="pytest",
            on_hang="stop",
            limits=Limits(stall_limit_s=limit_s),
            suppressions=settings.suppressions,
            nccl=settings.nccl,
            dry_run=dry_run,
        )
        spool = Spool(folder)
        node = Node(new_node_name(), options, spool, self._ranks)
        self._report = SupervisorThreads(node, spool, self._signals).until(
            self._wait_for_ranks, dumps
        )
        # What could not be read would otherwise begin one run after another.
        for path in self._finished_files:
            path.unlink(missing_ok=True)

    def conclude(self, test: str) -> Answer | None:
        answer = self._answer(self._report, test)
        self.discard()
        return answer

    def discard(self) -> None:
        if not self._is_only_copy:
            shutil.rmtree(self._out, ignore_errors=True)

    def _wait_for_ranks(self) -> None:
        """Ranks that serve many tests stay, and each test is told what is new so far."""
        channel = self._channel
        while not (self._ranks.was_stopped or channel.is_over):
            if channel.listen() and (question := channel.question):
                was_active = self._settle()
                if question.is_last or self._ranks.was_stopped or not self._ranks.processes():
                    break
                answer = self._answer(self._report_so_far(), question.test)
                channel.answer(answer if was_active or answer.has_error else None)
        self._ranks.wait()
        files = files_of_ranks(channel.spool)
        self._finished_files = [] if self._ranks.processes() else files

    def _settle(self) -> bool:
        """Wait only if a rank's main thread has run since the last question, and say if so."""
        before, deadline = self._activity, time.monotonic() + _SETTLE_S
        self._activity = self._wakeups()
        was_active = self._activity != before
        while was_active and self._activity and time.monotonic() < deadline:
            time.sleep(0.05)
            self._activity = self._wakeups()
        return was_active

    def _wakeups(self) -> dict[int, int]:
        counts = {}
        for process in self._ranks.processes():
            with contextlib.suppress(psutil.Error):
                counts[process.pid] = sum(process.num_ctx_switches())
        return counts

    def _report_so_far(self) -> Report:
        try:
            return load_report(self._out / "report.json")
        except InputError:
            return Report()

    def _answer(self, report: Report, test: str) -> Answer:
        keyed = {
            (f.cause, f.severity, f.attempt, f.sites[:1] or f.ranks): f for f in report.findings
        }
        news = tuple(finding for key, finding in keyed.items() if key not in self._told)
        self._told.update(keyed)
        report = replace(report, findings=news, action="unknown", exclude=())
        text = render_text(report)
        # A test need not communicate, but one that the simulation cut short has not passed.
        is_cut_short = report.dry_run is not None and report.dry_run.ending == "cut-short"
        if report.root_cause or is_cut_short:
            return Answer(text + self._keep(test), True)
        return Answer(text, False)

    def _keep(self, test: str) -> str:
        name = re.sub(r"[^\w.-]+", "-", test)[-120:].strip("-.")
        digest = hashlib.sha256(test.encode()).hexdigest()[:6]
        folder = Path(self._channel.settings.out) / f"{name}-{digest}"
        shutil.rmtree(folder, ignore_errors=True)
        try:
            shutil.copytree(self._out, folder)
        except OSError as error:
            self._is_only_copy = True
            cause = error.strerror or "some files were refused"
            return (
                f"\n\n{folder} cannot be written ({cause}), and is not this test's report. "
                f"The report and the recordings are in {self._out}"
            )
        return f"\n\nThe report and the recordings are in {folder}"
