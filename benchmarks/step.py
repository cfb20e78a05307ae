"""What each mode costs a torchtitan step, in runs that alternate with bare ones.

    python benchmarks/step.py [--rounds 3] [--modes run,DETAIL] [-- TORCHTITAN ARGUMENTS]

It needs `make frameworks` and two idle cores. A run's figure is the median wall time of its steps.

Whole runs can differ by a tenth on a shared machine. The mode "alternate" instead pauses the
recorder on every other step of one run, and gives the median ratio of neighbouring steps.
"""

import argparse
import itertools
import os
import re
import runpy
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

TESTS = Path(__file__).parent.parent / "tests"
JOB = TESTS / "run" / "frameworks" / "jobs" / "titan_llama.py"
WARM_UP, STEPS = 6, 46
OPT_IN = ("protect", "strict", "fingerprint", "check-training")
FLAGS = {"run": [], **{flag: [f"--{flag}"] for flag in OPT_IN}}


def job(arguments):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    times = defaultdict(list)  # torchtitan's optimizer holds others
    alternates, journals = "ALTERNATE" in os.environ, [None]

    def after_step(optimizer, *_):
        times[optimizer].append(time.perf_counter())
        if alternates and optimizer is next(iter(times)):
            session = sys.modules["_commsan.recorder.session"].session
            session.journal, journals[0] = journals[0], session.journal

    register_optimizer_step_post_hook(after_step)
    sys.argv = [str(JOB), "--training.steps", str(3 * STEPS if alternates else STEPS), *arguments]
    runpy.run_path(str(JOB), run_name="__main__")
    marks = next(iter(times.values()))[WARM_UP:]
    steps = [b - a for a, b in itertools.pairwise(marks)]
    if alternates:  # WARM_UP is even, so the first of these was not recorded
        steps = [on / off for off, on in zip(steps[::2], steps[1::2], strict=False)]
    sys.stdout.write(f"cost {statistics.median(steps)}\n")


def measure(mode, arguments):
    sys.path.insert(0, str(TESTS / "support"))
    from jobs import execute, framework_python, sanitize, torchrun

    python = framework_python("torchtitan")
    command = torchrun(2, Path(__file__).absolute(), "--job", *arguments, python=python)
    with tempfile.TemporaryDirectory() as folder:
        if mode == "alternate":
            outcome = sanitize(command, Path(folder), env={"ALTERNATE": "1"})
        elif mode in FLAGS:
            outcome = sanitize(command, Path(folder), *FLAGS[mode])
        else:
            detail = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"} if mode == "DETAIL" else {}
            outcome = execute(command, Path(folder), detail)
    costs = re.findall(r"cost (\S+)", outcome.stdout)
    if not costs:
        print(mode, "breaks the job:", *re.findall(r"\w+Error: .*", outcome.stderr)[:1])
    return statistics.mean(map(float, costs)) if costs else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--modes", default=",".join([*FLAGS, "DETAIL"]))
    options, arguments = parser.parse_known_args()
    arguments = [word for word in arguments if word != "--"]
    if options.modes == "alternate":
        print(f"a recorded step takes {measure('alternate', arguments):.3f} times its neighbour")
        return
    costs = defaultdict(list)
    for _, mode in itertools.product(range(options.rounds), ["bare", *options.modes.split(",")]):
        if cost := measure(mode, arguments):
            costs[mode].append(cost)
    for mode, each in costs.items():
        ratio = statistics.median(a / b for a, b in zip(each, costs["bare"], strict=False))
        print(f"{mode}: {ratio:.3f} times;", *(f"{cost * 1e3:.1f}" for cost in each), "ms")


if __name__ == "__main__":
    job(sys.argv[2:]) if sys.argv[1:2] == ["--job"] else main()
