"""torchtitan and megatron-core as they are written for GPUs, and beside real runs on Gloo."""

import pytest
import titan_files
from jobs import COMMSAN, ROOT, assert_unharmed, execute, framework_python, sanitize, torchrun
from same_calls import assert_same_calls, calls_in

from commsan.simulation.options import REAL_BYTES

JOBS = ROOT / "tests" / "run" / "frameworks" / "jobs"
EAGER = {"TORCHDYNAMO_DISABLE": "1"}


def dry_run(command, folder, *flags):
    return execute([*COMMSAN, "dry-run", "--out", "out", *flags, "--", *command], folder)


def assert_covered(job, ranks, *warnings):
    assert_unharmed(job, *warnings)
    assert (job.report["dry_run"]["ranks"], job.report["dry_run"]["steps"]) == (ranks, 2)


def assert_faithful(real, dry):
    assert real.status == 0, real.stderr
    assert assert_same_calls(real.out, dry.out) > 100
    ops = [op for ops in calls_in(dry.out).values() for op in ops]
    assert any(2 * each.numel > REAL_BYTES for op in ops for each in op.inputs or ())


def degrees(**given):
    return [f"--parallelism.{name}_degree={degree}" for name, degree in given.items()]


def titan(ranks, folder, arguments, entry_point=titan_files.ENTRY_POINT):
    titan_files.write_files(folder, length=128)
    arguments = [*arguments, "--training.steps=2", "--lr_scheduler.warmup_steps=1"]
    return torchrun(ranks, *entry_point, *arguments, python=framework_python("torchtitan"))


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "arguments",
    [
        degrees(tensor_parallel=2, pipeline_parallel=2),
        [*degrees(data_parallel_replicate=2), "--activation_checkpoint.mode=full"],
        [
            *degrees(pipeline_parallel=2),
            "--parallelism.pipeline_parallel_schedule=ZBVZeroBubble",
            "--activation_checkpoint.mode=none",
        ],
        [*degrees(tensor_parallel=2), "--checkpoint.enable", "--checkpoint.interval=1"],
    ],
    ids=["tp-pp", "hsdp", "fsdp-zero-bubble", "fsdp-tp-checkpoint"],
)
def test_torchtitan_makes_the_calls_of_a_real_run(arguments, tmp_path):
    on_cpu = (JOBS / "titan_on_cpu.py", *titan_files.ENTRY_POINT[2:])
    dry = dry_run(titan(4, tmp_path / "dry", arguments), tmp_path / "dry")
    real = sanitize(titan(4, tmp_path / "real", arguments, on_cpu), tmp_path / "real")

    assert_covered(dry, 4)
    assert_faithful(real, dry)
    assert not (tmp_path / "dry" / "outputs").exists()


@pytest.mark.frameworks
def test_context_parallel_attention_makes_its_calls_for_gpus(tmp_path):
    job = dry_run(titan(2, tmp_path, [*degrees(context_parallel=2), "--compile.enable"]), tmp_path)

    assert_covered(job, 2)
    # Each of six layers passes on its keys' and values' gradients, in float32, once for each rank.
    passed = [op for ops in calls_in(job.out).values() for op in ops if op.kind == "all_to_all"]
    assert [op.inputs[0].dtype for op in passed if op.rank == 0] == ["float32"] * (2 * 6 * 2)


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("name", "flavor"), [("qwen3", "debugmodel_moe"), ("deepseek_v3", "debugmodel")]
)
def test_tokens_are_sent_to_experts(name, flavor, tmp_path):
    model = [f"--model.name={name}", f"--model.flavor={flavor}", *degrees(expert_parallel=2)]
    job = dry_run(titan(2, tmp_path, [*model, "--activation_checkpoint.mode=full"]), tmp_path)

    assert_covered(job, 2)
    passed = [op for ops in calls_in(job.out).values() for op in ops if op.kind == "all_to_all"]
    assert {op.inputs[0].dtype for op in passed} == {"int64", "bfloat16"}  # counts, and tokens


def megatron(release, ranks, *arguments, script="megatron_gpt.py"):
    python = framework_python(f"megatron-{release}")
    return torchrun(ranks, JOBS / script, *arguments, python=python)


def test_megatrons_freed_send_buffer_is_found(tmp_path):
    job = dry_run(megatron("0.12", 2, "--tp=1", "--fused"), tmp_path)

    assert_covered(job, 2, "async.buffer-modified")  # stock NCCL keeps the memory
    (finding,) = job.having("async.buffer-modified")
    freed, sent = finding["sites"][:2]
    assert freed["file"].endswith("schedules.py") and freed["code"].startswith("out.data =")
    assert sent["file"].endswith("p2p_communication.py") and "isend" in sent["code"]


@pytest.mark.frameworks
@pytest.mark.parametrize(  # the distributed optimizer of 0.12 needs Transformer Engine
    ("release", "arguments"),
    [("0.12", ["--no-deallocate"]), ("0.18", []), ("0.18", ["--sharded", "--tp=1"])],
)
def test_megatron_makes_the_calls_of_a_real_run(release, arguments, tmp_path):
    job = (release, 4, "--width=256", *arguments)
    dry = dry_run(megatron(*job), tmp_path / "dry")
    real = sanitize(megatron(*job, script="megatron_gpt_on_cpu.py"), tmp_path / "real", env=EAGER)

    assert_covered(dry, 4)
    assert_faithful(real, dry)
