"""Time `commsan diagnose` on a large log against `grep -cF`, at ten times the size, and on a log
that holds only the start and the failure of 16,000 ranks.

python benchmarks/logs.py [--mb 500] [--ranks 512]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from make_log import write_log

HERE = Path(__file__).parent
DIAGNOSE = [sys.executable, "-m", "commsan", "diagnose", "--format", "json"]
GREP = ["grep", "-cFf", str(HERE / "log_patterns.txt")]
CULPRIT, SCALE, REPEATS, MANY_RANKS = 137, 10, 3, 16_000


class Run(NamedTuple):
    wall_s: float
    cpu_s: float
    megabytes: float
    output: bytes


def measure(command: list[str], stdin: object = None) -> Run:
    started = time.perf_counter()
    process = subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, _, usage = os.wait4(process.pid, 0)
    wall_s = time.perf_counter() - started
    return Run(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000, output)


def tenfold(log: Path, healthy_bytes: int) -> Run:
    """Pipe in the healthy part nine more times, which spares the disk."""
    script = f'for _ in $(seq {SCALE - 1}); do head -c {healthy_bytes} "$0"; done; cat "$0"'
    with subprocess.Popen(["sh", "-c", script, str(log)], stdout=subprocess.PIPE) as feeder:
        return measure([*DIAGNOSE, "-"], feeder.stdout)


def check(run: Run, culprit: int) -> None:
    root = json.loads(run.output)["findings"][0]
    if (root["cause"], root["ranks"]) != ("process.device-oom", [culprit]):
        sys.exit(f"wrong verdict: {root['cause']} on ranks {root['ranks']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=float, default=500)
    parser.add_argument("--ranks", type=int, default=512)
    args = parser.parse_args()
    culprit = CULPRIT % args.ranks
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "job.log")
        healthy_bytes = write_log(log, int(args.mb * 1e6), args.ranks, culprit, seed=0)
        pairs = [(measure([*GREP, log]), measure([*DIAGNOSE, log])) for _ in range(REPEATS)]
        grep, ours = (min(runs) for runs in zip(*pairs, strict=True))
        large = tenfold(log, healthy_bytes)
        write_log(log, 1, MANY_RANKS, CULPRIT, seed=0)
        wide = min(measure([*DIAGNOSE, log]) for _ in range(REPEATS))
    small = min(measure([*DIAGNOSE, HERE.parent / "examples/failed-job"]) for _ in range(5))
    check(ours, culprit)
    check(large, culprit)
    check(wide, CULPRIT)
    rows = {"grep -cF": grep, "commsan": ours, f"commsan, {SCALE}x": large, "commsan, demo": small}
    rows[f"commsan, {MANY_RANKS} ranks"] = wide
    print(f"{args.mb:g} MB, {args.ranks} ranks{'':8}wall s   CPU s   peak MB")
    for name, run in rows.items():
        print(f"{name:<22}{run.wall_s:9.2f}{run.cpu_s:8.2f}{run.megabytes:10.0f}")
    print(
        f"against grep: {ours.wall_s / grep.wall_s:.2f}x wall, {ours.cpu_s / grep.cpu_s:.2f}x CPU"
    )
    print(
        f"at {SCALE}x the size: {large.cpu_s / ours.cpu_s:.1f}x CPU, "
        f"{large.megabytes / ours.megabytes:.2f}x memory"
    )


if __name__ == "__main__":
    main()
