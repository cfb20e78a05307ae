import json
import sys
from pathlib import Path

import pytest
from fault_suite import launch
from jobs import execute, sanitize

INSIDE = Path(__file__).parent / "inside.py"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = sanitize(launch(2, INSIDE), tmp_path_factory.mktemp("inside"))
    assert job.status == 0, job.stderr
    return job


def test_the_job_sees_no_difference(job, tmp_path):
    seen = json.loads(job.stdout)

    assert seen == json.loads(execute(launch(2, INSIDE), tmp_path).stdout)
    assert seen["freed"] == [True, True]
    assert seen["ours"] == []


def test_groups_are_listed_with_what_really_serves_them(job):
    groups = {group["description"]: group for group in job.report["groups"]}

    assert groups["stand_in"]["backends"]["cpu"] == "fake"
    assert groups["mesh_tp"]["backends"]["cpu"] == "gloo"
    assert any(group["timeout_s"] == 100 and group["ranks"] == [0, 1] for group in groups.values())


def test_a_timeout_that_misses_a_backend_is_reported(job):
    (finding,) = job.having("backend.timeout-ignored")

    assert "stand_in" in finding["summary"]
    assert "_set_pg_timeout" in finding["sites"][0]["code"]


def test_traffic_that_cannot_be_seen_is_a_gap(job):
    (gap,) = job.report["gaps"]

    assert "DeepEP" in gap["summary"] and gap["ranks"] == [0, 1]


def test_a_bug_of_ours_stops_the_recording_and_not_the_job(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import sys, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "sys.modules['_commsan.recorder.writer.stacks'].capture = None\n"
        "value = torch.ones(1)\n"
        "dist.all_reduce(value, async_op=True).wait()\n"
        "assert value.item() == 2\n"
        "dist.barrier()\n"
        "dist.destroy_process_group()\n"
    )
    job = sanitize(launch(2, script), tmp_path)

    assert (job.status, job.errors) == (0, []), job.stderr
    assert any("stopped recording" in gap["summary"] for gap in job.report["gaps"])


def test_idle_workers_of_a_server_are_never_an_error(tmp_path):
    script = tmp_path / "server.py"
    script.write_text(
        "import time, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "for request in range(2):\n"
        "    if dist.get_rank() == 0:\n"
        "        time.sleep(4)\n"
        "    dist.broadcast(torch.ones(1), src=0)\n"
        "dist.barrier()\n"
        "dist.destroy_process_group()\n"
    )
    job = sanitize(launch(2, script), tmp_path, "--stall-after", "1", "--halt")

    assert (job.status, job.errors) == (0, []), job.stderr
    assert "error[" not in job.stderr


def test_the_child_of_a_rank_that_named_itself_late_is_no_rank(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import os, subprocess, sys, torch.distributed as dist\n"
        "os.environ.update(RANK='0', LOCAL_RANK='0', WORLD_SIZE='1', MASTER_PORT='1')\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "subprocess.run([sys.executable, '-c', 'import torch'], check=True)\n"
        "dist.destroy_process_group()\n"
    )
    job = sanitize([sys.executable, str(script)], tmp_path)

    assert job.status == 0, job.stderr
    assert len(list(job.out.rglob("*.segment"))) == 1
