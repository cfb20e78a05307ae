"""Which plugin the real libnccl loads under commsan, and the gap where it is not ours."""

import shutil
import sys
from pathlib import Path

import pytest
import real_nccl
from supervised import eventually, python

import commsan

JOB = real_nccl.ranks(2, sys.executable, Path(__file__).with_name("job.py"))
OURS, THEIRS = "commsan's plugin is recording\n", "their plugin saw a collective\n"
UNCHECKED = "the job calls NCCL directly, which is not checked: "
SEARCHING = {"LD_LIBRARY_PATH": "/own"}  # then NCCL finds ours by its default name
longer = pytest.mark.frameworks


def in_script(line):
    return ["sh", "-c", f'{line}; exec "$@"', "sh", *JOB]


def unseen(stage, command, *flags, release="nccl", **variables):
    """Return the job's output and the cause in its one gap, which `diagnose` must give too."""
    running = stage.start(command, *flags, env={**real_nccl.environment(release), **variables})
    running.says(UNCHECKED)
    stage.open("end")
    job = running.finish()
    (gap,) = (gap["summary"] for gap in job.report["gaps"])
    assert job.status == 0 and [gap.summary for gap in commsan.diagnose(job.out).gaps] == [gap]
    return job.stdout, gap.removeprefix(UNCHECKED)


def seen(stage, command, release="nccl", **variables):
    stage.open("end")
    job = stage.run(command, env={**real_nccl.environment(release), **variables})
    assert job.status == 0 and "NCCL directly" not in job.stderr, job.stderr
    assert "NCCL_PROFILER_PLUGIN" not in job.report["settings"]
    return job.stdout


@pytest.mark.parametrize("release", real_nccl.releases("2.27"))
@pytest.mark.parametrize("search_path", ["", "/own"])
def test_nccl_finds_ours(stage, ours, release, search_path):
    assert seen(stage, JOB, release, LD_LIBRARY_PATH=search_path) == OURS * 2


def test_a_scripts_default_for_the_search_path_still_applies(stage, ours):
    script = in_script("export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:-/lib}; echo $LD_LIBRARY_PATH")
    assert seen(stage, script, LD_LIBRARY_PATH="") == "/lib\n" + OURS * 2


@longer
def test_a_release_that_is_too_old_is_a_gap(stage, ours):
    assert unseen(stage, JOB, release="nccl-2.26") == ("", "its release is older than 2.27")


@longer
def test_a_plugin_in_the_variable_keeps_its_events(stage, theirs):
    outcome = unseen(stage, JOB, NCCL_PROFILER_PLUGIN=str(theirs))
    assert outcome == (THEIRS * 2, f"NCCL_PROFILER_PLUGIN is {theirs}")


def test_a_default_that_the_script_gives_wins(stage, theirs):
    script = in_script(f"export NCCL_PROFILER_PLUGIN=${{NCCL_PROFILER_PLUGIN:-{theirs}}}")
    assert unseen(stage, script, **SEARCHING) == (THEIRS * 2, f"NCCL_PROFILER_PLUGIN is {theirs}")


@longer
def test_a_default_that_python_gives_wins(stage, theirs):
    first = f"os.environ.setdefault('NCCL_PROFILER_PLUGIN', '{theirs}')"
    outcome = unseen(stage, JOB, FIRST=first, **SEARCHING)
    assert outcome == (THEIRS * 2, f"the job has its own profiler plugin in {theirs}")


@longer
def test_a_plugin_in_nccls_settings_file_keeps_its_events(stage, theirs):
    settings = stage.folder / "nccl.conf"
    settings.write_text(f"NCCL_PROFILER_PLUGIN={theirs}\n")
    outcome = unseen(stage, JOB, NCCL_CONF_FILE=str(settings))
    assert outcome == (THEIRS * 2, f"NCCL_PROFILER_PLUGIN is {theirs} in {settings}")


@pytest.mark.parametrize("set_by", ["the user", pytest.param("the script", marks=longer)])
def test_a_plugin_of_the_default_name_keeps_its_events(stage, theirs, set_by):
    if set_by == "the user":
        outcome = unseen(stage, JOB, LD_LIBRARY_PATH=str(theirs.parent))
    else:
        outcome = unseen(
            stage, in_script(f"export LD_LIBRARY_PATH={theirs.parent}:$LD_LIBRARY_PATH")
        )
    assert outcome == (THEIRS * 2, f"the job has its own profiler plugin in {theirs}")


@pytest.mark.parametrize("release", real_nccl.releases())
@pytest.mark.parametrize("search_path", ["", pytest.param("/own", marks=longer)])
def test_a_plugin_that_the_script_adds_last_keeps_its_events(stage, theirs, release, search_path):
    script = in_script(f"export LD_LIBRARY_PATH=$LD_LIBRARY_PATH:{theirs.parent}")
    output, cause = unseen(stage, script, release=release, LD_LIBRARY_PATH=search_path)
    assert cause == f"the job has its own profiler plugin in {theirs}"
    assert output == THEIRS * 2 * (release != "nccl-2.26")  # which is too old for theirs as well


@longer
def test_a_profiler_inside_the_network_plugin_keeps_its_events(stage, theirs):
    network = shutil.copy(theirs, stage.folder / "libnccl-net.so")
    outcome = unseen(stage, JOB, NCCL_NET_PLUGIN=str(network))
    assert outcome == (THEIRS * 2, f"the job has its own profiler plugin in {network}")


@longer
def test_a_release_that_takes_several_profilers_loads_each_once(stage, theirs):
    network = shutil.copy(theirs, stage.folder / "libnccl-net.so")
    output = seen(stage, in_script(f"export NCCL_NET_PLUGIN={network}"))
    assert sorted(output.splitlines(keepends=True)) == [OURS, OURS, THEIRS, THEIRS]


@longer
def test_a_script_that_replaces_the_search_path_is_a_gap(stage, ours):
    outcome = unseen(stage, in_script("export LD_LIBRARY_PATH=/absent"), **SEARCHING)
    assert outcome == ("", "it did not load commsan's plugin")


@longer
def test_with_torch_ours_outlives_a_replaced_search_path(stage, ours):
    script = in_script("export LD_LIBRARY_PATH=/absent")
    assert seen(stage, script, FIRST="import torch", **SEARCHING) == OURS * 2


@longer
def test_off_is_a_gap(stage):
    assert unseen(stage, JOB, "--nccl-plugin", "off") == ("", "--nccl-plugin is off")


@longer
def test_no_compiler_is_a_gap(stage):
    bare = {"PATH": "/absent", "CC": "", "CXX": "", "COMMSAN_CACHE": str(stage.folder / "cache")}
    cause = "commsan's plugin could not be built (no C compiler: none is on PATH)"
    assert unseen(stage, JOB, **bare) == ("", cause)


@longer
def test_a_host_that_has_neither_the_plugin_nor_the_spool_runs_on(stage, ours):
    stage.open("end")
    elsewhere = {"LD_LIBRARY_PATH": f"/absent/{ours.parent.name}", "COMMSAN_NCCL_SPOOL": "/absent"}
    named = {"NCCL_PROFILER_PLUGIN": f"/absent/{ours.parent.name}/{ours.name}"}
    for variables in (elsewhere, named, {**elsewhere, "LD_LIBRARY_PATH": str(ours.parent)}):
        job = stage.start_bare(JOB, env={**real_nccl.environment(), **variables}).finish()
        assert (job.status, job.stdout, job.stderr) == (0, "", "")


@longer
def test_attach_builds_it_and_has_it_loaded(stage, ours):
    stage.open("end")
    cold = {"FIRST": "import commsan; commsan.attach('out')", "COMMSAN_CACHE": "cache"}
    running = stage.start_bare(JOB, env={**real_nccl.environment(), **cold})
    job = running.finish()
    eventually(lambda: not running.survivors())
    assert (job.status, job.stdout) == (0, OURS * 2), job.stderr


@longer
def test_pytest_has_it_loaded_and_restores_the_variables(stage, ours):
    stage.open("end")
    test = f"""
import os, subprocess, pytest
BEFORE = dict(os.environ)
def test_ranks(): assert subprocess.check_output({JOB!r}, text=True) == {OURS * 2!r}
@pytest.mark.no_commsan
def test_left_out():
    for name in ("LD_LIBRARY_PATH", "NCCL_PROFILER_PLUGIN", "COMMSAN_NCCL_SPOOL"):
        assert os.environ.get(name) == BEFORE.get(name)
"""
    (stage.folder / "test_it.py").write_text(test)
    command = python("import pytest; exit(pytest.main(['--commsan']))")
    job = stage.start_bare(command, env=real_nccl.environment()).finish()
    assert job.status == 0, job.stdout
