"""Fingerprints on a CUDA device, and on NCCL with ranks that share it."""

import json
import time
from pathlib import Path

import pytest
import torch
from jobs import COMMSAN, NCCL_ON_LOOPBACK, execute, marked_lines, sanitize, torchrun

import commsan
from commsan.recorder.fingerprints.measure import Measurement

pytestmark = pytest.mark.gpu

PROGRAMS = Path(__file__).parent / "programs.py"


def command(function, **options):
    return torchrun(2, PROGRAMS, "--on-gpu", function, json.dumps(options))


def record(folder, function, **options):
    return sanitize(
        command(function, **options), folder, "--fingerprint", env=NCCL_ON_LOOPBACK, timeout=100
    )


def measured(tensor):
    measurement = Measurement([tensor])
    torch.cuda.synchronize()
    assert measurement.is_ready()
    return measurement.value


@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool],
)
@pytest.mark.parametrize("length", [0, 5, 100_003, 40_000_001])
def test_the_device_and_the_host_agree(dtype, length):
    values = torch.rand(length + 1) * 9
    values[3:4] = torch.nan if dtype.is_floating_point else 0
    values = values.to(dtype)

    digest, norm, count = measured(values.cuda()[1:])
    assert (digest, pytest.approx(norm, rel=1e-2, nan_ok=True), count) == measured(values[1:])


def test_measuring_does_not_wait_for_the_device():
    values = torch.rand(1 << 20, device="cuda")
    before = measured(values)
    torch.cuda._sleep(4_000_000_000)
    measurement = Measurement([values])
    values.zero_()

    assert not measurement.is_ready() and not torch.cuda.current_stream().query()
    while not measurement.is_ready():
        time.sleep(0.01)
    assert measurement.value == before


def test_a_healthy_job_has_no_finding(tmp_path):
    job = record(tmp_path, "everything")

    assert (job.status, job.errors, job.report["gaps"]) == (0, [], []), job.stderr


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_compare_names_the_rank_and_the_line(wrap, tmp_path):
    plain = execute(command("train", wrap=wrap), tmp_path, NCCL_ON_LOOPBACK, timeout=100)
    same = record(tmp_path / "same", "train", wrap=wrap)
    changed = record(tmp_path / "changed", "train", wrap=wrap, change=[1, 3, 0.5])

    assert (same.status, same.report["gaps"]) == (0, []), same.stderr
    assert same.stdout == plain.stdout != ""
    root = commsan.compare(same.out, changed.out).root_cause
    assert (root.ranks, root.certainty) == ((1,), "proven")
    assert root.sites[0].line in marked_lines(PROGRAMS, "backward")


def test_compare_finds_two_runs_of_one_job_the_same(tmp_path):
    runs = [record(tmp_path / name, "train", wrap="ddp").out for name in ("first", "second")]
    compared = execute([*COMMSAN, "compare", "--format", "json", *runs], tmp_path)

    report = json.loads(compared.stdout)
    assert (compared.status, report["findings"], report["gaps"]) == (0, [], [])


def test_nan_is_traced_to_its_rank(tmp_path):
    job = record(tmp_path, "train", change=[1, 2, "nan"])

    assert [(f["cause"], f["ranks"]) for f in job.errors] == [("data.non-finite", [1])], job.stderr


def test_a_send_buffer_that_is_written_in_flight_is_a_corrupted_message(tmp_path):
    job = record(tmp_path, "overtaken_send")

    texts = [each["summary"] for f in job.errors for each in (f, *f["fallout"])]
    assert any(text.startswith("message 2 from rank 0 to rank 1 arrived") for text in texts), texts
