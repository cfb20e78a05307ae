"""Builds the file, which needs a package index, and runs it where nothing of ours is installed."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from jobs import ENVIRONMENT, ROOT, torchrun

VERSION = "{}.{}".format(*sys.version_info)
NOBODY = 65534
TORCH_AND_ITS_NEEDS = ("torch", "torchgen", "typing_extensions", "sympy", "mpmath", "filelock")


class Image:
    """A read-only folder with the file, a Python and torch, and a user who is not root."""

    def __init__(self, folder):
        self.folder, self.file = folder, folder / "commsan"
        self.user = NOBODY if os.geteuid() == 0 else None
        build = [sys.executable, ROOT / "tools/build_single_file.py", "--python", VERSION]
        subprocess.run([*build, "--out", self.file], check=True)
        self.file.chmod(0o555)
        shutil.copy(ROOT / "examples/pipeline.py", folder)
        self.python = folder / "env/bin/python"
        subprocess.run([self._base(), "-m", "venv", "--without-pip", folder / "env"], check=True)
        packages = folder / f"env/lib/python{VERSION}/site-packages"
        for spec in filter(None, map(importlib.util.find_spec, TORCH_AND_ITS_NEEDS)):
            source = Path(next(iter(spec.submodule_search_locations or [spec.origin])))
            (packages / source.name).symlink_to(source)
        # The image's own version of one of our libraries must not be the one that we load.
        (packages / "click.py").write_text("OWNER = 'the image'\n")
        folder.chmod(0o555)

    def _base(self):
        for python in (os.path.realpath(sys.executable), f"/usr/bin/python{VERSION}"):
            try:
                subprocess.run([python, "-c", "import venv"], check=True, **self._identity())
            except (OSError, subprocess.CalledProcessError):
                continue
            return python
        pytest.skip(f"no Python {VERSION} that another user may run")

    def _identity(self):
        return {"user": self.user, "group": self.user, "extra_groups": []} if self.user else {}

    def scratch(self):
        folder = Path(tempfile.mkdtemp(dir=self.folder.parent))
        os.chown(folder, self.user or -1, -1)
        return folder

    def start(self, command, scratch, **variables):
        path = f"{self.python.parent}:/usr/bin:/bin"
        environ = {"PATH": path, "HOME": str(self.folder), "TMPDIR": str(scratch), **ENVIRONMENT}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            command, cwd=self.folder, env=environ | variables, **pipes, **self._identity()
        )

    def run(self, command, scratch, **variables):
        process = self.start(command, scratch, **variables)
        stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def own_folder(self, scratch):
        return scratch / f"commsan-files-{self.user or os.geteuid()}"


@pytest.fixture(scope="module")
def image():
    with tempfile.TemporaryDirectory() as top:  # pytest's own folders are closed to others
        os.chmod(top, 0o755)
        Path(top, "image").mkdir()
        yield Image(Path(top, "image"))


@pytest.fixture(scope="module")
def scratch(image):
    return image.scratch()


@pytest.fixture(scope="module")
def with_torch(image, scratch):
    found = image.run(
        [image.python, "-c", "open(__import__('typing_extensions').__file__)"], scratch
    )
    if found.returncode:
        pytest.skip("another user may not read this torch")
    return image


def test_it_runs_the_demo(with_torch, scratch):
    image = with_torch
    assert image.run([image.python, "-c", "import commsan"], scratch).returncode
    job = torchrun(2, "pipeline.py", python=image.python)
    done = image.run([image.file, "run", "--out", scratch / "out", "--", *job], scratch)
    report = json.loads((scratch / "out/report.json").read_text())
    assert report["findings"][0]["cause"] == "async.buffer-modified", done.stderr
    assert done.returncode == 1 and "microbatch 2" in done.stdout
    assert (scratch / "out/report.html").exists()


def test_its_dry_run_leaves_no_trace(image, scratch):
    job = ["sh", "-c", f"id -u >{scratch}/checkpoint; cat {scratch}/checkpoint"]
    done = image.run([image.file, "dry-run", "--out", scratch / "dry", "--", *job], scratch)
    if "cannot keep the job from" in done.stderr and "set-up failed" not in done.stderr:
        pytest.skip("this user may not make namespaces")
    assert done.stdout.startswith(f"{image.user or os.geteuid()}\n"), done.stderr
    assert not (scratch / "checkpoint").exists()


@pytest.mark.frameworks
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler")
def test_a_recorder_that_it_builds_ahead_serves_another_user(with_torch, scratch):
    image = with_torch
    cache = {"COMMSAN_CACHE": str(image.folder.parent / "cache")}
    environ = {"PATH": os.environ["PATH"], "TMPDIR": tempfile.mkdtemp(dir=scratch.parent), **cache}
    subprocess.run([image.python, image.file, "build"], env=environ, check=True)
    job = torchrun(2, "pipeline.py", python=image.python)
    out = scratch / "native"
    image.run([image.file, "run", "--out", out, "--", *job], scratch, CXX="absent", **cache)
    report = json.loads((out / "report.json").read_text())
    assert (report["recorder"], report["recorder_reason"]) == ("native", "")
    assert report["findings"][0]["cause"] == "async.buffer-modified"


def test_the_job_sees_nothing_of_ours(image, scratch):
    look = (
        "import click, importlib.util as u, json, sys; "
        "print(click.OWNER, sys.path, [u.find_spec(n) for n in ('commsan', 'msgspec', 'psutil')])"
    )
    job = [image.python, "-c", look]
    wrapped = image.run([image.file, "run", "--out", scratch / "bare", "--", *job], scratch)
    assert wrapped.stdout == image.run(job, scratch).stdout
    assert wrapped.stdout.endswith("[None, None, None]\n")


def test_attach_works_from_it_and_adds_no_library(with_torch, scratch):
    program = f"""
import importlib.util, commsan
commsan.attach({str(scratch / "attached")!r})
import torch.distributed as dist
dist.init_process_group("gloo", init_method="file://{scratch}/store", rank=0, world_size=1)
dist.barrier()
dist.destroy_process_group()
assert importlib.util.find_spec("msgspec") is None
"""
    image = with_torch
    done = image.run([image.python, "-c", program], scratch, PYTHONPATH=str(image.file))
    assert done.returncode == 0, done.stderr
    assert json.loads((scratch / "attached/report.json").read_text())["groups"]


def test_every_compiled_library_and_py_spy_come_along(image, scratch):
    (scratch / "job.sh").write_text("export NCCL_DEBGU=INFO\n")
    assert "NCCL_DEBUG" in image.run([image.file, "check", scratch / "job.sh"], scratch).stdout
    archive = shutil.make_archive(str(scratch / "logs"), "tar", ROOT / "examples/failed-job")
    zstandard = pytest.importorskip("zstandard")
    (scratch / "logs.zst").write_bytes(zstandard.compress(Path(archive).read_bytes()))
    assert image.run([image.file, "diagnose", scratch / "logs.zst"], scratch).returncode == 1
    (spy,) = image.own_folder(scratch).glob("*/bin/py-spy")
    assert image.run([spy, "--version"], scratch).stdout.startswith("py-spy")


def test_many_first_starts_at_once_and_a_swept_folder(image):
    scratch = image.scratch()
    ranks = [image.start([image.file, "--version"], scratch) for _ in range(8)]
    assert {rank.communicate()[0].partition(" ")[0] for rank in ranks} == {"commsan"}
    (unpacked,) = image.own_folder(scratch).iterdir()
    shutil.rmtree(unpacked / "click")
    (unpacked / "commsan/cli/__init__.py").write_text("")
    assert image.run([image.file, "--version"], scratch).returncode == 0


@pytest.mark.parametrize("kind", ["foreign", "open", "link"])
def test_a_folder_that_is_not_the_users_alone_is_never_used(image, kind):
    if kind == "foreign" and not image.user:
        pytest.skip("needs root to leave another user's files")
    scratch = image.scratch()
    taken = image.scratch() if kind == "link" else image.own_folder(scratch)
    taken.mkdir(exist_ok=True)
    taken.chmod(0o755 if kind == "link" else 0o777)
    if kind == "link":
        image.own_folder(scratch).symlink_to(taken)
    elif kind == "open":
        os.chown(taken, image.user or -1, -1)
    # With the other temporary folders out of reach, it can only unpack beside the taken one.
    program = (
        "import os; isdir = os.path.isdir; "
        "os.path.isdir = lambda p: p not in ('/tmp', '/var/tmp', '/dev/shm') and isdir(p); "
        "import commsan; print(commsan.__file__)"
    )
    done = image.run([image.python, "-c", program], scratch, PYTHONPATH=str(image.file))
    assert done.stdout.startswith(f"{scratch}/commsan-files-"), done.stderr
    assert not list(taken.iterdir())
    assert list(scratch.iterdir()) == [image.own_folder(scratch)]


def test_a_python_that_it_does_not_serve_hands_over_or_says_so(image, scratch):
    other = scratch / "other"
    with zipfile.ZipFile(image.file) as source, zipfile.ZipFile(other, "w") as target:
        target.writestr("__main__.py", source.read("__main__.py"))
        target.writestr("commsan-payload/build.json", json.dumps({"pythons": ["3.99"]}))
    done = image.run([image.python, other], scratch)
    assert (done.returncode, done.stderr) == (
        2,
        f"commsan: this file needs Python 3.99, and found only {VERSION}\n",
    )
    for name, script in (("shims", "exit 127"), ("real", 'echo "handed $*"')):
        (scratch / name).mkdir()
        (scratch / name / "python3.99").write_text(f"#!/bin/sh\n{script}\n")
        (scratch / name / "python3.99").chmod(0o755)
    done = image.run([image.python, other, "-h"], scratch, PATH=f"{scratch}/shims:{scratch}/real")
    assert done.stdout == f"handed {other} -h\n"
