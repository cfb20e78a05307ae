"""The probe on the loopback, over Gloo."""

import shutil
import socket
import subprocess

import pytest
from ports import free_port
from probe_jobs import (
    PIPES,
    PROBE,
    environment,
    on_path,
    report_of,
    sabotage,
    start_on_loopback,
    statuses,
    verdicts,
)

GLOO = ("--backend", "gloo")


def test_without_a_launcher_or_a_gpu_nothing_untested_passes():
    env = environment(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", NCCL_VENDOR_TOKEN="hush")
    report = report_of([subprocess.Popen(PROBE, env=env, **PIPES)])
    assert report.findings == ()
    passed = [name for name, status in statuses(report).items() if status != "skipped"]
    assert passed == ["rendezvous", "devices"]
    known = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    assert report.settings == {**known, "NCCL_VENDOR_TOKEN": "***"}


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_under_mpirun():
    env = environment(MASTER_PORT=free_port(), GLOO_SOCKET_IFNAME="lo")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    loopback = ["--mca", "oob_tcp_if_include", "lo"]
    report = report_of([subprocess.Popen([*mpirun, *loopback, *PROBE, *GLOO], env=env, **PIPES)])
    assert report.findings == ()
    assert statuses(report)["bus bandwidth"] == "passed"


def test_wrong_values_are_caught(tmp_path):
    spoilt = sabotage(tmp_path, "all_to_all_single", "tensor[5] += 1")
    report = report_of(start_on_loopback([{}, {}, spoilt], *GLOO))
    assert verdicts(report) == [("error", "data.corrupted", (2,))]
    assert "all_to_all: 1 of" in report.root_cause.evidence[0].text


def test_a_crash_is_laid_to_the_rank_that_crashed(tmp_path):
    spoilt = sabotage(tmp_path, "recv", "os.kill(os.getpid(), 9)")
    report = report_of(start_on_loopback([{}, spoilt], *GLOO))
    assert verdicts(report) == [("error", "process.crash", (1,))]


def test_a_survivor_says_that_rank_0_never_came():
    report = report_of(start_on_loopback([None, {}], "--timeout", "1"))
    assert verdicts(report) == [("error", "rendezvous.unreachable", ())]
    assert report.root_cause.summary.endswith("connection refused")


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        report = report_of(start_on_loopback([{}, None], port=squatter.getsockname()[1]))
    assert verdicts(report) == [("error", "rendezvous.port-in-use", (0,))]


def test_half_an_environment():
    report = report_of([subprocess.Popen(PROBE, env=environment(RANK=0), **PIPES)])
    assert verdicts(report) == [("error", "rendezvous.environment", ())]
    assert "WORLD_SIZE is not set" in report.root_cause.summary


def test_a_broken_torch_is_a_usage_error(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: no such file')")
    done = subprocess.run(PROBE, env=environment(**on_path(tmp_path)), **PIPES)
    assert done.returncode == 2
    assert "cannot import torch (ImportError: libcudnn.so.9: no such file)" in done.stderr


@pytest.mark.parametrize("option", ["--timeout=0", "--timeout=nan", "--timeout=inf", "--rounds=0"])
def test_options_out_of_range(option):
    done = subprocess.run([*PROBE, option], env=environment(), **PIPES)
    assert (done.returncode, done.stdout) == (2, "")
    assert option[2:].partition("=")[0] in done.stderr
