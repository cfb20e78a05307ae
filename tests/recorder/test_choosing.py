"""Which recorder a job gets, and what its report says of that."""

import sys
from pathlib import Path

import psutil
import pytest
from jobs import COMMSAN, assert_unharmed, marked_lines, only_error
from supervised import eventually, python

import commsan
from commsan.recorder.native import cache
from commsan.supervisor.job.process import is_alive

SWITCHING = Path(__file__).with_name("switching.py")
ONE_RANK = """
import os, time, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
while not os.path.exists(os.environ.get("UNTIL", ".")): time.sleep(0.05)
dist.destroy_process_group()
print("_commsan_native" in open("/proc/self/maps").read())
"""
COPYING = 'until [ -e compile ]; do sleep .05; done; cp library "$out"'


@pytest.fixture
def cold(stage, library):
    """The variables of a job whose cache is empty."""
    (stage.folder / "library").write_bytes(library)
    return {"COMMSAN_CACHE": str(stage.folder / "cache"), "COMMSAN_DEFAULT_RECORDER": "auto"}


def recorder_of(job):
    return job.report["recorder"], job.report["recorder_reason"]


def builds_in(stage):
    return [int(pid) for pid in (stage.folder / "runs").read_text().split()]


def test_a_cached_library_needs_no_compiler(stage, cold, this_target, library):
    cache.store_library(cold["COMMSAN_CACHE"], this_target, library)
    job = stage.run(python(ONE_RANK), env={**cold, "PATH": "/absent"})
    assert_unharmed(job)
    assert (recorder_of(job), job.stdout) == (("native", ""), "True\n")
    assert commsan.diagnose(job.out).recorder == "native"


def test_without_a_compiler_it_records_in_python_and_says_so_once(stage, cold):
    job = stage.run(python(ONE_RANK), env={**cold, "PATH": "/absent", "CXX": ""})
    assert_unharmed(job)
    assert recorder_of(job) == ("python", "no C++ compiler: none is on PATH")
    assert (job.report["gaps"], job.report["groups"][0]["ops"]) == ([], 1)
    assert job.stderr.count("C++ compiler") == 1
    assert "no C++ compiler" in commsan.render_report(commsan.diagnose(job.out), "markdown")


def test_python_loads_nothing(stage, library):
    job = stage.run(python(ONE_RANK), "--recorder", "python")
    assert (recorder_of(job), job.stdout) == (("python", "it was asked for"), "False\n")
    assert "recorded in Python" not in job.stderr


def test_ranks_change_over_after_one_build(stage, cold, compiler, this_target, library):
    damaged = cache.store_library(cold["COMMSAN_CACHE"], this_target, library)
    damaged.write_bytes(library[: len(library) // 2])
    running = stage.start([sys.executable, SWITCHING], env={**cold, "CXX": compiler(COPYING)})
    stage.reached("ready0", "ready1", "runs")
    eventually(lambda: any(psutil.Process(pid).nice() >= 10 for pid in builds_in(stage)))
    stage.open("compile")
    job = running.finish()
    error = only_error(job, "collective.dtype-mismatch", [0, 1])
    assert {error["sites"][0]["line"]} == marked_lines(SWITCHING)
    assert (recorder_of(job), job.report["gaps"]) == (("native", ""), [])
    assert len(builds_in(stage)) == 1
    assert cache.find_library([cold["COMMSAN_CACHE"]], this_target) == (damaged, library)


def test_a_job_that_ends_first_leaves_nothing_of_the_build(stage, cold, compiler):
    endless = compiler('echo half >"$out"; sleep 600 & echo $! >>runs; touch begun; wait')
    job = stage.run(python(ONE_RANK), env={**cold, "CXX": endless, "UNTIL": "begun"})
    assert_unharmed(job)
    assert "not ready yet; `commsan build`" in job.report["recorder_reason"]
    assert not [p for p in psutil.process_iter() if p.pid in builds_in(stage) and is_alive(p)]
    assert not list((stage.folder / "tmp").iterdir())
    assert not list((stage.folder / "cache").glob("*recorder*"))


def test_native_waits_and_a_failed_build_is_a_gap(stage, cold, compiler):
    failing = compiler("sleep .5; echo 'a.h:1: error: no such type' >&2; exit 1")
    job = stage.run(python(ONE_RANK), "--recorder", "native", env={**cold, "CXX": failing})
    assert_unharmed(job)
    reason = "the native recorder's build failed: a.h:1: error: no such type"
    assert recorder_of(job) == ("python", reason)
    assert [reason in gap["summary"] for gap in job.report["gaps"]] == [True]
    assert "commsan: warning: " in job.stderr


def test_a_wrong_name_is_refused_before_the_job_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("COMMSAN_DEFAULT_RECORDER", "fast")
    with pytest.raises(commsan.InputError, match="COMMSAN_DEFAULT_RECORDER is 'fast'"):
        commsan.run(["touch", tmp_path / "ran"], out=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.frameworks
def test_an_untrusted_cache_is_not_loaded(stage, cold, this_target, library):
    cache.store_library(cold["COMMSAN_CACHE"], this_target, library).parent.chmod(0o777)
    job = stage.run(python(ONE_RANK), env=cold)
    assert_unharmed(job)
    assert job.stdout == "False\n" and "is not trusted" in job.report["recorder_reason"]


@pytest.mark.frameworks
def test_the_supervisors_of_attach_share_one_build(stage, cold, compiler):
    env = {**cold, "CXX": compiler(COPYING), "ATTACH": "1"}
    running = stage.start_bare([sys.executable, SWITCHING], env=env)
    stage.reached("ready0", "ready1", "runs")
    stage.open("compile")
    job = running.finish()
    eventually(lambda: not running.survivors())
    assert (job.status, recorder_of(job), len(builds_in(stage))) == (0, ("native", ""), 1)
    assert not list((stage.folder / "tmp").glob("commsan-*"))


@pytest.mark.frameworks
def test_the_pytest_plugin_builds_for_its_ranks(stage, cold, compiler):
    stage.open("compile")
    test = f"""
import subprocess
def test_first(): assert subprocess.check_output({python(ONE_RANK)!r}) == b"True\\n"
def test_without_ranks(): pass
"""
    (stage.folder / "test_it.py").write_text(test)
    command = [sys.executable, "-m", "pytest", "--commsan", "--commsan-recorder", "native"]
    job = stage.start_bare(command, env={**cold, "CXX": compiler(COPYING)}).finish()
    assert job.status == 0 and "checked the ranks of 1 test" in job.stdout, job.stdout
    assert not list((stage.folder / "tmp").glob("commsan-*"))


@pytest.mark.frameworks
def test_the_command_builds_ahead(stage, cold, this_target):
    job = stage.start_bare([*COMMSAN, "build"], env=cold).finish()
    path, _ = cache.find_library([cold["COMMSAN_CACHE"]], this_target)
    assert job.status == 0 and job.stdout.startswith(f"the native recorder is ready: {path}\n")
