"""The same job on a real GPU and in a dry run."""

import sys
from pathlib import Path

import pytest
from jobs import COMMSAN, NCCL_ON_LOOPBACK, execute, sanitize, torchrun
from same_calls import assert_same_calls

pytestmark = pytest.mark.gpu
SCRIPT = Path(__file__).parent / "programs" / "beside_nccl.py"


def real_and_dry(name, folder):
    real = sanitize(torchrun(2, SCRIPT, name), folder / "real", env=NCCL_ON_LOOPBACK)
    flags = ("--out", "out", "--ranks", "2", "--gpus-per-node", "1")
    dry = execute([*COMMSAN, "dry-run", *flags, "--", sys.executable, SCRIPT, name], folder / "dry")
    return real, dry


@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2", "tensor_parallel", "pipeline"])
def test_a_dry_run_makes_the_same_calls(name, tmp_path):
    real, dry = real_and_dry(name, tmp_path)

    assert (real.status, dry.status) == (0, 0), real.stderr + dry.stderr
    assert assert_same_calls(real.out, dry.out) > 10


def test_a_dry_run_refuses_the_same_arguments(tmp_path):
    real, dry = real_and_dry("odd_arguments", tmp_path)

    assert "refused" in real.stdout, real.stderr
    assert dry.stdout.splitlines() == real.stdout.splitlines(), dry.stderr
