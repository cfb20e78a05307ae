"""An optimizer that steps on DDP's parameters although their gradients were never reduced."""

import re
from pathlib import Path

import pytest
from fault_suite import launch, shared_on_gpu
from jobs import marked_lines, sanitize

PROGRAM = Path(__file__).with_name("ddp_unreduced.py")
# The step, and words of the fix.
FAULTY = {
    "through_module": (1, "calling the DDP wrapper"),
    "through_the_old_name": (1, "calling the DDP wrapper"),
    "generator_only": (1, "calling the DDP wrapper"),
    "accumulation_off_by_one": (1, "outside no_sync()"),
    "converted_after_wrapping": (1, "before you wrap it"),
    "unfrozen_after_wrapping": (3, "in DDP again"),
    "head_replaced": (1, "in DDP again"),
    "functional_gradients": (1, "Call backward()"),
}
CORRECT = re.findall(r"^def (ok_\w+)", PROGRAM.read_text(), re.MULTILINE)


@pytest.fixture(scope="module", params=[pytest.param({}, id="gloo"), shared_on_gpu("unreduced")])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unreduced")
    return sanitize(launch(2, PROGRAM, *FAULTY, *CORRECT), folder, env=request.param)


def replicas(job, name):
    totals = re.findall(rf"^{name} (\S+)$", job.stdout, re.MULTILINE)
    assert len(totals) == 2, job.stderr
    return set(totals)


def about(job, name):
    found = job.having("replica.diverged")
    return [f for f in found if any(site["function"] == name for site in f["sites"])]


@pytest.mark.parametrize("name", FAULTY)
def test_names_the_line_and_the_step(job, name):
    assert len(replicas(job, name)) == 2
    (finding,) = about(job, name)
    step, fix = FAULTY[name]
    assert (finding["severity"], finding["ranks"], finding["step"]) == ("error", [0, 1], step)
    assert {finding["sites"][0]["line"]} == marked_lines(PROGRAM, name)
    assert fix in finding["fix"][0]


@pytest.mark.parametrize("name", CORRECT)
def test_stays_quiet_where_the_replicas_are_kept_equal(job, name):
    assert len(replicas(job, name)) == 1
    assert about(job, name) == []


def test_the_job_fails_for_these_alone(job):
    assert [finding["cause"] for finding in job.errors] == ["replica.diverged"] * len(FAULTY)
    assert (job.status, job.report["action"]) == (1, "fix")
    assert not [gap for gap in job.report["gaps"] if "stopped recording" in gap["summary"]]
