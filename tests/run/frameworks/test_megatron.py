"""megatron-core's interleaved pipeline, which before 0.18 frees a send's buffer before its wait."""

import re
from pathlib import Path

import pytest
from jobs import framework_python, sanitize, torchrun

JOB = Path(__file__).parent / "jobs" / "megatron_vpp.py"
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
