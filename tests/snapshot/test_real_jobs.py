"""Jobs under plain torchrun, which know nothing of commsan."""

import json
import subprocess
import sys

import psutil
import pytest
from jobs import COMMSAN, execute, in_background, marked_lines, torchrun

from commsan import diagnose, snapshot
from commsan.collect.snapshot.spy import find_spy

pytestmark = pytest.mark.skipif(not find_spy(), reason="needs py-spy")

PROGRAM = """\
import os, sys, time
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

class Shard:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        while dist.get_rank() == 2 and index == 9:  # fault
            time.sleep(1)  # fault
        return torch.ones(8)

dist.init_process_group("gloo")
bystanders = iter(DataLoader(range(9), num_workers=1))
dist.barrier()
open(f"ready{dist.get_rank()}", "w").close()
if sys.argv[1] == "stuck":
    for batch in DataLoader(Shard(), batch_size=4, num_workers=2):
        dist.all_reduce(batch)
done = torch.zeros(1)
while not done:  # one slow rank, at the same line at every glance, and no counter to go by
    time.sleep(3 * dist.get_rank())
    done += os.path.exists("enough")
    dist.all_reduce(done)
del bystanders
dist.destroy_process_group()
"""
SPAWNING = """\
import os, time
import torch.distributed as dist
import torch.multiprocessing as mp

def work(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", NCCL_DEBUG="INFO", NCCL_AUTH_TOKEN="hunter2")
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    open(f"ready{rank}", "w").close()
    while True:
        time.sleep(0.1)

mp.start_processes(work, nprocs=2, start_method="fork")
"""


def running(command, folder, program, ranks):
    folder.mkdir()
    (folder / "train.py").write_text(program)
    return in_background(command, folder, ranks)


def test_a_stuck_loader_is_blamed_and_a_slow_job_is_left_alone(tmp_path):
    """Both at once, since each is watched for 20 s."""
    stuck, slow = tmp_path / "stuck", tmp_path / "slow"
    with (
        running(torchrun(4, "train.py", "stuck"), stuck, PROGRAM, 4) as hung,
        running(torchrun(2, "train.py", "slow"), slow, PROGRAM, 2) as healthy,
    ):
        words = [*COMMSAN, "snapshot", "--out", "out", "--pid"]
        with subprocess.Popen([*words, str(healthy.pid)], cwd=slow) as other:
            taken = execute([*words, str(hung.pid)], stuck)
        (slow / "enough").touch()
        assert (other.returncode, healthy.wait(), hung.poll()) == (0, 0, None)
        states = {each.status() for each in psutil.Process(hung.pid).children(recursive=True)}
        assert psutil.STATUS_STOPPED not in states

    assert taken.status == 0 and taken.stdout.startswith("evidence saved")
    assert "(examined ranks 0-3 of 4 on " in taken.stdout
    (finding,) = diagnose(taken.out).findings
    assert (finding.cause, finding.ranks) == ("collective.missing-rank", (2,))
    assert (finding.severity, finding.certainty) == ("error", "likely")
    assert finding.sites[0].line in marked_lines(stuck / "train.py")
    assert finding.sites[0].code.endswith("# fault")
    report = diagnose(slow / "out")
    assert (report.findings, report.gaps, report.scope) == ((), (), "1 snapshot of 2 ranks")


def test_ranks_and_settings_that_were_set_after_the_start_are_seen(tmp_path, monkeypatch):
    monkeypatch.setattr("commsan.collect.snapshot.watch.WATCH_S", 0)
    with running([sys.executable, "train.py"], tmp_path / "job", SPAWNING, 2) as job:
        report = snapshot(tmp_path / "out", pid=job.pid)
    assert report.scope.startswith("ranks 0-1 of 2 on ")
    assert report.settings["NCCL_DEBUG"] == "INFO" and "torch" in report.versions
    (stored,) = (tmp_path / "out").glob("*/snapshot.json")
    assert json.loads(stored.read_text())["commsan_snapshot"] == 1
    assert "hunter2" not in stored.read_text()
