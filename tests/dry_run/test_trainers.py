"""Trainers' GPU jobs of real size run unchanged, on NCCL, in little memory and with no finding."""

import json
import re
from pathlib import Path

import pytest
from jobs import COMMSAN, execute, framework_python, sanitize, torchrun
from same_calls import assert_same_calls, described

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1200)]

JOBS = Path(__file__).parent / "trainers"
MOST_MIB = 250  # that a case may add to a rank; its smallest layer has more
CASES = {
    "plain_torch.py": (
        *("sync_batch_norm", "hook:fp16", "hook:bf16", "hook:power_sgd", "join", "profiler"),
        *("zero_redundancy", "fsdp1:full", "fsdp1:offload", "fsdp1:hybrid"),
        *("checkpoint:sync", "checkpoint:async"),
    ),
    "deepspeed_engine.py": (
        *("zero:0:fp16:Lamb", "zero:0:bf16:Lion", "zero:1:bf16", "zero:2:fp16", "zero:3:fp16"),
        *("zero:2:bf16:Adam:optimizer", "zero:3:bf16:AdamW:optimizer+param"),
        *("pipeline:0:fp16", "pipeline:1:bf16"),
    ),
    "hf_trainer.py": (
        *("publish", "small_tensors_read_back", "generate", "train:ddp:bf16:flash_attention_2"),
        *("train:ddp:fp16", "train:fsdp1:bf16", "train:fsdp2:bf16"),
        *("train:zero2:fp16", "train:zero3:bf16"),
    ),
    "lightning_trainer.py": (
        *("trainer:ddp:bf16-mixed", "trainer:fsdp:16-mixed", "trainer:deepspeed_stage_2:16-mixed"),
        *("fabric:ddp:bf16-true", "fabric:fsdp:bf16-mixed"),
    ),
}
MACHINES = ("--num_machines", "2", "--main_process_ip", "127.0.0.1")
LAUNCHES = {
    "MULTI_GPU": ("--multi_gpu",),
    "DEEPSPEED": ("--use_deepspeed", "--zero_stage", "3", *MACHINES),
    "FSDP": ("--config_file", "config.json"),
}


@pytest.fixture
def python():
    return framework_python("trainers")


def dry_run(command, folder, *flags, **env):
    """The other tests keep DeepSpeed on the CPU through a variable, which these must not have."""
    start = ["env", "-u", "DS_ACCELERATOR", *COMMSAN, "dry-run", "--out", "out", *flags, "--"]
    return execute([*start, *map(str, command)], folder, env, timeout=600)


def assert_clean(job, ranks, cases=()):
    assert (job.status, job.report["findings"], job.report["gaps"]) == (0, [], []), job.stderr
    covered = job.report["dry_run"]
    assert covered["ranks"] == ranks and covered["steps"] >= 2 and covered["calls"] > 10 * ranks
    done = re.findall(r"^done (\S+) with (\d+) MiB more$", job.stdout, re.MULTILINE)
    assert sorted(name for name, _ in done) == sorted([*cases] * ranks)
    assert [name for name, grown in done if int(grown) > MOST_MIB] == []


def assert_gap(job, words):
    assert (job.status, job.report["findings"]) == (3, []), job.stderr
    assert words in json.dumps(job.report["dry_run"]["gap"]), job.stderr


@pytest.mark.parametrize("script", CASES)
def test_jobs_run_to_their_end(script, python, tmp_path):
    job = dry_run(torchrun(2, JOBS / script, *CASES[script], python=python), tmp_path)
    assert_clean(job, 2, CASES[script])


@pytest.mark.parametrize("kind", LAUNCHES)
def test_accelerate_launches_all_its_machines(kind, python, tmp_path):
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP",
        "num_machines": 2,
        "main_process_ip": "127.0.0.1",
        "fsdp_config": {"fsdp_version": 2, "fsdp_state_dict_type": "SHARDED_STATE_DICT"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = (*LAUNCHES[kind], "--num_processes", "4", "--mixed_precision", "bf16")
    launch, case = (Path(python).with_name("accelerate"), "launch", *flags), f"train:{kind}:4"
    assert_clean(dry_run([*launch, JOBS / "accelerate_loop.py", case], tmp_path), 4, [case])


def test_lightning_starts_all_its_nodes(python, tmp_path):
    case = "trainer:ddp:16-mixed"
    job = dry_run([python, JOBS / "lightning_trainer.py", case], tmp_path, NODES="2")
    assert_clean(job, 4, [case])


@pytest.mark.parametrize(
    ("strategy", "flags", "words"),
    [("ddp", ("--ranks", "4"), "--ranks 4 --gpus-per-node 2"), ("ddp_spawn", (), "on one node")],
)
def test_nodes_that_lightning_cannot_have_are_a_gap(strategy, flags, words, python, tmp_path):
    command = [python, JOBS / "lightning_trainer.py", f"trainer:{strategy}:16-mixed"]
    assert_gap(dry_run(command, tmp_path, *flags, NODES="2"), words)


def test_deepspeeds_own_launcher_stops_at_steps(python, tmp_path):
    launch = (Path(python).with_name("deepspeed"), "--num_gpus", "2", "--no_local_rank")
    command = [*launch, JOBS / "deepspeed_engine.py", "zero:3:fp16:Adam:optimizer"]
    job = dry_run(command, tmp_path, "--steps", "2")
    assert_clean(job, 2)
    assert job.report["dry_run"]["steps"] == 2


def test_offloading_to_nvme_is_a_gap(python, tmp_path):
    job = dry_run(torchrun(2, JOBS / "deepspeed_engine.py", "nvme", python=python), tmp_path)
    assert_gap(job, "NVMe")


def test_a_skipped_batch_is_traced_to_its_rank(python, tmp_path):
    command = torchrun(3, JOBS / "on_either.py", "zero:3", python=python)
    job = dry_run(command, tmp_path, "--real-limit", "1", SKIP_BATCH="1")
    assert [finding["ranks"] for finding in job.errors] == [[1]], job.stderr


def without_gathered(op):
    """On Gloo accelerate gathers into a list, and on NCCL into one tensor."""
    return described(op).partition("->")[0] if op.kind == "all_gather" else described(op)


@pytest.mark.parametrize("case", ["zero:2", "zero:3", "trainer"])
def test_the_calls_are_those_of_a_real_run(case, python, tmp_path):
    command = torchrun(2, JOBS / "on_either.py", case, python=python)
    real = sanitize(command, tmp_path / "real", env={"CUDA_VISIBLE_DEVICES": ""})
    dry = dry_run(command, tmp_path / "dry", "--real-limit", "1")
    assert real.status == 0, real.stderr
    assert_clean(dry, 2)
    describe = without_gathered if case == "trainer" else described
    assert assert_same_calls(real.out, dry.out, describe) > 30
