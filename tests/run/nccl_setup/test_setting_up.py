"""Building the plugin, and what the job's environment gets. None of this needs NCCL."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import COMMSAN
from supervised import eventually

import commsan
from commsan.recorder.native import toolchain
from commsan.recorder.nccl import other_plugins, setup
from commsan.recorder.nccl.other_plugins import other_plugin
from commsan.recorder.nccl.setup import PluginSetup
from commsan.supervisor.native.nccl_plugin import prepare_plugin

FOLDER = f"/cache/nccl-plugin-{'0' * 32}"
PLUGIN = PluginSetup("device", f"{FOLDER}/libnccl-profiler.so")


@pytest.fixture
def cold(tmp_path, monkeypatch, ours):
    """Empty the caches, and return what sets CC to a script, by default one that copies ours."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("COMMSAN_CACHE", str(tmp_path / "cache"))

    def compile_with(script=f'cp {ours} "$out"'):
        program = tmp_path / "compiler"
        program.write_text(f"#!/bin/sh\nfor out; do :; done\necho $$ >>{tmp_path}/runs\n{script}\n")
        program.chmod(0o755)
        monkeypatch.setenv("CC", str(program))

    compile_with()
    return compile_with


def prepared():
    return prepare_plugin("calls", wait_s=200)


def cache_of(plugin):
    return Path(plugin.path).parents[1]


def test_supervisors_that_start_at_once_share_one_build(cold, tmp_path):
    with ThreadPoolExecutor(6) as pool:
        (plugin,) = set(pool.map(lambda _: prepared(), range(6)))
    assert len((tmp_path / "runs").read_text().split()) == 1
    assert list(cache_of(plugin).rglob("*")) == [Path(plugin.path).parent, Path(plugin.path)]


def test_a_cached_one_needs_no_compiler_and_a_damaged_one_is_built_again(cold, monkeypatch):
    plugin = prepared()
    whole = Path(plugin.path).read_bytes()
    monkeypatch.setenv("CC", "absent")
    assert prepared() == plugin
    Path(plugin.path).write_bytes(whole[:1000])
    cold()
    assert prepared() == plugin and Path(plugin.path).read_bytes() == whole


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("echo 'a.c:1: error: no such type' >&2; exit 1", "build failed: a.c:1: error: no such"),
        ('echo no library >"$out"', "trial failed: OSError"),
        ('echo "int x;" | cc -shared -x c - -o "$out"', "undefined symbol: ncclProfiler_v4"),
    ],
)
def test_a_bad_build_is_not_used_nor_tried_again(cold, tmp_path, script, problem):
    cold(script)
    first, second = prepared(), prepared()
    assert not first.path and problem in first.build_problem
    assert second.build_problem.startswith(f"{first.build_problem} (remembered")
    assert not list(tmp_path.rglob("*.so"))


def test_the_launch_does_not_wait_for_a_compiler_that_hangs(cold, tmp_path):
    cold("exec sleep 600")
    assert prepare_plugin("calls", wait_s=1).build_problem == "it was not ready within 1 s"
    eventually(lambda: not list(tmp_path.glob("cache/.build-*")))
    started = [int(pid) for runs in tmp_path.glob("runs") for pid in runs.read_text().split()]
    assert not any(map(psutil.pid_exists, started))
    cold()
    assert prepared().path


@pytest.mark.parametrize("flaw", ["unwritable", "open above", "colon", "noexec"])
def test_a_cache_that_will_not_do_is_passed_over(cold, tmp_path, monkeypatch, flaw):
    above = tmp_path / ("a:b" if flaw == "colon" else "above")
    monkeypatch.setenv("COMMSAN_CACHE", str(above / "cache"))
    above.touch() if flaw == "unwritable" else above.mkdir()
    if flaw == "open above":
        above.chmod(0o777)
    if flaw == "noexec":
        flags = os.statvfs_result((0,) * 8 + (os.ST_NOEXEC, 0))
        real = os.statvfs
        monkeypatch.setattr(os, "statvfs", lambda path: flags if path == above else real(path))
    assert cache_of(prepared()) == tmp_path / "tmp" / f"commsan-cache-{os.geteuid()}"


def test_a_compiler_of_cpp_will_do(tmp_path):
    (tmp_path / "g++").symlink_to(shutil.which("g++") or pytest.skip("needs g++"))
    command = toolchain.c_compiler({"PATH": str(tmp_path)})
    only_c = b"int new; char *text = (void *)0;"
    subprocess.run([*command, "-fsyntax-only", "-"], input=only_c, check=True)


def test_build_gives_the_path(ours):
    stage = commsan.build(python="false").stages[1]
    assert (stage.name, stage.status, stage.detail) == ("NCCL plugin", "passed", str(ours))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.none() | st.text("ab/:.", min_size=1))
def test_the_users_search_path_comes_first_and_is_restored(search_path):
    before = {} if search_path is None else {"LD_LIBRARY_PATH": search_path}
    environ = dict(before)
    for _ in range(2):
        PLUGIN.export(environ, "/spool")
        assert environ.get("LD_LIBRARY_PATH") == (search_path and f"{search_path}:{FOLDER}")
        assert environ.get("NCCL_PROFILER_PLUGIN") == (None if search_path else PLUGIN.path)
    setup.withdraw(environ)
    assert environ == before


@pytest.mark.parametrize("inner", ["calls", "off"])
def test_a_run_inside_another_makes_its_own_choice(stage, ours, inner):
    show = [
        "sh",
        "-c",
        "echo $LD_LIBRARY_PATH ${COMMSAN_NCCL_SPOOL:+spool} $COMMSAN_NCCL_DEVICE_EVENTS",
    ]
    command = [*COMMSAN, "run", "--out", "inner", "--nccl-plugin", inner, "--", *show]
    job = stage.run(command, "--nccl-plugin", "device", env={"LD_LIBRARY_PATH": "/own"})
    assert job.stdout == {"calls": f"/own:{ours.parent} spool\n", "off": "/own\n"}[inner]
    assert job.stderr.count("adds a host node to each CUDA graph") == 1


def test_a_wrong_mode_is_refused_before_the_job_starts(tmp_path):
    with pytest.raises(commsan.InputError, match="nccl_plugin is 'on'"):
        commsan.run(["touch", tmp_path / "ran"], out=tmp_path, nccl_plugin="on")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("variables", "files", "named"),
    [
        ({}, {}, ""),
        ({"NCCL_PROFILER_PLUGIN": "none"}, {}, "NCCL_PROFILER_PLUGIN is none"),
        ({"NCCL_PROFILER_PLUGIN": PLUGIN.path}, {}, ""),
        ({}, {".nccl.conf": "A=1\r\nNCCL_PROFILER_PLUGIN=x\r\n"}, "is x in ./.nccl.conf"),
        ({}, {"system": "NCCL_PROFILER_PLUGIN=x"}, "is x in system"),
        ({}, {".nccl.conf": "#NCCL_PROFILER_PLUGIN=x"}, ""),
        ({"NCCL_PROFILER_PLUGIN": ""}, {".nccl.conf": "NCCL_PROFILER_PLUGIN=x"}, ""),
        ({"NCCL_CONF_FILE": "absent"}, {".nccl.conf": "NCCL_PROFILER_PLUGIN=x"}, ""),
        ({"LD_LIBRARY_PATH": "/absent:"}, {"libnccl-profiler.so": ""}, "./libnccl-profiler.so"),
        ({"LD_LIBRARY_PATH": ""}, {"libnccl-profiler.so": ""}, ""),
        ({}, {"libnccl-profiler.so": "", "loader": "\0./libnccl-profiler.so\0"}, "profiler.so"),
        ({"LD_LIBRARY_PATH": "."}, {"libnccl-net.so": "ncclProfiler_v5\0"}, "./libnccl-net.so"),
        ({"LD_LIBRARY_PATH": "."}, {"libnccl-net.so": "ncclProfilerCallback_t\0"}, ""),
        ({"LD_LIBRARY_PATH": "."}, {"libnccl-net.so": ""}, ""),
        ({"LD_LIBRARY_PATH": "."}, {"libnccl-net-b.so": "ncclProfiler_v5\0"}, ""),
        (
            {"LD_LIBRARY_PATH": "."},
            {"libnccl-net-b.so": "ncclProfiler_v5\0", "system": "NCCL_NET_PLUGIN=a,b"},
            "./libnccl-net-b.so",
        ),
    ],
)
def test_another_plugin_is_found_as_nccl_would(tmp_path, monkeypatch, variables, files, named):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(other_plugins, "_SYSTEM_SETTINGS", "system")
    monkeypatch.setattr(other_plugins, "_LOADERS_CACHE", "loader")
    for name, text in files.items():
        Path(name).write_bytes(text.encode())
    found = other_plugin({"HOME": ".", **variables})
    assert found.endswith(named) and bool(found) == bool(named)


ASK = """
import ctypes, sys
network, plugin = map(ctypes.CDLL, sys.argv[1:3])
find = ctypes.CDLL(None).dlsym
find.argtypes, find.restype = (ctypes.c_void_p, ctypes.c_char_p), ctypes.POINTER(ctypes.c_char_p)
found = (find(plugin._handle, b"ncclProfiler_v%d" % n) for n in range(int(sys.argv[3]), 0, -1))
print(next(filter(None, found))[0].decode())
"""


@pytest.mark.parametrize(("newest", "name"), [(4, "commsan"), (5, "theirs"), (8, "commsan")])
def test_a_release_that_would_fall_back_on_its_network_plugin_is_handed_that(
    ours, theirs, tmp_path, newest, name
):
    network = shutil.copy(theirs, tmp_path / "libnccl-net.so")
    asked = [sys.executable, "-c", ASK, network, ours, str(newest)]
    assert subprocess.check_output(asked, text=True) == f"{name}\n"
