"""Measures the time and the memory that a command takes, with all the processes that it starts."""

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

SHORTEST_PAUSE_S = 0.2
PAUSE_PER_LOOK = 8  # a look at hundreds of processes would otherwise take a core from them


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    megabytes: float  # the peak of the proportional set sizes' sum

    def __str__(self) -> str:
        return f"{self.wall_s:7.2f} s {self.cpu_s:7.2f} s of CPU {self.megabytes:6.0f} MB"


def measure(command: Sequence[str | Path], output: Path, **options) -> Cost:
    """The time of a process that nobody waits for is known only as of the last look at it."""
    started, before, peak, seen = time.perf_counter(), os.times(), 0, {}
    with output.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, **options)
        next_look = 0.0
        while process.poll() is None:
            tree = []
            with suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
            for each in tree:
                with suppress(psutil.Error):
                    seen[each] = sum(each.cpu_times()[:2])
            if time.perf_counter() >= next_look:
                began = time.process_time()
                peak = max(peak, sum(map(_pss, tree)))
                next_look = time.perf_counter() + PAUSE_PER_LOOK * (time.process_time() - began)
            with suppress(psutil.TimeoutExpired):
                process.wait(max(SHORTEST_PAUSE_S, len(tree) / 500))
    waited_for = sum(os.times()[2:4]) - sum(before[2:4])
    return Cost(time.perf_counter() - started, max(waited_for, sum(seen.values())), peak / 1e6)


def _pss(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0
