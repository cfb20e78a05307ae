"""Starts real jobs on loopback, with or without commsan."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from ports import free_port

ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent
COMMSAN = [sys.executable, "-m", "commsan"]
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
    "DS_ACCELERATOR": "cpu",
}

NCCL_ON_LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",  # jobs that run at once would share its port
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "3000",
}
NCCL_PROGRAMS = ROOT / "tests" / "run" / "gpu" / "nccl_programs.py"


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    out: Path

    @property
    def report(self):
        return json.loads((self.out / "report.json").read_text())

    @property
    def errors(self):
        return [finding for finding in self.report["findings"] if finding["severity"] == "error"]

    def having(self, cause):
        return [finding for finding in self.report["findings"] if finding["cause"] == cause]


@functools.cache
def can_isolate():
    """Tell whether the kernel has the means that a dry run asks for."""
    command = "unshare -Urmni mount -t tmpfs none /tmp"
    return subprocess.run(command, shell=True, capture_output=True).returncode == 0


def framework_python(name):
    """Return the interpreter that `make frameworks` installed a framework for, or skip."""
    folder = ROOT / ".frameworks" / name
    if not (folder / "installed").exists():
        pytest.skip(f"run `make frameworks` to install {name}")
    return str(folder / "bin" / "python")


def torchrun(ranks, script, *arguments, python=sys.executable, options=()):
    return [
        *(python, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *options),
        *("--master-addr", "127.0.0.1", "--master-port", str(free_port())),
        *map(str, (script, *arguments)),
    ]


def torchrun_as_hosts(ranks, script, *arguments):
    """Ranks can share a GPU only if NCCL and their framework take each for a host of its own."""
    pose = "NCCL_HOSTID=host$RANK GROUP_RANK=$RANK LOCAL_RANK=0 LOCAL_WORLD_SIZE=1"
    command = ["sh", "-c", f'{pose} exec "$@"', "sh", sys.executable, script, *arguments]
    return torchrun(ranks, *command, options=["--no-python"])


def execute(command, folder, env=None, timeout=240):
    """Run a command to its end. If it outlasts `timeout`, end it and all that it started."""
    folder.mkdir(parents=True, exist_ok=True)
    with subprocess.Popen(
        command,
        cwd=folder,
        env={**os.environ, **ENVIRONMENT, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()
            pytest.fail(f"still running after {timeout} s:\n{process.communicate()[1][-3000:]}")
    return Outcome(process.returncode, stdout, stderr, folder / "out")


@contextlib.contextmanager
def in_background(command, folder, ranks, env=None):
    """Yield a job once each rank has made a file `ready*` in `folder`, and end it afterwards."""
    job = subprocess.Popen(command, cwd=folder, env={**os.environ, **ENVIRONMENT, **(env or {})})
    try:
        while len(list(folder.glob("ready*"))) < ranks:
            assert job.poll() is None
            time.sleep(0.2)
        yield job
    finally:
        if job.poll() is None:
            for process in (*psutil.Process(job.pid).children(recursive=True), job):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        job.wait()


def sanitize(command, folder, *flags, env=None, timeout=240):
    return execute([*COMMSAN, "run", "--out", "out", *flags, "--", *command], folder, env, timeout)


def marked_lines(script, mark="fault"):
    lines = Path(script).read_text().splitlines()
    return {number for number, line in enumerate(lines, 1) if re.search(rf"# {mark}$", line)}


def assert_unharmed(job, *warnings):
    """The job ran to its end, and no error was claimed at any moment."""
    assert (job.status, job.errors) == (0, []), job.stderr
    assert "error[" not in job.stderr and "stopping" not in job.stderr, job.stderr
    warned = {f["cause"] for f in job.report["findings"] if f["severity"] == "warning"}
    assert warned - {"process.slow"} == set(warnings), job.stderr


def only_error(job, cause, ranks):
    assert [(f["cause"], f["ranks"]) for f in job.errors] == [(cause, ranks)], job.stderr
    assert job.status != 0
    return job.errors[0]
