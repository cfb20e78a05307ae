"""Snapshots of jobs on real NCCL, with its RAS service, torch's dump pipe and nvidia-smi."""

import contextlib
import json

import pytest
from jobs import (
    COMMSAN,
    NCCL_ON_LOOPBACK,
    NCCL_PROGRAMS,
    execute,
    in_background,
    marked_lines,
    torchrun,
)
from ports import free_port

from commsan import diagnose
from commsan.collect.snapshot.spy import find_spy

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spy(), reason="needs py-spy")]


@contextlib.contextmanager
def snapshot_of(name, ranks, folder, has_pipe=True):
    """Yield the job, which must still run, and what was stored of it."""
    env = NCCL_ON_LOOPBACK | {
        "READY_PREFIX": "ready",
        "NCCL_RAS_ENABLE": "1",
        "NCCL_RAS_ADDR": f"127.0.0.1:{free_port()}",
        "TORCH_FR_DUMP_TEMP_FILE": f"{folder}/dump_",
    }
    if has_pipe:
        env["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"] = f"{folder}/pipe_"
    with in_background(torchrun(ranks, NCCL_PROGRAMS, name), folder, ranks, env) as job:
        taken = execute([*COMMSAN, "snapshot", "--out", "out", "--pid", str(job.pid)], folder)
        assert (taken.status, job.poll()) == (0, None), taken.stderr
        (stored,) = taken.out.glob("*/snapshot.json")
        yield job, json.loads(stored.read_text())


def test_every_source_is_collected_and_names_the_absent_rank(tmp_path):
    with snapshot_of("absent", 3, tmp_path) as (_, stored):
        assert len(stored["ras"]) == 2 and "NVIDIA" in stored["nvidia_smi"][1]
    report = diagnose(tmp_path / "out")

    assert len(list(tmp_path.glob("out/*/rank_*"))) == 3
    assert [(f.cause, f.ranks) for f in report.findings] == [("collective.missing-rank", (2,))]
    assert report.root_cause.sites[0].line in marked_lines(NCCL_PROGRAMS)


@pytest.mark.parametrize(
    ("name", "ranks", "has_pipe", "cause", "culprits"),
    [
        ("absent", 3, False, "collective.missing-rank", (2,)),
        ("other_collective", 3, True, "collective.op-mismatch", (1,)),
        ("both_receive", 2, True, "deadlock.cycle", (0, 1)),
    ],
)
def test_a_hang_is_explained(name, ranks, has_pipe, cause, culprits, tmp_path):
    with snapshot_of(name, ranks, tmp_path, has_pipe):
        root = diagnose(tmp_path / "out").root_cause

    assert (root.cause, root.ranks) == (cause, culprits)


def test_a_slow_job_is_left_alone(tmp_path):
    with snapshot_of("slow_until_told", 2, tmp_path) as (job, _):
        (tmp_path / "enough").touch()
        assert job.wait(60) == 0

    assert diagnose(tmp_path / "out").root_cause is None
