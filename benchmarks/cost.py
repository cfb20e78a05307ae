"""Measures the time and the memory that a command takes, with all the processes that it starts."""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    megabytes: float  # the peak of the proportional set sizes' sum

    def __str__(self) -> str:
        return f"{self.wall_s:7.2f} s {self.cpu_s:7.2f} s of CPU {self.megabytes:6.0f} MB"


def pss_of(root: psutil.Process) -> int:
    total = 0
    for each in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            total += each.memory_full_info().pss
    return total


def pss_while_stopped(root: psutil.Process) -> int:
    """A look at hundreds of running processes would add up shares from different moments."""
    with ExitStack() as resuming:
        for each in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                each.suspend()
                resuming.callback(_resume, each)
        # One that is exiting does not stop, and hands its shares to the others meanwhile.
        mapped = _count_mapped(root)
        total = pss_of(root)
        return total if _count_mapped(root) == mapped else 0


def _count_mapped(root: psutil.Process) -> int:
    count = 0
    for each in root.children(recursive=True):
        with suppress(psutil.Error):
            count += each.memory_info().rss > 0
    return count


def _resume(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        process.resume()


def measure(
    command: Sequence[str | Path],
    output: Path,
    look: Callable[[psutil.Process], int] = pss_of,
    pause_s: float = 0.2,
    **options,
) -> Cost:
    """The CPU time is that of the processes which their parents have waited for."""
    started, before, peak = time.perf_counter(), os.times(), 0
    with output.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, **options)
        while True:
            with suppress(psutil.Error):
                peak = max(peak, look(process))
            with suppress(psutil.TimeoutExpired):
                process.wait(pause_s)
                break
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return Cost(time.perf_counter() - started, cpu, peak / 1e6)
