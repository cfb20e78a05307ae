"""NCCL's own log shows that the real library took each call."""

import re
import sys
from pathlib import Path

import pytest
import real_nccl
from jobs import execute

EVERY_CALL = Path(__file__).with_name("every_call.py")
LOGGED = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "COLL"}


def calls(log):
    return re.findall(r"NCCL INFO (\w+): opCount .* count (\d+) ", log)


@pytest.mark.parametrize("release", real_nccl.releases())
def test_four_ranks_make_every_call(release, tmp_path):
    command = real_nccl.ranks(4, sys.executable, EVERY_CALL, options=["--logs"])
    job = execute(command, tmp_path, real_nccl.environment(release) | LOGGED)

    logs = [(tmp_path / f"rank{rank}.log").read_text() for rank in range(4)]
    assert job.status == 0, logs
    for log in logs:
        assert " ".join(map(":".join, calls(log))).startswith(
            "AllReduce:1 Broadcast:2 Reduce:3 AllGather:4 ReduceScatter:5 Send:6 Recv:6 "
            "AllReduce:7 AllReduce:8 "
        )


@pytest.mark.parametrize("release", real_nccl.releases())
def test_one_process_has_several_devices(release, tmp_path):
    command = [sys.executable, EVERY_CALL, "one-process"]
    job = execute(command, tmp_path, real_nccl.environment(release) | LOGGED)

    assert (job.status, calls(job.stdout)) == (0, [("AllReduce", "16")] * 3), job.stderr


def test_a_rank_needs_no_python(tmp_path):
    program = real_nccl.compile_program(EVERY_CALL.with_name("all_reduce.c"), tmp_path / "rank")
    command = real_nccl.ranks(2, program, options=["--bare"])
    job = execute(command, tmp_path, real_nccl.environment() | LOGGED)

    assert (job.status, calls(job.stdout)) == (0, [("AllReduce", "16")] * 2), job.stderr
