"""Findings carry the training step, however the loop is written."""

from pathlib import Path

import pytest
from fault_suite import launch, shared_on_gpu
from jobs import only_error, sanitize

PROGRAM = Path(__file__).with_name("ddp_and_fsdp_steps.py")
STEPS = {
    "after_three_steps": (3, "after step 3"),
    "within_the_fourth": (4, "in step 4"),
    "evaluation_between_steps": (3, "after step 3"),
    "accumulation": (3, "in step 3"),
    "two_optimizers": (3, "in step 3"),
    "a_new_optimizer": (6, "after step 6"),
    "nested_optimizers": (3, "after step 3"),
    "overflowing_scaler": (3, "after step 3"),
    "fsdp1": (4, "in step 4"),
    "fsdp2_with_recomputation": (3, "after step 3"),
    "no_optimizer": (None, "collective"),
}


@pytest.fixture(scope="module", params=[pytest.param({}, id="gloo"), shared_on_gpu("steps")])
def job(request, tmp_path_factory):
    return sanitize(launch(2, PROGRAM, *STEPS), tmp_path_factory.mktemp("steps"), env=request.param)


@pytest.mark.parametrize("name", STEPS)
def test_a_finding_has_its_step(job, name):
    found = [f for f in job.errors if name in {site["function"] for site in f["sites"]}]
    step, words = STEPS[name]
    assert [finding["step"] for finding in found] == [step], job.stderr
    assert words in " ".join([found[0]["summary"], *found[0]["context"]])


def test_an_exception_has_its_step(tmp_path):
    finding = only_error(sanitize(launch(2, PROGRAM, "raises"), tmp_path), "process.exception", [1])

    assert (finding["step"], finding["context"]) == (4, ["in step 4"])
