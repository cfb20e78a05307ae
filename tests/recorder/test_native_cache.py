"""The native recorder's key, cache and build, without a job."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

from commsan.analysis.recordings.recorders import with_recorder
from commsan.cli.group import main
from commsan.model.recording import RankSummary
from commsan.model.report import Report
from commsan.recorder.native import cache, target, toolchain
from commsan.recorder.native.build_id import build_id
from commsan.recorder.native.target import Unavailable
from commsan.supervisor.native import children
from commsan.supervisor.native.building import obtain
from commsan.supervisor.native.children import Children
from commsan.supervisor.native.memory import spare_bytes

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root to make another user's files")


@pytest.fixture
def wanted(this_target, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return this_target._replace(caches=[str(tmp_path / "cache")])


@pytest.fixture
def stored(wanted):
    return cache.store_library(wanted.caches[0], wanted, b"a library")


def find(wanted):
    found = cache.find_library(wanted.caches, wanted)
    return found and found[1]


def failure_of(wanted, program, is_urgent=True, **options):
    wanted = wanted._replace(environment={**wanted.environment, "CXX": program})
    with pytest.raises(Unavailable) as failure:
        obtain(wanted, Children(Path(tempfile.mkdtemp()), threading.Event(), is_urgent), **options)
    assert find(wanted) is None
    return str(failure.value)


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs binutils")
def test_the_build_id_is_the_linkers(this_target):
    path = this_target.libraries[-1]
    notes = subprocess.run(["readelf", "-n", path], capture_output=True, text=True).stdout
    assert build_id(path) == re.search(r"Build ID: (\w+)", notes)[1]


@pytest.mark.parametrize("changed", ["nothing", "torch", "python", "flags", "header"])
def test_the_key_covers_what_the_library_was_built_from(
    this_target, changed, monkeypatch, tmp_path
):
    moved = shutil.copytree(target.SOURCE.parent, tmp_path / "cpp")
    monkeypatch.setattr(target, "SOURCE", moved / target.SOURCE.name)
    if changed == "torch":
        monkeypatch.setattr(target, "build_id", lambda p: "0" if "cpu" in p else build_id(p))
    elif changed == "python":
        monkeypatch.setattr(sys, "version", f"{sys.version} rebuilt")
    elif changed == "flags":
        monkeypatch.setenv("COMMSAN_CXXFLAGS", "-DOTHER")
    elif changed == "header":
        (moved / "new.h").write_text("")
    assert (target.of_this_process([]).key == this_target.key) == (changed == "nothing")


def test_a_request_holds_no_other_variables(monkeypatch):
    for name in ("HF_TOKEN", "RANK", "COMMSAN_RECORDER", "CXX"):
        monkeypatch.setenv(name, "value-of-the-job")
    assert target.of_this_process([]).encode().count("value-of-the-job") == 1


@pytest.mark.parametrize("damage", ["cut", "empty", "changed", "writable", "pipe", "renamed"])
def test_a_file_that_is_not_as_stored_counts_as_none(wanted, stored, damage):
    assert find(wanted) == b"a library"
    data = stored.read_bytes()
    if damage == "writable":
        stored.chmod(0o664)
    elif damage == "pipe":
        stored.unlink()
        os.mkfifo(stored)
    elif damage == "renamed":
        other = wanted._replace(key="0" * 32)
        cache.store_library(wanted.caches[0], other, b"for another torch").replace(stored)
    else:
        stored.write_bytes({"cut": data[:-1], "empty": b"", "changed": b"A" + data[1:]}[damage])
    assert find(wanted) is None


@pytest.mark.parametrize("mode", [0o775, 0o757, 0o1777])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(wanted, stored, mode):
    stored.parent.chmod(mode)
    with pytest.raises(Unavailable, match="is not trusted: others can write"):
        find(wanted)
    with pytest.raises(Unavailable):
        cache.store_library(wanted.caches[0], wanted, b"another")


@as_root
def test_only_the_user_and_root_are_trusted(wanted, stored, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: NOBODY)
        assert find(wanted) == b"a library"
    link = tmp_path / "link"
    link.symlink_to(stored.parent)
    linked = wanted._replace(caches=[str(link)])
    assert find(linked) == b"a library"
    os.chown(stored, NOBODY, -1)
    assert find(wanted) is None
    for path, through in ((link, linked), (stored.parent, wanted)):
        os.lchown(path, NOBODY, -1)
        with pytest.raises(Unavailable, match="another user owns it"):
            find(through)


def test_a_generous_umask_does_not_spoil_the_cache(wanted):
    before = os.umask(0)
    try:
        cache.store_library(wanted.caches[0], wanted, b"a library")
    finally:
        os.umask(before)
    assert find(wanted) == b"a library"


def test_the_cache_is_bounded_and_leaves_other_files(wanted, stored):
    notes = stored.with_name("notes.txt")
    notes.touch()
    for path in (notes, stored):
        os.utime(path, (0, 0))
    for number in range(40):
        cache.store_library(wanted.caches[0], wanted._replace(key=f"{number:032x}"), b"x")
    assert len(list(stored.parent.iterdir())) == 33 and notes.exists() and not stored.exists()


def test_the_folder_follows_the_environment(wanted, tmp_path, monkeypatch):
    monkeypatch.delenv("COMMSAN_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    (tmp_path / "file").touch()
    for name, value, expected in (
        ("HOME", "home", ["home/.cache/commsan"]),
        ("XDG_CACHE_HOME", "xdg", ["xdg/commsan"]),
        ("COMMSAN_CACHE", "own", ["own"]),
        ("COMMSAN_CACHE", "file/own", ["file/own", f"commsan-cache-{os.geteuid()}"]),
    ):
        monkeypatch.setenv(name, str(tmp_path / value))
        assert cache.folders() == [str(tmp_path / each) for each in expected]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"environment": {"CXX": "absent++ -m64"}}, "no C++ compiler: CXX names absent++"),
        ({"environment": {"CXX": "'"}}, "CXX cannot be split"),
        ({"python_headers": ["/absent"]}, "no Python.h in /absent"),
        ({"torch_headers": "/absent"}, "torch's headers are not in /absent"),
    ],
)
def test_a_missing_tool_is_named(wanted, library, change, reason):
    with pytest.raises(Unavailable, match=re.escape(reason)):
        toolchain.compile_command(wanted._replace(**change))


def test_a_failure_is_remembered_until_the_compiler_changes(wanted, library, compiler, tmp_path):
    old = compiler(
        "printf 'In file a.h:\\na.h:1: error: first\\na.h:2: error: next\\n' >&2; exit 1"
    )
    assert failure_of(wanted, old).endswith("build failed: a.h:1: error: first")
    assert "first (remembered;" in failure_of(wanted, old)
    assert len((tmp_path / "runs").read_text().split()) == 1
    assert failure_of(wanted, old, retries=True).endswith("first")
    assert failure_of(wanted, compiler("true")).endswith("wrote no library")


@pytest.mark.parametrize("script", ["kill -9 $$", "echo No space left on device >&2; exit 1"])
def test_a_passing_failure_is_not_remembered(wanted, library, compiler, script):
    program = compiler(script)
    assert failure_of(wanted, program) == failure_of(wanted, program)


def test_a_build_gives_way_where_memory_is_short(wanted, library, compiler, monkeypatch):
    monkeypatch.setattr(children, "spare_bytes", lambda: 1 << 20)
    assert "leave the job its memory" in failure_of(wanted, compiler("sleep 600"), is_urgent=False)
    assert not os.path.exists(wanted.caches[0])


@pytest.mark.parametrize(
    "files",
    [
        {
            "../../../proc/self/cgroup": "0::/job/step\n",
            "job/memory.max": "1000\n",
            "job/memory.stat": "anon 600\nfile 300\nshmem 100\nanon_thp 50\n",
            "job/step/memory.max": "max\n",
            "job/step/memory.stat": "anon 600\n",
        },
        {
            "../../../proc/self/cgroup": "5:pids:/docker/1\n4:memory:/docker/1\n",
            "memory/memory.limit_in_bytes": "1000\n",
            "memory/memory.stat": "cache 300\nrss 600\nshmem 100\ntotal_rss 600\n",
        },
    ],
)
def test_spare_memory_heeds_control_groups(files, tmp_path):
    for name, text in files.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert spare_bytes(tmp_path) == 300


def test_a_library_that_aborts_fails_its_trial(wanted, library, compiler, tmp_path):
    (tmp_path / "a.c").write_text("void abort(); void PyInit__commsan_native() { abort(); }")
    real = toolchain.compile_command(wanted)[0]
    program = compiler(f'{real} -x c -shared -fPIC a.c -o "$out"')
    assert failure_of(wanted, program).endswith("trial failed: Aborted")


def test_the_command_says_why_it_cannot_build(compiler):
    without_torch = compiler("echo \"No module named 'torch'\" >&2; exit 1")
    failed = CliRunner().invoke(main, ["build", "--python", without_torch])
    assert failed.exit_code == 1 and f"{without_torch}: No module named 'torch'" in failed.output
    assert CliRunner().invoke(main, ["build", "--python", "absent"]).exit_code == 2


@pytest.mark.parametrize(
    ("reasons", "expected"),
    [
        (["", "", None], ("native", "")),
        ([None, None], ("python", "")),
        (["a", "a"], ("python", "a")),
        (["", "a", "a", "b"], ("python", "on ranks 1-2, a; on rank 3, b")),
        (
            list("abcde"),
            ("python", "on rank 0, a; on rank 1, b; on rank 2, c; other reasons on ranks 3-4"),
        ),
    ],
)
def test_the_report_names_the_ranks_that_fell_back(reasons, expected):
    summaries = [
        RankSummary(
            recording="",
            rank=rank,
            size=len(reasons),
            address="",
            recorder={None: "", "": "native"}.get(reason, "python"),
            recorder_reason=reason or "",
        )
        for rank, reason in enumerate(reasons)
    ]
    report = with_recorder(Report(), summaries)
    assert (report.recorder, report.recorder_reason) == expected
