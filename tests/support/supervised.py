"""Jobs under `commsan run` that a test watches and disturbs while they run."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest
from jobs import COMMSAN, ENVIRONMENT, Outcome
from ports import free_port

PROGRAM = Path(__file__).with_name("rank_program.py")
PATIENCE_S = int(os.environ.get("TEST_PATIENCE_S", 180))
_MARK = "COMMSAN_TEST_JOB"


def forked(scenario, size=2, ranks=None):
    return [sys.executable, str(PROGRAM), scenario, *map(str, (size, *(ranks or range(size))))]


def python(code):
    return [sys.executable, "-c", code]


def commsan_with(prelude):
    """Return the command line of a commsan that first runs `prelude` in the supervisor."""
    return python(f"{prelude}\nfrom commsan.cli import main\nmain()")


def eventually(condition, what=lambda: ""):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"waited {PATIENCE_S} s in vain\n{what()}")
        time.sleep(0.05)
    return result


def verdict(report):
    """Return what two reports on one run must agree on."""
    findings = report["findings"] if isinstance(report, dict) else report.findings
    fields = ("cause", "severity", "certainty", "ranks")
    rows = ([f[n] if isinstance(f, dict) else getattr(f, n) for n in fields] for f in findings)
    return [(*row[:3], tuple(row[3])) for row in rows if row[1] != "note"]


def errors_of(report):
    """Leave out the warnings, which a short --stall-after gives for any delay of a busy machine."""
    return [row for row in verdict(report) if row[1] == "error"]


class Running:
    def __init__(self, process, mark, logs, out):
        self.process, self._mark, self._logs, self.out = process, mark, logs, out

    @property
    def stdout(self):
        return self._logs[0].read_text(errors="replace")

    @property
    def stderr(self):
        return self._logs[1].read_text(errors="replace")

    def says(self, text):
        eventually(lambda: self.process.poll() is not None or text in self.stderr, self._told)
        assert text in self.stderr

    def live_report(self):
        with contextlib.suppress(OSError):
            return json.loads((self.out / "report.json").read_text())
        return {"findings": [], "scope": "", "gaps": []}

    def finish(self):
        eventually(lambda: self.process.poll() is not None, self._told)
        return Outcome(self.process.returncode, self.stdout, self.stderr, self.out)

    def survivors(self):
        """Return the processes that this command started, whoever their parents are now."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(_MARK) == self._mark:
                    found.append(process)
        return found

    def signal_all(self, number=signal.SIGKILL):
        for process in self.survivors():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def _told(self):
        return self.stderr[-3000:]


class Stage:
    """A working folder, and the commands started in it, all of which end with it."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self._started = []
        self._numbers = itertools.count()
        (folder / "tmp").mkdir()

    def start(self, command, *flags, out="out", commsan=COMMSAN, **options):
        run = [*commsan, "run", "--out", out, *flags, "--", *command]
        return self.start_bare(run, out=out, **options)

    def start_bare(self, command, out="out", env=None, host=None, **options):
        mark, number = uuid.uuid4().hex, next(self._numbers)
        logs = [self.folder / f"{number}.{name}" for name in ("stdout", "stderr")]
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.port)}
        if host:
            meeting.update(MASTER_ADDR="node0", GLOO_SOCKET_IFNAME="eth0")
        ours = {_MARK: mark, "TMPDIR": str(self.folder / "tmp")}
        with logs[0].open("wb") as stdout, logs[1].open("wb") as stderr:
            process = subprocess.Popen(
                host.command(command) if host else list(map(str, command)),
                cwd=self.folder,
                env={**os.environ, **ENVIRONMENT, **meeting, **ours, **(env or {})},
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr, **options},
            )
        self._started.append(Running(process, mark, logs, self.folder / out))
        return self._started[-1]

    def run(self, command, *flags, **options):
        return self.start(command, *flags, **options).finish()

    def open(self, *gates):
        for gate in gates:
            (self.folder / gate).touch()

    def reached(self, *names):
        def told():
            return "\n".join(running.stderr[-2000:] for running in self._started)

        eventually(lambda: all((self.folder / name).exists() for name in names), told)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for running in self._started:
            running.signal_all()
            with running.process:
                running.process.kill()


@pytest.fixture
def stage(tmp_path):
    with Stage(tmp_path) as made:
        yield made
