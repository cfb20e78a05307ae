"""Start `commsan probe` on several ranks, and read what they print."""

import os
import subprocess
import sys
from pathlib import Path

import msgspec
from ports import free_port

from commsan.model.report import Report

PROBE = (sys.executable, "-m", "commsan", "probe", "--format", "json")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
_INHERITED = ("PATH", "HOME", "PYTHONPATH", "LD_LIBRARY_PATH", "TMPDIR", "CUDA_VISIBLE_DEVICES")

# Runs in every Python of one rank, and spoils a call in those that go on to import torch.
_SABOTAGE = """
import os, sys, time

def spoil():
    dist = sys.modules.get("torch.distributed")
    if dist:
        real = dist.{call}
        def spoilt(tensor, *arguments):
            real(tensor, *arguments)
            {fault}
        dist.{call} = spoilt

os.register_at_fork(after_in_child=spoil)
"""


def environment(**variables: object) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return inherited | {name: str(value) for name, value in variables.items()}


def on_path(folder: Path) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def sabotage(folder: Path, call: str, fault: str) -> dict[str, str]:
    """Return variables under which `fault` runs after each `torch.distributed.<call>`."""
    (folder / "sitecustomize.py").write_text(_SABOTAGE.format(call=call, fault=fault))
    return on_path(folder)


def start_on_loopback(ranks: list[dict[str, object] | None], *options: str, port: int = 0):
    """Start a rank with each set of variables; None is a rank that never starts."""
    shared = {
        "WORLD_SIZE": len(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port or free_port(),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    return [
        subprocess.Popen([*PROBE, *options], env=environment(RANK=rank, **shared | own), **PIPES)
        for rank, own in enumerate(ranks)
        if own is not None
    ]


def report_of(processes: list[subprocess.Popen]) -> Report:
    """Return the first process's report, having checked that the others leave quietly."""
    try:
        (printed, errors), *others = [process.communicate(timeout=280) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert printed, errors
    print(printed)
    report = msgspec.json.decode(printed, type=Report)
    assert processes[0].returncode == (1 if report.root_cause else 0), errors
    assert [output for output, _ in others] == [""] * len(others)
    assert [process.returncode for process in processes[1:]] == [0] * len(others), others
    return report


def statuses(report: Report) -> dict[str, str]:
    return {stage.name: stage.status for stage in report.stages}


def verdicts(report: Report) -> list[tuple[str, str, tuple[int, ...]]]:
    return [(found.severity, found.cause, found.ranks) for found in report.findings]
