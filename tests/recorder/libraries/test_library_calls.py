from pathlib import Path

import pytest
from fault_suite import launch
from jobs import sanitize

PROGRAM = Path(__file__).parent / "own_library.py"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return sanitize(launch(2, PROGRAM), tmp_path_factory.mktemp("library"))


def test_calls_are_matched_without_those_that_were_refused_or_traced(job):
    (error,) = job.errors

    assert (error["cause"], error["ranks"]) == ("collective.shape-mismatch", [0, 1])
    assert "float32[5]" in job.stderr and "float32[6]" in job.stderr
    assert job.stdout == "refused\n"


def test_the_group_is_listed_as_it_was_declared(job):
    (group,) = (group for group in job.report["groups"] if group["name"] == "tp")

    assert (group["ranks"], group["backends"], group["timeout_s"]) == ([1, 0], {"cpu": "mpi"}, 30)


def test_an_adapter_that_does_not_fit_is_a_gap(job):
    gaps = " ".join(gap["summary"] for gap in job.report["gaps"])

    assert "cannot follow this version of newer (AttributeError" in gaps
    assert "a new library" in gaps


def test_a_torchcomms_that_does_not_fit_is_a_gap_only_where_it_is_used(job):
    gaps = [gap for gap in job.report["gaps"] if "torchcomms" in gap["summary"].lower()]

    assert [gap["ranks"] for gap in gaps] == [[1], [1]]
