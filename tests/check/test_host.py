import json
import os
import resource
import subprocess
import sys
from importlib import metadata

import pytest
from msgspec.structs import replace

from commsan.analysis.settings.review import find_faults
from commsan.model.config import Setting
from commsan.readers.host import read_host


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    for name in os.environ:
        if name.startswith(("NCCL_", "GLOO_", "TORCH_", "PYTORCH_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


def check_here(**options):
    command = [sys.executable, "-X", "importtime", "-m", "commsan", "check", "--format", "json"]
    run = subprocess.run(command, capture_output=True, text=True, **options)
    assert "| torch" not in run.stderr
    return run.returncode, json.loads(run.stdout)


def test_this_host_passes_and_its_torch_is_not_imported():
    status, report = check_here()
    assert status == 0
    assert report["versions"].get("torch") == next(
        (found.version for found in metadata.distributions(name="torch")), None
    )


def test_real_faults_of_this_process(monkeypatch, tmp_path):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "nosuch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_TIMEOUT", "22")
    (tmp_path / ".nccl.conf").write_text("NCCL_IB_TIMEOUT=99\nNCCL_IB_RETRY_CNT=99\n")
    status, report = check_here(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    )
    found = {finding["cause"]: finding for finding in report["findings"]}
    assert status == 1
    assert "NCCL_SOCKET_IFNAME=nosuch" in found["network.interface"]["summary"]
    assert [site["line"] for site in found["config.invalid-value"]["sites"]] == [2]
    assert any("only 256 files" in finding["summary"] for finding in report["findings"])


def review_host(root, states, **facts):
    """Review a host whose adapters are a made-up /sys, since test machines have none."""
    for name, state in states.items():
        port = root / "sys/class/infiniband" / name / "ports/1"
        port.mkdir(parents=True)
        (port / "state").write_text(state)
    job = read_host(root)
    given = {"memlock-bytes": "unlimited", "stack": "8388608"}
    given |= {name.replace("_", "-"): value for name, value in facts.items()}
    job = replace(job, facts=job.facts | {name: Setting(value) for name, value in given.items()})
    return [f.finding.summary for f in find_faults([job]) if f.finding.severity != "note"]


UP = {"mlx5_1": "4: ACTIVE", "mlx5_10": "4: ACTIVE"}


@pytest.mark.parametrize(
    ("variables", "states", "facts", "says"),
    [
        ({}, UP, {}, ""),
        ({"NCCL_IB_HCA": "=mlx5_1:1"}, UP, {}, ""),
        ({"NCCL_IB_HCA": "mlx5"}, UP, {}, ""),
        ({"NCCL_IB_HCA": "mlx5_1"}, {"mlx5_1": "4: ACTIVE"}, {}, ""),
        ({"NCCL_IB_HCA": "mlx5_1"}, UP, {}, "also means mlx5_10"),
        ({"NCCL_IB_HCA": "^mlx5"}, UP, {}, "matches no active adapter"),
        ({"NCCL_IB_DISABLE": "1"}, UP, {}, "turns off InfiniBand"),
        ({"NCCL_IB_DISABLE": "1"}, {}, {}, ""),
        ({}, {"mlx5_0": "1: DOWN"}, {}, "has an active port"),
        ({}, UP, {"memlock_bytes": "65536"}, "lock only 64 KiB"),
        ({}, {}, {"memlock_bytes": "65536"}, ""),
        ({}, {}, {"shm_bytes": "67108864", "gpus": "yes"}, "only 64 MiB"),
    ],
)
def test_adapters_and_limits(monkeypatch, tmp_path, variables, states, facts, says):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    summaries = review_host(tmp_path, states, **facts)
    assert [says in summary for summary in summaries] == ([True] if says else [])
