"""The output of real torchrun jobs on Gloo."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import commsan

pytest.importorskip("torch")
JOB = Path(__file__).with_name("faulty_job.py")


def run(folder, fault, *options, **variables):
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1"}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    store = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with (folder / "job.log").open("w") as log:
        command = [*launcher, *store, *options, JOB, fault]
        subprocess.run(command, stdout=log, stderr=log, env=os.environ | variables, cwd=folder)
    return commsan.diagnose(folder / "job.log").root_cause


def test_exception_in_the_merged_log_and_in_the_log_dir(tmp_path):
    merged = run(tmp_path, "exception", "--tee=3", "--log-dir=tree")
    for root in (merged, commsan.diagnose(tmp_path / "tree").root_cause):
        assert (root.summary, root.ranks) == ("rank 1 raised KeyError: 'label'", (1,))
        assert root.sites[0].code == 'return {}["label"]'


def test_segfault_has_its_rank_and_line(tmp_path):
    root = run(tmp_path, "segfault")
    assert (root.cause, root.ranks, root.sites[0].function) == ("process.crash", (1,), "load")


def test_stuck_rank_is_the_silent_one(tmp_path):
    root = run(tmp_path, "stuck")
    assert (root.cause, root.ranks) == ("collective.missing-rank", (1,))


def test_logged_exception_is_no_error(tmp_path):
    assert run(tmp_path, "caught") is None
    assert "ConnectionResetError" in (tmp_path / "job.log").read_text()


@pytest.mark.parametrize(
    ("rank", "cause"), [(0, "rendezvous.port-in-use"), (1, "rendezvous.unreachable")]
)
def test_a_port_that_is_held_and_not_served(tmp_path, rank, cause):
    with socket.socket() as held, (tmp_path / "job.log").open("w") as log:
        held.bind(("127.0.0.1", 0))
        code = (
            "import datetime, torch.distributed as dist; "
            f"dist.init_process_group('gloo', 'tcp://127.0.0.1:{held.getsockname()[1]}', "
            f"datetime.timedelta(seconds=1), world_size=2, rank={rank})"
        )
        subprocess.run([sys.executable, "-c", code], stdout=log, stderr=log)
    assert commsan.diagnose(tmp_path / "job.log").root_cause.cause == cause
