"""Correct training on a GPU gets no finding, and the results that it has without commsan."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from jobs import NCCL_ON_LOOPBACK, ROOT, assert_unharmed, execute, sanitize, torchrun_as_hosts

pytestmark = pytest.mark.gpu

LOOPS = Path(__file__).with_name("cuda_loops.py")
FRAMEWORKS = ROOT / "tests" / "run" / "frameworks" / "jobs"
JOBS = {
    "eager": (LOOPS, "scaled_and_pinned", "fsdp1", "fsdp2_recomputed", "ordered_by_events"),
    "graphed": (LOOPS, "graphed"),
    "compiled": (LOOPS, "compiled"),
    "lightning": (FRAMEWORKS / "lightning_ddp.py",),
    "transformers": (FRAMEWORKS / "hf_trainer.py",),
}
OPT_IN = ("--strict", "--protect", "--check-training", "--fingerprint", "--nccl-plugin=device")


def results(job):
    return sorted(line for line in job.stdout.splitlines() if line.startswith(("result", "step")))


@pytest.mark.timeout(720)
@pytest.mark.parametrize("name", JOBS)
def test_training_is_quiet_and_unchanged(name, tmp_path):
    if JOBS[name][0] != LOOPS and not find_spec(name):
        pytest.skip(f"needs {name}")
    plain = execute(torchrun_as_hosts(2, *JOBS[name]), tmp_path / "plain", NCCL_ON_LOOPBACK)
    assert plain.status == 0, plain.stderr

    for mode, flags in {"default": (), "opt-in": OPT_IN}.items():
        command = torchrun_as_hosts(2, *JOBS[name])
        job = sanitize(command, tmp_path / mode, *flags, env=NCCL_ON_LOOPBACK)
        assert_unharmed(job)
        assert results(job) == results(plain) != []
        assert not [gap for gap in job.report["gaps"] if "bug" in gap["remedy"]], job.stderr
