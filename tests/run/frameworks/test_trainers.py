"""Real frameworks stay quiet and unchanged, and a batch that one rank skips is traced to it."""

import re
from pathlib import Path

import pytest
from jobs import execute, framework_python, marked_lines, only_error, sanitize, torchrun

pytestmark = pytest.mark.frameworks

JOBS = Path(__file__).parent / "jobs"
PIPELINE = ["--parallelism.pipeline_parallel_degree", "2"]
# The environment, the script, its arguments, and the ranks of a sound and of a faulty run.
RECIPES = {
    "titan-fsdp": ("torchtitan", "titan_llama.py", [], 2, 3),
    "titan-pipeline": ("torchtitan", "titan_llama.py", PIPELINE, 2, 2),
    "titan-both": ("torchtitan", "titan_llama.py", PIPELINE, 4, 4),
    "zero-2": ("trainers", "deepspeed_zero.py", ["2"], 2, 3),
    "zero-3": ("trainers", "deepspeed_zero.py", ["3"], 2, 3),
    "accelerate": ("trainers", "accelerate_loop.py", [], 2, 3),
    "transformers": ("trainers", "hf_trainer.py", [], 2, 3),
    "lightning": ("trainers", "lightning_ddp.py", [], 2, 3),
}
# What --check-training can compare, where that is not both weights and batches.
COMPARED = {
    "titan-fsdp": ["batches"],
    "titan-pipeline": [],
    "titan-both": ["batches"],
    "zero-3": ["batches"],
}


def losses(job):
    return sorted(re.findall(r"step \d+ loss -?\d+\.\d{6}", job.stdout))


@pytest.mark.parametrize("name", RECIPES)
def test_no_alarm_and_the_same_losses(name, tmp_path):
    environment, script, arguments, ranks, _ = RECIPES[name]
    python = framework_python(environment)
    plain = execute(torchrun(ranks, JOBS / script, *arguments, python=python), tmp_path)
    for flags in ([], ["--check-training"]):
        job = sanitize(torchrun(ranks, JOBS / script, *arguments, python=python), tmp_path, *flags)

        assert job.status == 0, job.stderr
        alarms = [f for f in job.report["findings"] if f["severity"] != "note"]
        assert [f for f in alarms if f["cause"] != "process.slow"] == [], job.stderr
        assert losses(job) == losses(plain) != []
    passed = [stage["name"] for stage in job.report["stages"] if stage["status"] == "passed"]
    assert passed == COMPARED.get(name, ["weights", "batches"]), job.stderr


@pytest.mark.parametrize("stage", ["1", "2"])
def test_a_weight_that_drifts_under_zero_is_traced_to_its_rank(stage, tmp_path):
    command = torchrun(3, JOBS / "deepspeed_zero.py", stage, python=framework_python("trainers"))
    job = sanitize(command, tmp_path, "--check-training", env={"DRIFT": "1"})

    finding = only_error(job, "replica.diverged", [1])
    assert finding["summary"].startswith("2.bias") and finding["step"] == 2


@pytest.mark.parametrize("name", RECIPES)
def test_a_skipped_batch_is_traced_to_its_rank(name, tmp_path):
    environment, script, arguments, _, ranks = RECIPES[name]
    command = torchrun(ranks, JOBS / script, *arguments, python=framework_python(environment))
    job = sanitize(command, tmp_path, env={"SKIP_BATCH": "1"})

    assert job.status != 0
    (root,) = job.errors
    assert root["ranks"] == [1], job.stderr
    named = {site["line"] for site in root["sites"][:4] if site["file"].endswith(script)}
    assert named & marked_lines(JOBS / script), job.stderr
