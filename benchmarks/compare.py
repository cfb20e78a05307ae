"""CPU time and peak memory of `commsan compare` as logs, event files and recordings grow."""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

OTHER_LINE = "7: [2025-04-13 23:41:12] time (ms) | forward-compute: 327.85 | optimizer: 23.60\n"
COMMSAN = (sys.executable, "-m", "commsan")
REDUCING_JOB = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
for call in range(int(sys.argv[1])):
    dist.all_reduce(torch.full((32,), float(call)))
dist.destroy_process_group()
"""
WRITING_JOB = """
import random, sys
from torch.utils.tensorboard import SummaryWriter
with SummaryWriter(sys.argv[1], max_queue=10_000) as writer:
    for step in range(int(sys.argv[2])):
        for tag in ("lm loss", "grad-norm", "iteration-time", "learning-rate", "loss-scale"):
            writer.add_scalar(tag, 1 + random.random(), step)
"""


def write_log(path: Path, steps: int, shift: float) -> None:
    noise = random.Random(0)
    with path.open("w") as file:
        for step in range(1, steps + 1):
            loss = 2 + noise.random() + shift * (step > steps // 2)
            file.write(
                f"7:  [2025-04-13 23:41:12] iteration {step:8d}/{steps:8d} | consumed samples: "
                f"{step * 512:12d} | learning rate: 3.000000E-04 | lm loss: {loss:.6E} | loss "
                f"scale: 1.0 | grad norm: {noise.random():.3f} | number of nan iterations:   0 |\n"
                + OTHER_LINE
                * 10
            )


def cost(*command: str | Path) -> tuple[float, float]:
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    _, _, usage = os.wait4(process.pid, 0)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def logs() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "a.log"), Path(folder, "b.log")
        for steps in (10_000, 100_000):
            for path, shift in zip(paths, (0, 0.01), strict=True):
                write_log(path, steps, shift)
            ours, memory = cost(*COMMSAN, "compare", *paths)
            peer, _ = cost("grep", "-cE", r"lm loss: [0-9.E+-]+", *paths)
            size = sum(path.stat().st_size for path in paths) / 1e6
            print(
                f"{steps:,} steps, {size:.0f} MB: {ours:.1f} s ({ours / peer:.0f} times grep), "
                f"{memory:.0f} MiB"
            )


def event_files() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for steps in (10_000, 100_000):
            out = Path(folder, str(steps))
            # In another process, as a child's peak memory starts at its parent's.
            subprocess.run([sys.executable, "-c", WRITING_JOB, out, str(steps)], check=True)
            seconds, memory = cost(*COMMSAN, "compare", out, out)
            print(f"{steps:,} steps of 5 scalars: {seconds:.1f} s, {memory:.0f} MiB")


def recordings() -> None:
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    for calls in (20_000, 100_000):
        with tempfile.TemporaryDirectory() as out:
            job = [sys.executable, "-c", REDUCING_JOB, str(calls)]
            record = [*COMMSAN, "run", "--fingerprint", "--out", out, "--", *job]
            subprocess.run(record, env=environment, capture_output=True, check=True)
            seconds, memory = cost(*COMMSAN, "compare", out, out)
            print(f"{calls:,} calls: {seconds:.1f} s, {memory:.0f} MiB")


if __name__ == "__main__":
    logs()
    event_files()
    recordings()
