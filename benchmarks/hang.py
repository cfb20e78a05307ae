"""How long after a deadlock begins `commsan run` reports it, and has ended the job."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))

from jobs import COMMSAN, ENVIRONMENT, torchrun

RANKS, ROUNDS = 4, 5
JOB = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
sys.stderr.write("hangs now\\n")
dist.recv(torch.ones(1), (dist.get_rank() + 1) % dist.get_world_size())
"""


def measure():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        command = [*COMMSAN, "run", "--", *torchrun(RANKS, "job.py")]
        moments = {}
        with subprocess.Popen(
            command, cwd=folder, env=os.environ | ENVIRONMENT, stderr=subprocess.PIPE, text=True
        ) as job:
            for line in job.stderr:
                for mark in ("hangs now", "error[deadlock.cycle]"):
                    if mark in line:
                        moments.setdefault(mark, time.monotonic())
        began = moments["hangs now"]
        return moments["error[deadlock.cycle]"] - began, time.monotonic() - began


if __name__ == "__main__":
    rounds = [measure() for _ in range(ROUNDS)]
    for name, seconds in zip(("reported", "ended"), zip(*rounds, strict=True), strict=True):
        print(f"{name} after {statistics.median(seconds):.1f} s, at most {max(seconds):.1f} s")
