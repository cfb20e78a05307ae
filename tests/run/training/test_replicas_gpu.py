"""--check-training on NCCL, with ranks that share one GPU."""

from pathlib import Path

import pytest
from fault_suite import ON_GPU, launch
from jobs import assert_unharmed, only_error, sanitize

pytestmark = pytest.mark.gpu

PROGRAM = Path(__file__).with_name("ddp_replicas.py")


def run(name, folder):
    return sanitize(launch(3, PROGRAM, name), folder, "--check-training", env=ON_GPU)


def test_a_learning_rate_is_traced_to_its_rank(tmp_path):
    finding = only_error(run("scheduler_on_one_rank", tmp_path), "replica.diverged", [0])
    assert finding["step"] == 3 and "learning rates" in finding["summary"]


def test_a_shared_seed_is_seen_in_batches_on_the_device(tmp_path):
    assert_unharmed(run("shared_seed", tmp_path), "input.duplicated")


def test_comparing_never_synchronises(tmp_path):
    job = run("without_synchronising", tmp_path)

    assert_unharmed(job)
    assert [stage["status"] for stage in job.report["stages"]] == ["passed", "passed"]
