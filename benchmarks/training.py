"""The share of a torchtitan step that each part of the recorder takes, under --check-training.

    python benchmarks/training.py [--steps 130]

It needs `make frameworks`. Whole runs differ by more than these costs, so it adds up the main
thread's processor time inside each part, from the second step on, and divides by all of that
thread's. The timers' own cost is included. The replicated run is the one with weights to hash.
"""

import argparse
import gc
import json
import re
import runpy
import statistics
import sys
import tempfile
import threading
import time
import types
from collections import Counter
from pathlib import Path

from step import TESTS
from step_jobs import TITAN

LAYOUTS = {
    "sharded (FSDP2)": [],
    "replicated (DDP)": [
        *("--parallelism.data_parallel_replicate_degree", "2"),
        *("--parallelism.data_parallel_shard_degree", "1"),
    ],
}
# These are not about training, and `step.py` measures them.
GENERAL = ("BUFFERS", "FINGERPRINTS", "GROUPS", "THREADS", "DEVICE", "DUMPS", "ENDINGS", "CALLS")


def time_parts(spent):
    """Put a timer around every function that the recorder has made `contained`."""
    module = sys.modules["_commsan.recorder.session"]
    left_out = {None, *(getattr(module, name) for name in GENERAL)}
    code, main, running = module.contained(None)(print).__code__, threading.get_ident(), []

    def timed(function, part):
        def call(*args, **kwargs):
            if threading.get_ident() != main:
                return function(*args, **kwargs)
            running.append(part)
            start = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                elapsed = time.thread_time() - start
                spent[running.pop()] += elapsed
                if running:
                    spent[running[-1]] -= elapsed

        return call

    for each in gc.get_objects():
        if type(each) is types.FunctionType and each.__code__ is code:
            cells = dict(zip(code.co_freevars, each.__closure__, strict=True))
            function, part = cells["function"], cells["part"].cell_contents
            if part not in left_out:
                name = "--check-training" if part == module.COMPARING else part
                function.cell_contents = timed(function.cell_contents, name)


def job(arguments):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    spent, marks = Counter(), []

    def after_step(*_):
        if not marks:
            time_parts(spent)
        marks.append((time.thread_time(), dict(spent)))

    register_optimizer_step_post_hook(after_step)
    sys.argv = [str(TITAN), *arguments]
    runpy.run_path(str(TITAN), run_name="__main__")
    (start, _), (end, parts) = marks[0], marks[-1]
    shares = {part: seconds / (end - start) for part, seconds in parts.items()}
    sys.stdout.write(f"shares {json.dumps(shares)}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default="130")
    steps = ["--training.steps", parser.parse_args().steps]
    sys.path.insert(0, str(TESTS / "support"))
    from jobs import framework_python, sanitize, torchrun

    script, python = Path(__file__).absolute(), framework_python("torchtitan")
    for layout, arguments in LAYOUTS.items():
        command = torchrun(2, script, "--job", *steps, *arguments, python=python)
        with tempfile.TemporaryDirectory() as folder:
            outcome = sanitize(command, Path(folder), "--check-training", timeout=1200)
        ranks = [json.loads(text) for text in re.findall(r"shares (\{.*\})", outcome.stdout)]
        if outcome.status or not ranks:
            sys.exit(outcome.stderr)
        shares = {part: statistics.mean(each.get(part, 0) for each in ranks) for part in ranks[0]}
        flag = shares.pop("--check-training")
        print(f"{layout}: --check-training {flag:.2%}, default checks {sum(shares.values()):.2%}")
        for part, share in shares.items():
            print(f"    {share:.3%}  {part}")


if __name__ == "__main__":
    job(sys.argv[2:]) if sys.argv[1:2] == ["--job"] else main()
