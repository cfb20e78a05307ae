"""A lasting drift, against a blip after which the runs agree again."""

import math

import pytest
from curves import compared, losses, parting_step, plain


def with_spikes(run, steps, by=1.0):
    return plain({step: loss + by * (step in steps) for step, loss in run.items()})


@pytest.mark.parametrize("tolerance", [{}, {"rtol": 0.01}])
@pytest.mark.parametrize(
    ("steps", "where"), [({20}, "step 20"), ({20, 22}, "steps 20 to 22"), ({20, 40}, "step 20")]
)
def test_a_blip_is_a_warning(steps, where, tolerance):
    report = compared(plain(losses()), with_spikes(losses(), steps), **tolerance)
    [finding] = report.findings
    assert (finding.severity, parting_step(report)) == ("warning", None)
    assert f"differs briefly at {where}, and then agrees" in finding.summary
    assert ("likewise at step 40" in finding.context) == (40 in steps)


def test_one_skipped_overflow_is_a_blip():
    [finding] = compared(plain(losses()), plain(losses() | {20: math.inf})).findings
    assert finding.severity == "warning" and "inf in bad.log" in finding.summary


@pytest.mark.parametrize(
    ("steps", "by", "course"),
    [
        (range(20, 61), 0.1, "a lasting drift, from step 20 to the end; bad.log is higher"),
        (range(20, 61, 2), -0.1, "a lasting drift, from step 20 to the end; bad.log is lower"),
        (range(20, 30), 0.1, "it lasts for 10 shared steps, and then ends"),
        (range(10, 51, 8), 0.1, "it comes and goes, in 6 stretches"),
        ([58], 0.1, "too few steps follow to tell a lasting drift from a blip"),
    ],
)
def test_any_other_difference_is_an_error_that_says_how_it_went_on(steps, by, course):
    report = compared(plain(losses()), with_spikes(losses(), steps, by))
    [finding] = report.findings
    assert parting_step(report) == steps[0] and finding.context[1].startswith(course)


def test_noise_has_no_side():
    noisy = {step: loss + (-1) ** step * 1e-3 for step, loss in losses().items()}
    context = compared(plain(losses()), plain(noisy)).root_cause.context
    assert context[1].endswith("neither run stays above the other")


def test_an_early_blip_does_not_take_a_later_drifts_place():
    report = compared(plain(losses()), with_spikes(losses(parts_at=40), {10}))
    assert [finding.severity for finding in report.findings] == ["error", "warning"]
    assert parting_step(report) == 40
    assert report.root_cause.context[0].startswith("equal up to step 39, apart from blips")


@pytest.mark.parametrize(("step", "by"), [(37, 1.0), (10, 1e-6)], ids=["just before", "last digit"])
def test_the_first_sign_of_a_drift_is_no_blip(step, by):
    report = compared(plain(losses()), with_spikes(losses(parts_at=40), {step}, by))
    assert (len(report.findings), parting_step(report)) == (1, step)
