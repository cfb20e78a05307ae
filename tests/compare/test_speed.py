"""A step time that got worse, and what only looks like one. The times are all made up."""

import random
from datetime import datetime, timedelta

import pytest
from curves import compared, means
from hypothesis import given, settings
from hypothesis import strategies as st

STEPS = 400


def times(seed=0, factor=1.0, at=1, until=STEPS, noise=0.05, warm_up=5, pause_every=100):
    """Return each step's seconds, with a slow start and a pause for each checkpoint."""
    draw = random.Random(seed)
    return {
        step: 2 * draw.lognormvariate(0, noise) * (factor if at <= step <= until else 1)
        + 10 * (step <= warm_up)
        + 60 * (step % pause_every == 0)
        for step in range(1, STEPS + 1)
    }


def log(line, run):
    text, total = "", 0.0
    for step, seconds in run.items():
        total += seconds
        text += line.format(
            step=step,
            s=seconds,
            ms=1000 * seconds,
            rate=round(16_000 / seconds),
            total_ms=1000 * total,
            date=datetime(2025, 1, 31, 23, 55) + timedelta(seconds=int(total)),
            bar=timedelta(seconds=int(total)),
            epoch=step / STEPS,
        )
    return text


MEGATRON = (
    " iteration {step}/ 400 | elapsed time per iteration (ms): {ms:.1f} | lm loss: 2.0E+00 |\n"
)
LINES = {
    "Megatron": MEGATRON,
    "torchtitan": "step: {step}  loss:  2.0000  memory: 1GiB  tps: {rate:,}  tflops: 1\n",
    "NeMo": "iteration 0/9 | global_step: {step} | reduced_train_loss: 2.0 | "
    "train_step_timing in s: {s:.3f}\n",
    "DeepSpeed": "steps: {step} loss: 2.0000 iter time (s): {s:.3f} samples/sec: 9.0\n",
    "transformers": "{{'loss': 2.0, 'epoch': {epoch}}}\n 9%|#| {step}/400 [{bar}<00:01, 1it/s]\n",
    "Lightning": "\rEpoch 0: 9%|#| {step}/400 [{bar}<00:00, 1.00it/s, train_loss=2.000]\n",
    "nanoGPT": "iter {step}: loss 2.0000, time {ms:.2f}ms, mfu 1%\n",
    "per batch": "step {step} | {ms:.1f} ms/batch | loss 2.0\n",
    "JSON": '{{"step": {step}, "loss": 2.0, "step_time": {s}}}\n',
    "rate": "Step: {step} | Loss: 2.00 | Tokens per second: {rate}\n",
    "timestamps": "{date},000 - root - INFO - step {step} loss 2.0\n",
    "W&B": '{{"_step": {step}, "lm loss": 2.0, "iteration-time": {s}}}\n',
}


@pytest.mark.parametrize("name", LINES)
def test_each_way_of_showing_time(name):
    good = log(LINES[name], times())
    report = compared(good, log(LINES[name], times(seed=1)))
    assert report.findings == () and report.scope.endswith("and the step time")
    [finding] = compared(good, log(LINES[name], times(seed=1, factor=3))).findings
    assert (finding.cause, finding.severity) == ("process.slower", "warning")
    ratio, _, rest = finding.summary.partition(" takes ")[2].partition(" ")
    assert float(ratio) == pytest.approx(3, abs=0.15)
    assert rest == "times as long as in good.log, from the start"


def test_a_slowdown_on_the_way_names_its_step_and_is_charted():
    report = compared(log(MEGATRON, times()), log(MEGATRON, times(1, factor=1.3, at=250)))
    [finding] = report.findings
    assert int(finding.summary.partition("from about step ")[2]) == pytest.approx(250, abs=3)
    assert [curve.metric for curve in report.curves[2:]] == ["step time"] * 2


@pytest.mark.parametrize("name", ["Megatron", "timestamps"])
@pytest.mark.parametrize(
    "look_alike",
    [
        {"warm_up": 150},
        {"pause_every": 25},
        {"noise": 0.2},
        {"factor": 1.04},
        {"factor": 2, "at": 100, "until": 300},
        {"factor": 2, "at": 385},
    ],
    ids=["long warm-up", "more pauses", "noise", "other nodes", "it passes", "last steps"],
)
def test_look_alikes_are_quiet(name, look_alike):
    report = compared(log(LINES[name], times()), log(LINES[name], times(1, **look_alike)))
    assert report.findings == () and report.scope.endswith("and the step time")


def test_evaluation_in_every_other_interval_is_quiet():
    assert compared(log(MEGATRON, times()), log(MEGATRON, times(1, pause_every=2))).findings == ()


def test_means_that_hold_pauses_are_compared_with_the_same_steps():
    run = times(pause_every=10)
    assert compared(log(MEGATRON, run), log(MEGATRON, means(run, 10))).findings == ()


def test_a_time_since_the_start_is_no_step_time():
    line = "step {step} loss 2.0, time {total_ms:.0f}ms\n"
    report = compared(log(line, times()), log(line, times(warm_up=60)))
    assert report.findings == () and "step time" not in report.scope


def test_a_faster_run_or_a_larger_batch_is_a_note():
    good, slow = log(MEGATRON, times()), log(MEGATRON, times(1, factor=1.5))
    [finding] = compared(slow, good).findings
    assert finding.severity == "note" and finding.summary.startswith("in good.log")
    batch = "  global_batch_size ...... {}\n"
    finding = compared(batch.format(8) + good, batch.format(12) + slow).findings[0]
    assert finding.severity == "note" and "global_batch_size" in finding.context[-1]


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.integers(0, 10**6), st.floats(0, 0.2), st.integers(0, 80), st.integers(5, 200))
def test_whatever_the_noise_only_the_slower_run_is_reported(seed, noise, warm_up, pause_every):
    def other(factor):
        return log(MEGATRON, times(seed, factor, 1, STEPS, noise, warm_up, pause_every))

    good = log(MEGATRON, times(seed + 1, noise=noise))
    assert compared(good, other(1)).findings == ()
    assert [finding.cause for finding in compared(good, other(1.5)).findings] == ["process.slower"]
