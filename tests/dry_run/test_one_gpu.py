"""What a single process sees of its simulated GPU."""

import json
import re
import sys
from pathlib import Path

import pytest
from jobs import COMMSAN, execute

PROGRAMS = Path(__file__).parent / "programs"
SCRIPT = PROGRAMS / "on_one_gpu.py"
CHECKS = [
    name
    for name in re.findall(r"^def (\w+)\(\):", SCRIPT.read_text(), re.MULTILINE)
    if name != "reads"
]
DRY_RUN = [*COMMSAN, "dry-run", "--out", "out"]


def outcomes_of(job):
    assert job.stdout, job.stderr
    return json.loads(job.stdout.splitlines()[0])


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    command = [*DRY_RUN, "--", sys.executable, SCRIPT, *CHECKS]
    return outcomes_of(execute(command, tmp_path_factory.mktemp("one_gpu")))


@pytest.mark.parametrize("check", CHECKS)
def test_holds_in_a_dry_run(outcomes, check):
    assert not outcomes[check], outcomes[check]


@pytest.mark.gpu
def test_holds_on_a_real_gpu(tmp_path):
    checks = [name for name in CHECKS if name.startswith("as_on_gpu")]
    job = execute([sys.executable, SCRIPT, *checks], tmp_path)
    assert outcomes_of(job) == dict.fromkeys(checks, "")


def test_skipped_operators_give_the_shapes_and_dtypes_of_computed_ones(tmp_path):
    program = [sys.executable, PROGRAMS / "random_models.py"]
    computed = execute(program, tmp_path)
    skipped = execute([*DRY_RUN, "--real-limit", "2", "--", *program], tmp_path)
    assert computed.status == 0, computed.stderr
    assert skipped.stdout.splitlines() == computed.stdout.splitlines(), skipped.stderr
