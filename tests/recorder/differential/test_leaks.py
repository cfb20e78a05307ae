import json
from pathlib import Path

import pytest
from fault_suite import launch
from jobs import sanitize

CALLS_A_ROUND = 10


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("rounds", [2000, pytest.param(100_000, marks=pytest.mark.frameworks)])
def test_native_calls_leave_nothing_behind(rounds, tmp_path):
    """A leak on any one path would be at least one block or one reference in each round."""
    command = launch(1, Path(__file__).with_name("repeating.py"), rounds)
    job = sanitize(command, tmp_path, "--recorder", "native", "--error-exitcode", "0")

    assert job.status == 0, job.stderr
    grown = json.loads(job.stdout)
    assert grown["calls"] >= 0.99 * CALLS_A_ROUND * rounds
    assert abs(grown["references"]) < 1000 and grown["blocks"] < 1000, grown
    assert grown["heap_kib"] < 2048, grown
