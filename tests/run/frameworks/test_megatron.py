"""megatron-core: its interleaved pipeline, which before 0.18 frees a send's buffer before its wait,
and the parameters that its tensor- and data-parallel ranks must hold alike.
"""

import re
from pathlib import Path

import pytest
from jobs import assert_unharmed, execute, framework_python, marked_lines, sanitize, torchrun

JOB = Path(__file__).parent / "jobs" / "megatron_vpp.py"
LAYER_NORM = JOB.with_name("megatron_layer_norm.py")
RIGHT_LOSSES = [1.261359, 1.028754, 0.843488]


def train(release, folder, *arguments, flags=()):
    python = framework_python(f"megatron-{release}")
    job = sanitize(torchrun(2, JOB, *arguments, python=python), folder, *flags)
    return job, [float(loss) for loss in re.findall(r"step \d loss (\S+)", job.stdout)]


def test_the_early_free_is_one_finding_with_both_lines(tmp_path):
    job, losses = train("0.12", tmp_path)

    assert len(losses) == 3
    assert job.status == 1
    (finding,) = job.errors
    assert finding["cause"] == "async.buffer-modified"
    freed, sent = finding["sites"][:2]
    assert freed["file"].endswith("schedules.py") and freed["code"].startswith("out.data =")
    assert sent["file"].endswith("p2p_communication.py") and "isend" in sent["code"]
    assert "0.18" in finding["fix"][0]


def test_protect_restores_the_losses_and_still_reports_the_bug(tmp_path):
    job, losses = train("0.12", tmp_path, flags=["--protect"])

    assert losses == pytest.approx(RIGHT_LOSSES, abs=2e-6)
    assert job.errors == []
    (finding,) = job.having("async.buffer-modified")
    assert any("--protect covered it" in line for line in finding["context"])


@pytest.mark.parametrize(
    ("release", "arguments"),
    [("0.12", ["--no-deallocate"]), pytest.param("0.18", [], marks=pytest.mark.frameworks)],
)
def test_without_the_bug_there_is_no_error(release, arguments, tmp_path):
    job, losses = train(release, tmp_path, *arguments)

    assert (job.status, job.errors) == (0, []), job.stderr
    assert losses == pytest.approx(RIGHT_LOSSES, abs=2e-6)


def train_block(release, *scenarios):
    return torchrun(4, LAYER_NORM, *scenarios, python=framework_python(f"megatron-{release}"))


@pytest.mark.frameworks
@pytest.mark.parametrize(  # the distributed optimizer of 0.12 needs Transformer Engine
    ("release", "scenarios"), [("0.12", ["plain", "bare"]), ("0.18", ["plain", "sharded", "bare"])]
)
def test_check_training_is_quiet_and_keeps_the_losses(release, scenarios, tmp_path):
    plain = execute(train_block(release, *scenarios), tmp_path / "plain")
    job = sanitize(train_block(release, *scenarios), tmp_path / "checked", "--check-training")

    assert_unharmed(job)
    assert job.stdout == plain.stdout and job.stdout.count("loss") == 6 * len(scenarios)
    assert [stage["status"] for stage in job.report["stages"]] == ["passed", "passed"]


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("release", "bloom"), [("0.12", "bloom"), ("0.18", "sharded-bloom"), ("0.18", "bare-bloom")]
)
def test_a_layer_norm_that_parts_between_ranks_is_named(release, bloom, tmp_path):
    job = sanitize(train_block(release, bloom, "stale"), tmp_path, "--check-training")

    clipped, written = sorted(job.errors, key=lambda finding: finding["ranks"])
    assert clipped["summary"].startswith("norm.weight differs between tensor-parallel ranks")
    # The distributed optimizer steps pieces, so there the gradient is not seen, only its effect.
    assert clipped["step"] == 3 + ("sharded" in bloom) and "clip" in clipped["fix"][0]
    assert clipped["sites"][0]["line"] in marked_lines(LAYER_NORM, "step")
    assert written["summary"].startswith("norm.bias on rank 3") and written["ranks"] == [3]
