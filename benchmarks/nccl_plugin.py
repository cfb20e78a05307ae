"""What the NCCL plugin adds to a direct call: the real libnccl, bare and under `commsan run`.

    python benchmarks/nccl_plugin.py [--nccl-plugin calls|device] [--release nccl-2.27]

It needs `make .frameworks/nccl/installed`. The two jobs take turns, as in recorder.py.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from recorder import DEPTH, microseconds

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import real_nccl

BURST, TURNS = 500, 200
KINDS = {"all_reduce": "all_reduce", "deep": f"all_reduce, {DEPTH} frames deep", "send": "send"}


def job():
    from real_nccl.library import join

    _, world = join()
    world.all_reduce(16)
    world.recv(16, 0) if world.rank else world.send(16, 1)
    if world.rank:  # kernels do nothing, so rank 0 needs no partner once it has connected
        time.sleep(3600)

    def all_reduce(calls):
        for _ in range(calls):
            world.all_reduce(16)

    def deep(calls, frames=DEPTH):
        return deep(calls, frames - 1) if frames else all_reduce(calls)

    def send(calls):
        for _ in range(calls):
            world.send(16, 1)

    kinds = {each.__name__: each for each in (all_reduce, deep, send)}
    for line in sys.stdin:
        kind, calls = line.split()
        began = time.thread_time()
        kinds[kind](int(calls))
        print((time.thread_time() - began) / int(calls) * 1e6, flush=True)
    sys.exit(1)  # so that the launcher ends rank 1


def start(prefix, release):
    command = [*prefix, *real_nccl.ranks(2, sys.executable, __file__, "--job")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    env = os.environ | real_nccl.environment(release)
    return subprocess.Popen(command, text=True, env=env, **pipes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl-plugin", choices=["calls", "device"], default="calls")
    parser.add_argument("--release", default="nccl")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        run = [sys.executable, "-m", "commsan", "run", "--out", out]
        run += ["--nccl-plugin", options.nccl_plugin, "--"]
        with start([], options.release) as bare, start(run, options.release) as recorded:
            for kind, title in KINDS.items():
                turns = [
                    [microseconds(process, kind, BURST) for process in (bare, recorded)]
                    for _ in range(TURNS)
                ]
                plain = statistics.median(one for one, _ in turns)
                added = statistics.median(other - one for one, other in turns)
                print(
                    f"{title}: {plain:.2f} µs bare, {added:+.2f} µs, {1 + added / plain:.2f} times"
                )


if __name__ == "__main__":
    job() if "--job" in sys.argv else main()
