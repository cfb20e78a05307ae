"""What a mode of `commsan run` costs a training step, and what it adds to a job's start and end.

    python benchmarks/step.py [--job torchtitan|ddp|gpu] [--modes run,strict] [-- TITAN ARGUMENTS]

It needs two idle cores, and for torchtitan `make frameworks`. The DDP job's steps take about 5 ms.
The GPU job's ranks share one device, so with `--ranks 1` its step is more like a real one.

Whole runs differ by more than these costs. So a bare job and a recorded one, of `--ranks` ranks,
take turns of a quarter of a second while the other's processes are stopped. That gives the cost
inside the ranks: calls, hooks and the sampler. The recorded job then runs alone, to give the
processor time of its supervisor. The total counts all of that time as if the job waited for it.

Each round starts both jobs anew, since two like processes can differ in speed. The error is the
standard error over the rounds. The mode "bare" compares two bare jobs, and should give 1.
COMMSAN_DEFAULT_RECORDER=python measures the Python recorder.
"""

import argparse
import compileall
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

import psutil

import commsan

TESTS = Path(__file__).parent.parent / "tests"
sys.path.insert(0, str(TESTS / "support"))
from jobs import COMMSAN, ENVIRONMENT, NCCL_ON_LOOPBACK, framework_python, torchrun  # noqa: E402

SCRIPT = Path(__file__).absolute().with_name("step_jobs.py")
TURN_S, WARM_UP_S, ALONE_S = 0.25, 2.0, 6.0
OPT_IN = ("protect", "strict", "fingerprint", "check-training")
FLAGS = {"run": [], "device": ["--nccl-plugin=device"], **{flag: [f"--{flag}"] for flag in OPT_IN}}
UNRECORDED = {"bare": {}, "DETAIL": {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}}
ROUNDS = {"torchtitan": 4, "ddp": 5, "gpu": 3}


class Spent(NamedTuple):
    """Seconds for one step."""

    wall: float
    cpu: float


class Round(NamedTuple):
    """What one pair of jobs gave. The times are in seconds."""

    bare_step: float
    wall_ratio: float
    cpu_ratio: float
    supervisor_share: float  # of one core
    added_to_start: float
    added_to_end: float
    recorder: str


def python_of(job):
    return framework_python(job) if job == "torchtitan" else sys.executable


class Job:
    """A job that has taken its first step, and takes more when it is told to."""

    def __init__(self, mode, options, arguments, cleanup):
        name, ranks = options.job, options.ranks
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        address = str(folder / "turns")
        self._listener = cleanup.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        command = torchrun(ranks, SCRIPT, address, name, *arguments, python=python_of(name))
        if mode in FLAGS:
            command = [*COMMSAN, "run", *FLAGS[mode], "--", *command]
        environment = {**os.environ, **ENVIRONMENT, **NCCL_ON_LOOPBACK, **UNRECORDED.get(mode, {})}
        self._log, began = folder / "log", time.perf_counter()
        with self._log.open("w") as log:
            self._root = psutil.Popen(
                command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT
            )
        cleanup.callback(self._kill)
        self.report = folder / "commsan-out" / "report.json"
        self._ranks = [self._accept() for _ in range(ranks)]
        self._answers()
        self.start_s = time.perf_counter() - began
        everything = self._processes()
        launcher = next(p for p in everything if p.cmdline()[2:3] == ["torch.distributed.run"])
        self._own = [launcher, *launcher.children(recursive=True)]
        self._supervisor = [each for each in everything if each not in self._own]

    def steps(self, count):
        for rank in self._ranks:
            rank.send(count)
        return Spent(
            *(statistics.mean(each) / count for each in zip(*self._answers(), strict=True))
        )

    def run_for(self, seconds):
        """Return the wall time of the last steps."""
        end, step = time.perf_counter() + seconds, TURN_S
        while time.perf_counter() < end:
            step = self.steps(max(round(TURN_S / step), 1)).wall
        return step

    def suspend(self):
        for process in (*self._supervisor, *self._own):
            process.suspend()

    def turn(self, count):
        """Take steps, with the supervisor left stopped."""
        for process in self._own:
            process.resume()
        spent = self.steps(count)
        for process in self._own:
            process.suspend()
        return spent

    def resume(self):
        for process in (*self._own, *self._supervisor):
            process.resume()

    def supervisor_share(self):
        before, began = self._supervisor_cpu(), time.perf_counter()
        self.run_for(ALONE_S if self._supervisor else 0)
        return (self._supervisor_cpu() - before) / (time.perf_counter() - began)

    def end(self):
        """Return the seconds from the last step to the exit."""
        began = time.perf_counter()
        for rank in self._ranks:
            rank.send(0)
        os.waitid(os.P_PID, self._root.pid, os.WEXITED | os.WNOWAIT)  # `wait` polls
        seconds = time.perf_counter() - began
        if self._root.wait():
            self._fail()
        return seconds

    def _supervisor_cpu(self):
        """psutil counts in hundredths of a second, which is too coarse."""
        tasks = (t for p in self._supervisor for t in Path(f"/proc/{p.pid}/task").iterdir())
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    def _accept(self):
        while not wait([self._listener], timeout=1):
            if self._root.poll() is not None:
                self._fail()
        return Connection(self._listener.accept()[0].detach())

    def _answers(self):
        try:
            return [rank.recv() for rank in self._ranks]
        except (EOFError, OSError):
            self._root.wait()
            self._fail()

    def _fail(self):
        sys.exit(f"the job has failed:\n{self._log.read_text()[-3000:]}")

    def _processes(self):
        return [self._root, *self._root.children(recursive=True)]

    def _kill(self):
        for process in self._processes() if self._root.is_running() else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def measure(mode, number, options, arguments):
    with contextlib.ExitStack() as cleanup:
        pair = [None, None]
        for side in (number % 2, 1 - number % 2):  # the second may find warmer caches
            job = pair[side] = Job(mode if side else "bare", options, arguments, cleanup)
            step = job.run_for(WARM_UP_S)
            if side:
                share = job.supervisor_share()
            job.suspend()
        count, turns = max(round(TURN_S / step), 1), []
        end = time.perf_counter() + options.seconds
        while time.perf_counter() < end:
            turns.append([job.turn(count) for job in pair])
        ends = []
        for job in pair:
            job.resume()
            job.run_for(1)  # for the supervisor to catch up
            ends.append(job.end())
        recorder = commsan.load_report(pair[1].report).recorder if mode in FLAGS else "none"
    # Each recorded turn is set against the bare ones on both sides of it, which cancels a drift.
    bare, other = zip(*turns, strict=True)
    around = list(zip(bare, other, bare[1:], strict=False))
    return Round(
        bare_step=statistics.median(each.wall for each in bare),
        wall_ratio=statistics.median(2 * b.wall / (a.wall + c.wall) for a, b, c in around),
        cpu_ratio=statistics.median(2 * b.cpu / (a.cpu + c.cpu) for a, b, c in around),
        supervisor_share=share,
        added_to_start=pair[1].start_s - pair[0].start_s,
        added_to_end=ends[1] - ends[0],
        recorder=recorder,
    )


def with_error(values):
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else float("nan")
    return f"{statistics.mean(values):.3f} ± {error:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=ROUNDS, default="torchtitan")
    parser.add_argument("--modes", default="run", help=", ".join([*FLAGS, *UNRECORDED]))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--seconds", type=float, default=14, help="of turns, in each round")
    options, arguments = parser.parse_known_args()
    arguments = [word for word in arguments if word != "--"]
    compileall.compile_dir(Path(commsan.__file__).parent, quiet=1)  # as installing it does
    commsan.build(python=python_of(options.job))
    for mode in options.modes.split(","):
        numbers = range(options.rounds or ROUNDS[options.job])
        rounds = [measure(mode, number, options, arguments) for number in numbers]
        each = Round(*zip(*rounds, strict=True))
        totals = [one.wall_ratio + one.supervisor_share for one in rounds]
        print(f"{mode}: {with_error(totals)} times a bare step", end=" ")
        print(f"of {statistics.mean(each.bare_step) * 1e3:.1f} ms", end="; ")
        print("recorder:", *sorted(set(each.recorder)))
        print(f"  in the ranks: {with_error(each.wall_ratio)} times by the clock,", end=" ")
        print(f"{with_error(each.cpu_ratio)} by processor time")
        print(f"  the supervisor: {statistics.mean(each.supervisor_share):.2%} of a core")
        print(f"  seconds added to the start: {with_error(each.added_to_start)}")
        print(f"  seconds added to the end: {with_error(each.added_to_end)}", flush=True)


if __name__ == "__main__":
    main()
