"""Measures the time and the memory that a command takes, with all the processes that it starts."""

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    megabytes: float  # the peak of the proportional set sizes' sum

    def __str__(self) -> str:
        return f"{self.wall_s:7.2f} s {self.cpu_s:7.2f} s of CPU {self.megabytes:6.0f} MB"


def measure(
    command: Sequence[str | Path], output: Path, pause_s: float | None = 0.2, **options
) -> Cost:
    """`pause_s` lies between looks at the memory, and None leaves them out.

    The CPU time is that of the processes which their parents have waited for.
    """
    started, before, peak = time.perf_counter(), os.times(), 0
    with output.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, **options)
        while True:
            with suppress(psutil.TimeoutExpired):
                process.wait(pause_s)
                break
            with suppress(psutil.Error):
                peak = max(peak, sum(map(_pss, [process, *process.children(recursive=True)])))
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return Cost(time.perf_counter() - started, cpu, peak / 1e6)


def _pss(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0
