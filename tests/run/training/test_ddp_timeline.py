"""The states of DDP's calls in the report, although no wait for them is recorded."""

from pathlib import Path

from fault_suite import launch
from jobs import sanitize

PROGRAM = Path(__file__).with_name("ddp_leaves_early.py")


def reductions(job, rank):
    calls = job.report["timeline"]
    return [call["state"] for call in calls if (call["rank"], call["kind"]) == (rank, "all_reduce")]


def test_a_finished_job_has_finished_its_calls(tmp_path):
    job = sanitize(launch(2, PROGRAM, "4"), tmp_path)
    assert reductions(job, 0) == reductions(job, 1) == ["completed"] * 4, job.stderr


def test_only_the_call_that_a_rank_never_made_is_unfinished(tmp_path):
    job = sanitize(launch(2, PROGRAM, "3"), tmp_path)
    assert reductions(job, 0) == ["completed"] * 3 + ["issued"], job.stderr
    assert reductions(job, 1) == ["completed"] * 3
