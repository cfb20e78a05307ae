"""The fault suite in a dry run: as it is, on Gloo, and with its tensors on GPUs, on NCCL."""

import os
import sys
from pathlib import Path

import pytest
from fault_suite import CASES, FOLDER, marks, on_simulated_gpus
from jobs import COMMSAN, SUPPORT, execute

AS_GPU_JOB = Path(__file__).parent / "programs" / "as_gpu_job.py"
# A signal may come from this machine, and a crash at shutdown from the simulation.
GAPS = ("terminated", "aborted_after_the_end")
QUICK = {("crash_sigkill", "gloo"), ("missing_stuck_loader", "nccl")}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(*run, marks=() if run in QUICK else pytest.mark.frameworks)
        for run in ((name, backend) for name in CASES for backend in ("gloo", "nccl"))
    ],
)
def test_a_dry_run_names_the_cause_the_rank_and_the_line(name, backend, tmp_path):
    case = CASES[name] if backend == "gloo" else on_simulated_gpus(name)
    if "skip" in case:
        pytest.skip(case["skip"])
    program = [FOLDER / "programs" / case["input"], *case.get("arguments", ())]
    command = [sys.executable, *([AS_GPU_JOB] if backend == "nccl" else []), *program]
    flags = ["--out", "out", "--ranks", str(case["nproc"]), *case.get("flags", ())]
    paths = [str(SUPPORT), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**case.get("env", {}), "PYTHONPATH": os.pathsep.join(paths)}

    job = execute([*COMMSAN, "dry-run", *flags, "--", *command], tmp_path, env)

    if case["cause"] == "healthy":
        assert (job.status, job.errors) == (0, []), job.stderr
    elif name in GAPS:
        assert (job.status, job.errors) == (3, []), job.stderr
    else:
        assert job.status != 0 and len(job.errors) == 1, job.stderr
        assert all(marks(case, job.errors[0]).values()), job.stderr
