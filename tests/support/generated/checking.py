"""Runs programs plainly and under `commsan run`, and says what is wrong with each."""

import contextlib
import json
import re
import shutil
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jobs import execute, sanitize

from generated.source import source_of

LAUNCHER = Path(__file__).with_name("launch.py")
# A loaded machine can make any rank slow.
ALWAYS_ALLOWED = {"process.slow"}
_POLL_S = 0.05  # the supervisor rewrites its report at most three times a second
_TIMEOUT_S = 900


class Problem(NamedTuple):
    name: str  # the program's, or "" where nothing says which
    text: str


@dataclass
class Tally:
    problems: list[Problem] = field(default_factory=list)
    warnings: Counter = field(default_factory=Counter)  # of the final reports, by cause
    calls: Counter = field(default_factory=Counter)  # by the recorder that took them

    def add(self, other):
        self.problems += other.problems
        self.warnings += other.warnings
        self.calls += other.calls


def check(programs, folder, at_once, flags=()):
    return for_each_backend(_check_together, programs, folder, at_once, flags)


def for_each_backend(run, programs, folder, at_once, flags, backends_at_once=None):
    """Keep in `folder` the files of the backends on which something went wrong."""

    def check_backend(backend):
        chosen = [program for program in programs if program.backend == backend]
        tally = run(chosen, folder / backend, at_once, flags)
        if not tally.problems:
            shutil.rmtree(folder / backend)
        return tally

    total = Tally()
    with ThreadPoolExecutor(backends_at_once) as pool:
        for tally in pool.map(check_backend, sorted({program.backend for program in programs})):
            total.add(tally)
    return total


def _check_together(programs, folder, at_once, flags):
    """The programs share one import of torch and one supervisor, and so one backend."""
    command, env = _prepare(programs, folder / "plain", at_once)
    plain = execute(command, folder / "plain", env, _TIMEOUT_S)
    _keep_output(plain, folder / "plain")
    expected = {p: output_of(p, plain) for p in programs if _ending_of(p, plain) == "ok"}

    def watch(some, place):
        job, live = run_watched(some, place, at_once, flags)
        problems, cut_short = judge(some, expected, job, live)
        warned = (f["cause"] for f in job.report["findings"] if f["severity"] == "warning")
        tally = Tally([problem for problem in problems if problem.name], Counter(warned))
        blamed = {problem.name for problem in problems}
        # What names no program is looked for in each half of them.
        again = [p for p in (some if "" in blamed else cut_short) if p.name not in blamed]
        parts = [again[::2], again[1::2]] if "" in blamed else [again]
        for index, part in enumerate(filter(None, parts)):
            tally.add(watch(part, place / f"again{index}"))
        if {problem.name for problem in tally.problems} <= blamed:
            anyone = " or ".join(program.name for program in some)
            tally.problems += [each._replace(name=anyone) for each in problems if not each.name]
        return tally

    tally = watch(list(expected), folder / "watched") if expected else Tally()
    for program in programs:
        if program not in expected:
            text = f"fails without commsan: {_ending_of(program, plain)}"
            tally.problems.append(Problem(program.name, text))
    return tally


def run_watched(programs, folder, at_once, flags=()):
    """Return the job's outcome, and the reports that stood while it ran."""
    command, env = _prepare(programs, folder, at_once)
    with _live_reports(folder / "out" / "report.json") as live:
        job = sanitize(command, folder, "--on-hang", "stop", *flags, env=env, timeout=_TIMEOUT_S)
    _keep_output(job, folder)
    return job, live


def judge(programs, expected, job, live):
    """Return the problems, and the programs that have yet to be judged as the run was stopped."""
    was_stopped = "commsan: stopping" in job.stderr
    reports, suspects = [*live, job.report], set()
    if was_stopped and len(programs) > 1:
        # After a stop, the report tells of every program's waits, guilty or not.
        suspects = {problem.name for problem in _problems_in(reports, programs)}
        reports = reports[: next((n for n, r in enumerate(reports, 1) if _has_error(r)), 0)]
    problems = _problems_in(reports, programs)
    if was_stopped:
        problems = [each._replace(text=f"stopped: {each.text}") for each in problems]
    cut_short = [
        each
        for each in programs
        if was_stopped and (each.name in suspects or not _ending_of(each, job))
    ]
    for program in programs:
        before, after = Counter(expected[program]), Counter(output_of(program, job))
        if before != after and program not in cut_short:
            text = f"its output lost {list(before - after)[:3]}, gained {list(after - before)[:3]}"
            problems.append(Problem(program.name, text))
    has_failed = job.status or was_stopped or re.search(r"\berror\[", job.stderr)
    if has_failed and not problems:
        problems.append(Problem("", f"status {job.status}: {job.stderr[-500:]}"))
    if len(programs) == 1:
        problems = [problem._replace(name=programs[0].name) for problem in problems]
    return problems, cut_short


def _has_error(report):
    return any(finding["severity"] == "error" for finding in report["findings"])


def _problems_in(reports, programs):
    """Return each problem once, in its latest words."""
    found = {}
    for report in reports:
        for gap in report["gaps"]:
            if "bug" in gap["remedy"]:
                found[gap["summary"]] = Problem("", f"gap: {gap['summary']}")
        for finding in report["findings"]:
            cause, severity = finding["cause"], finding["severity"]
            named = [each for each in programs if f"{each.name}.py" in json.dumps(finding)]
            allowed = ALWAYS_ALLOWED.union(*(each.warns for each in named or programs))
            if severity == "error" or (severity == "warning" and cause not in allowed):
                where = "".join(f" in {s['function']}:{s['line']}" for s in finding["sites"][:1])
                text = f"{severity}[{cause}] ({finding['certainty']}){where}: {finding['summary']}"
                name = named[0].name if len(named) == 1 else ""
                found[name, cause, severity] = Problem(name, text)
    return list(found.values())


@contextlib.contextmanager
def _live_reports(path):
    """Collect each version of the report, since an error may be withdrawn before the end."""
    texts, reports, done = {}, [], threading.Event()

    def poll():
        while not done.wait(_POLL_S):
            with contextlib.suppress(FileNotFoundError):
                texts[path.read_text()] = None

    poller = threading.Thread(target=poll)
    poller.start()
    try:
        yield reports
    finally:
        done.set()
        poller.join()
    reports += map(json.loads, texts)


def _prepare(programs, folder, at_once):
    folder.mkdir(parents=True)
    for program in programs:
        (folder / f"{program.name}.py").write_text(source_of(program))
    jobs = (f"{program.name}.py:{program.size}" for program in programs)
    env = {"NCCL_STAND_IN": "" if programs[0].backend == "gloo" else programs[0].backend}
    return [sys.executable, str(LAUNCHER), str(at_once), *jobs], env


def output_of(program, job):
    return sorted(line for line in job.stdout.splitlines() if line.startswith(f"{program.name} "))


def _ending_of(program, job):
    found = re.search(rf"^{program.name} ended: (.*)", job.stdout, re.MULTILINE)
    return found and found[1]


def _keep_output(job, folder):
    (folder / "stdout").write_text(job.stdout)
    (folder / "stderr").write_text(job.stderr)
