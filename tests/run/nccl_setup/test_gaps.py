"""The gap in jobs that reach NCCL through torch, and its absence in those that never reach it."""

import contextlib
import os
import subprocess
import time

import psutil
import pytest
import real_nccl
from fault_suite import launch
from jobs import only_error
from supervised import python

import commsan
from commsan.recorder.nccl.setup import PluginSetup
from commsan.supervisor.job.nccl_watch import NcclWatch

CYCLE = """
import torch, torch.distributed as dist
dist.init_process_group("{backend}")
groups = [dist.new_group(), dist.new_group()]
for group in groups[:: 1 if dist.get_rank() else -1]:
    dist.all_reduce(torch.ones(4), group=group)
"""


@pytest.mark.parametrize(
    ("backend", "flags", "has_gap"),
    [
        ("nccl", (), True),
        pytest.param("nccl", ("--nccl-plugin", "off"), False, marks=pytest.mark.frameworks),
        pytest.param("gloo", (), False, marks=pytest.mark.frameworks),
    ],
)
def test_a_hang_is_proven_beside_another_plugin(stage, backend, flags, has_gap):
    (script := stage.folder / "cycle.py").write_text(CYCLE.format(backend=backend))
    variables = {"NCCL_PROFILER_PLUGIN": "inspector"}
    variables |= {"NCCL_STAND_IN": "nccl"} if backend == "nccl" else {}
    job = stage.run(launch(2, script), "--on-hang", "stop", *flags, env=variables)
    assert only_error(job, "deadlock.cycle", [0, 1])["certainty"] == "proven"
    expected = [
        "torch's calls to NCCL were seen, but direct ones would not be: "
        "NCCL_PROFILER_PLUGIN is inspector"
    ]
    live, stored = job.report["gaps"], commsan.diagnose(job.out).gaps
    for summaries in ([gap["summary"] for gap in live], [gap.summary for gap in stored]):
        assert [each for each in summaries if "direct" in each] == expected * has_gap


@contextlib.contextmanager
def having_run(code):
    command = python(f"from real_nccl.library import *\n{code}\nprint(flush=True)\ninput()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env={**os.environ, **real_nccl.environment()}, **pipes) as job:
        assert job.stdout.readline() == b"\n"
        yield psutil.Process(job.pid)


@pytest.mark.parametrize(
    ("code", "is_used"), [("Nccl().version", False), ("Nccl().init_all(2)", True)]
)
def test_loading_nccl_is_not_using_it(tmp_path, code, is_used):
    with having_run(code) as process:
        watch = NcclWatch(PluginSetup("off"), tmp_path, lambda: [process])
        assert bool(watch.gap([], time.monotonic() + 60)) == is_used


@pytest.mark.parametrize(("files", "most"), [([], 150), (["1-2.nccl"], 0)])
def test_processes_are_seldom_looked_at_and_never_beside_a_ring(tmp_path, files, most):
    looks = []
    watch = NcclWatch(PluginSetup("calls"), tmp_path, lambda: looks.append(1) or [])
    for name in files:
        (tmp_path / name).touch()
    began = time.monotonic()
    assert not any(watch.gap([], began + second) for second in range(3600))
    assert min(most, 1) <= len(looks) <= most
