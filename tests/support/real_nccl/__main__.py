"""Starts a command once a rank. As under torchrun, the first rank to fail ends the others."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile


def parse():
    parser = argparse.ArgumentParser(prog="real_nccl", description=__doc__)
    parser.add_argument("--bare", action="store_true", help="set no RANK, WORLD_SIZE or the like")
    parser.add_argument("--keep-going", action="store_true", help="let ranks outlive a failed one")
    parser.add_argument("--logs", action="store_true", help="write each rank's output to rankN.log")
    parser.add_argument("count", type=int)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser.parse_args()


def start(rank, meeting, options):
    place = {"RANK": str(rank), "WORLD_SIZE": str(options.count)}
    variables = {f"REAL_NCCL_{name}": value for name, value in place.items()}
    if not options.bare:
        variables |= place | {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(options.count)}
    env = {**os.environ, **variables, "REAL_NCCL_MEETING": meeting}
    if not options.logs:
        return subprocess.Popen(options.command, env=env)
    with open(f"rank{rank}.log", "w") as log:
        return subprocess.Popen(options.command, env=env, stdout=log, stderr=log)


def main():
    options = parse()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    failed = False
    with tempfile.TemporaryDirectory(dir=os.getenv("REAL_NCCL_SCRATCH")) as meeting:
        started = [start(rank, meeting, options) for rank in range(options.count)]
        running = {process.pid: process for process in started}
        try:
            while running and (options.keep_going or not failed):
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
                failed |= running.pop(ended.si_pid).wait() != 0
        finally:
            for process in running.values():
                process.terminate()
                process.send_signal(signal.SIGCONT)
            for process in running.values():
                process.wait()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
