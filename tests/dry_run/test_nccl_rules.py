"""A dry run follows NCCL's rules: each fault is named, and the programs that resemble it pass."""

import json
import sys
from pathlib import Path

import pytest
from jobs import COMMSAN, execute, marked_lines

PROGRAMS = Path(__file__).with_name("nccl_programs.py")
# What rank 1 returns from each correct function.
CORRECT = {
    "identity": [True, "nccl", "nccl", "nccl", "cuda:1", 4, "cuda"],
    "reductions": [0.5, 2, 1, [[0, 1], [0, 1]], 2],
    "made_up_values": [True, 5, False, True, True, True],
    "uneven_exchange": True,
    "large_tensors": [True, True, 2],
    "objects": [["0", 9], ["1", 9]],
    "both_backends": [2, 2, [0, 1]],
    "batched_receives_first": None,
    "side_stream": 2,
    "slow_rank": 2,
}


def dry_run(folder, *names):
    flags = "--out", "out", "--ranks", "2", "--allow-side-effects"
    return execute([*COMMSAN, "dry-run", *flags, "--", sys.executable, PROGRAMS, *names], folder)


@pytest.fixture(scope="module")
def correct(tmp_path_factory):
    return dry_run(tmp_path_factory.mktemp("correct"), *CORRECT)


def test_correct_programs_pass(correct):
    assert (correct.status, correct.errors) == (0, []), correct.stderr


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_sees(correct, name):
    lines = [json.loads(line) for line in correct.stdout.splitlines() if line.startswith('["')]

    assert [seen for *who, seen in lines if who == [name, 1]] == [CORRECT[name]], correct.stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("host_tensor", "backend.unsupported"),
        ("device_never_set", "device.duplicate"),
        ("receives_first", "deadlock.cycle"),
    ],
)
def test_a_fault_that_gloo_lets_pass_is_named(name, cause, tmp_path):
    job = dry_run(tmp_path, name)

    assert [error["cause"] for error in job.errors] == [cause], job.stderr
    assert marked_lines(PROGRAMS, name) <= {site["line"] for site in job.errors[0]["sites"]}
