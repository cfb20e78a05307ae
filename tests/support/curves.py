"""Loss curves for the tests of `compare`, and the plainest log of one."""

import math
import random
from pathlib import Path

from commsan import compare


def losses(steps=60, parts_at=None, by=0.05):
    noise = random.Random(0)
    clean = {step: 2 + 8 / (step + 1) + noise.random() for step in range(1, steps + 1)}
    return {s: loss + by * (s >= (parts_at or math.inf)) for s, loss in clean.items()}


def means(run, interval):
    ends = [step for step in run if step % interval == 0]
    windows = {end: [run[s] for s in run if end - interval < s <= end] for end in ends}
    return {end: sum(window) / len(window) for end, window in windows.items()}


def between(run, first, last):
    return {step: loss for step, loss in run.items() if first <= step <= last}


def plain(run, line="step {step} loss {loss:.6f}\n"):
    return "".join(line.format(step=step, loss=loss) for step, loss in run.items())


def compared(good, bad, suffix=".log", **options):
    for name, content in (("good", good), ("bad", bad)):
        Path(name + suffix).write_bytes(content.encode() if isinstance(content, str) else content)
    return compare(f"good{suffix}", f"bad{suffix}", **options)


def parting_step(report):
    steps = [curve.parting_step for curve in report.curves if curve.parting_step is not None]
    assert bool(steps) == bool(report.root_cause)
    return min(steps, default=None)


def parting(good, bad, **options):
    return parting_step(compared(good, bad, **options))
