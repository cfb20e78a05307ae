"""Real processes, pipes and sockets, with stand-ins for what needs a GPU."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from ports import free_port
from simulated_dumps import Recorder
from simulated_jobs import Job, call
from supervised import eventually

from commsan import InputError, diagnose, snapshot
from commsan.collect.snapshot import deadline, discovery, gpus, spy, watch
from commsan.supervisor.job.process import is_alive

pytestmark = pytest.mark.skipif(not spy.find_spy(), reason="needs py-spy")

PIPE = {"TORCH_NCCL_DEBUG_INFO_PIPE_FILE": "pipe_", "TORCH_FR_DUMP_TEMP_FILE": "dump_"}
RAS = """\
Job summary
===========

  Nodes  Processes         GPUs  Processes     GPUs
(total)   per node  per process    (total)  (total)
      1          3            1          3        3

Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    0         1         1         3         3         3   RUNNING  MISMATCH

#0-0 (00000000000000a0) MISMATCH
  Communicator ranks have different AllReduce operation counts
  2 ranks have launched up to operation 41
  Rank 1 has launched up to operation 40 -- GPU 1 managed by process 906 on node 10.0.0.2
"""


@pytest.fixture(autouse=True)
def short_watch(monkeypatch):
    monkeypatch.setattr(watch, "WATCH_S", 1.0)
    monkeypatch.setattr(watch, "_PAUSE_S", (0.15, 0.2))
    monkeypatch.setattr("commsan.collect.snapshot.node._RAS_PAUSE_S", 0)
    for module in ("activity", "hang_or_slow"):
        monkeypatch.setattr(f"commsan.analysis.inspections.{module}.STUCK_S", 0.1)


def has_settled(note, role):
    """Tell whether a rank has come as far as it will. After its note, it only sleeps or exits."""
    if not (pid := note.exists() and note.read_text()):
        return False
    return role == "exit" or psutil.Process(int(pid)).status() == psutil.STATUS_SLEEPING


@pytest.fixture
def start(tmp_path):
    launchers = []

    def start(*roles, **variables):
        command = [sys.executable, Path(__file__).with_name("stand_in.py"), "launch", *roles]
        launchers.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables))
        for rank, role in enumerate(roles):
            eventually(partial(has_settled, tmp_path / f"ready{rank}", role))
        launcher = psutil.Process(launchers[-1].pid)
        eventually(
            lambda: sum(map(is_alive, launcher.children())) == len(roles) - roles.count("exit")
        )
        return launchers[-1].pid

    yield start
    for launcher in launchers:
        for process in (*psutil.Process(launcher.pid).children(recursive=True), launcher):
            with contextlib.suppress(psutil.Error):
                process.kill()
        launcher.wait()


def verdict(folder, pid):
    collected = snapshot(folder / "out", pid=pid)
    return collected, diagnose(folder / "out")


def tool(folder, monkeypatch, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return str(folder / name)


def test_a_pod_names_itself_and_its_node_and_its_launcher_is_no_rank(tmp_path, start):
    pod = {"KUBERNETES_SERVICE_HOST": "x", "HOSTNAME": "train-3", "NODE_NAME": "gke.node-7"}
    pid = start("wait", "load", "wait", RANK="0", WORLD_SIZE="2", **pod)
    collected, report = verdict(tmp_path, pid)
    assert collected.scope == "ranks 0-2 of 3 on train-3"
    root = report.root_cause
    assert (root.ranks, root.hosts, root.pods) == ((1,), ("gke.node-7",), ("train-3",))


def test_without_a_pid_only_the_slurm_job_at_hand_is_taken(tmp_path, start, monkeypatch):
    family = psutil.Process(start("wait", "load", SLURM_JOB_ID="7")).children(recursive=True)
    monkeypatch.setattr(psutil, "process_iter", lambda _: [with_uids(each) for each in family])
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert [each.rank for each in discovery.find_jobs(None, [])[0].ranks] == [0, 1]
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    with pytest.raises(InputError, match="no rank of yours"):
        discovery.find_jobs(None, [])


def with_uids(process):
    process.info = {"uids": process.uids()}
    return process


def test_a_rank_that_has_exited_is_missed_only_by_who_sees_its_launcher(tmp_path, start):
    _, report = verdict(tmp_path, start("wait", "wait", "exit"))
    assert report.root_cause.summary == "rank 2 has exited while ranks 0-1 wait in all_reduce"
    _, report = verdict(tmp_path / "alone", int((tmp_path / "ready0").read_text()))
    assert not report.root_cause and report.gaps[0].ranks == (1, 2)


def test_a_stopped_rank_is_named_and_stays_as_it_was(tmp_path, start):
    pid = start("wait", "wait", "wait")
    stopped = psutil.Process(int((tmp_path / "ready1").read_text()))
    stopped.send_signal(signal.SIGSTOP)
    root = verdict(tmp_path, pid)[1].root_cause
    assert root.ranks == (1,) and f"kill -CONT {stopped.pid}" in root.fix[0]
    assert stopped.status() == psutil.STATUS_STOPPED


@pytest.mark.parametrize("role", ["load", "count"])
def test_dumps_come_through_the_pipe_and_blame_only_a_stuck_rank(tmp_path, start, role):
    Recorder(Job([[call("all_reduce")] * 2] * 3, frozen={1: 1})).write(
        tmp_path / "prepared", "rank_"
    )
    (tmp_path / "dump_0").write_text("an older job's")
    collected, report = verdict(tmp_path, start("wait", role, "wait", **PIPE))
    assert not collected.gaps and "3 dumps" in report.scope
    if role == "count":
        assert [(f.cause, f.severity) for f in report.findings] == [("process.slow", "warning")]
    else:
        assert report.root_cause.summary.startswith("rank 1 never called all_reduce #2")
        assert report.root_cause.sites[0].code == "time.sleep(600)"


def test_a_pipe_that_nothing_reads_is_a_gap(tmp_path, start):
    (gap,) = snapshot(tmp_path / "out", pid=start("deaf", "deaf", **PIPE)).gaps
    assert gap.summary.endswith("nothing reads the pipe") and gap.ranks == (0, 1)


@pytest.mark.parametrize(
    ("torch", "use_nccl2", "says"),
    [
        ("2.16.0+cu130", "0", "nccl2 backend has no pipe"),
        ("2.15.0", "", "nccl2 backend has no pipe"),
        ("2.14.1", "1", "nccl2 backend has no pipe"),
        ("2.15.0", "0", "torch made no pipe"),
        ("2.14.1", "", "torch made no pipe"),
    ],
)
def test_nccl2_cannot_be_asked_for_a_dump(tmp_path, start, monkeypatch, torch, use_nccl2, says):
    monkeypatch.setattr("commsan.collect.snapshot.node._versions", lambda _: {"torch": torch})
    pid = start("pipeless", "pipeless", TORCH_DIST_USE_NCCL2=use_nccl2, **PIPE)
    (gap,) = snapshot(tmp_path / "out", pid=pid).gaps
    assert says in gap.summary and "PIPE_FILE" not in gap.remedy
    assert ("comm_lib_trace_rank_" in gap.remedy) == ("nccl2" in says)


def test_ras_is_asked_twice_and_singles_out_a_rank(tmp_path, start):
    (tmp_path / "ras").write_text(RAS)
    pid = start("wait", "wait", "wait", NCCL_RAS_ADDR=f"localhost:{free_port()}")
    root = verdict(tmp_path, pid)[1].root_cause
    assert (root.cause, root.ranks) == ("collective.missing-rank", (1,))
    assert root.hosts == (socket.gethostname(),)
    assert (tmp_path / "asked").read_text() == "SET FORMAT json\nVERBOSE STATUS\n" * 2


@pytest.mark.parametrize(("role", "version"), [("count", "2.28.9"), ("wait", "2.27.3")])
def test_ras_is_spared_where_a_query_could_do_harm(tmp_path, start, monkeypatch, role, version):
    monkeypatch.setattr("commsan.collect.snapshot.node._versions", lambda _: {"nccl": version})
    monkeypatch.setattr(watch, "WATCH_S", 30 if role == "count" else 0)
    (tmp_path / "ras").write_text(RAS)
    snapshot(tmp_path / "out", pid=start(role, role, NCCL_RAS_ADDR=f"localhost:{free_port()}"))
    assert not (tmp_path / "asked").exists()


def test_a_listener_that_is_not_the_jobs_is_left_alone(tmp_path, start):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        address = f"localhost:{stranger.getsockname()[1]}"
        snapshot(tmp_path / "out", pid=start("wait", "wait", NCCL_RAS_ADDR=address))
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()


def test_only_this_jobs_xids_count(tmp_path, start, monkeypatch):
    pid = start("wait", "wait")
    now = time.time() - psutil.boot_time() + 5
    lines = [(0.5, "3b", 48), (now, "5e", 74), (now, "3b", 79)]
    log = "".join(
        f"[{at:12.6f}] NVRM: Xid (PCI:0000:{bus}:00): {xid}, pid=1\n" for at, bus, xid in lines
    )
    tool(tmp_path, monkeypatch, "dmesg", f"cat <<E\n{log}E")
    tool(tmp_path, monkeypatch, "nvidia-smi", "echo '0, 00000000:3B:00.0, H100'")
    monkeypatch.setattr(gpus, "addresses_in_use", lambda _: {"0000:3b:00"})
    report = verdict(tmp_path, pid)[1]
    assert [each.summary for each in report.findings] == [
        "GPU 0000:3b:00 fell off the bus (Xid 79)"
    ]
    (stored,) = (tmp_path / "out").glob("*/snapshot.json")
    assert json.loads(stored.read_text())["nvidia_smi"] == ["0, 00000000:3B:00.0, H100"]


def test_tools_that_hang_or_refuse_become_gaps_with_remedies(tmp_path, start, monkeypatch):
    pid = start("wait", "load")
    refusing = tool(
        tmp_path, monkeypatch, "py-spy", "echo 'Permission Denied: try sudo' >&2; exit 1"
    )
    tool(tmp_path, monkeypatch, "nvidia-smi", "exec sleep 600")
    tool(tmp_path, monkeypatch, "dmesg", "echo 'dmesg: read: Operation not permitted' >&2; exit 1")
    monkeypatch.setattr(watch, "find_spy", lambda: refusing)
    monkeypatch.setattr(deadline, "STEP_S", 2)
    collected, report = verdict(tmp_path, pid)
    assert [gap.summary for gap in report.gaps] == [
        "gave no stack: no permission to read the process's memory",
        "nvidia-smi could not be read: no answer within 2 s",
        "kernel Xid lines could not be read: Operation not permitted",
    ]
    assert "SYS_PTRACE" in collected.gaps[0].remedy and not report.findings


def test_without_py_spy_the_remedy_is_to_install_it(tmp_path, start, monkeypatch):
    monkeypatch.setattr(watch, "find_spy", lambda: None)
    (gap,) = snapshot(tmp_path / "out", pid=start("wait", "load")).gaps
    assert "commsan[snapshot]" in gap.remedy


def test_bad_requests_are_refused(tmp_path, start):
    with pytest.raises(InputError, match="there is no process"):
        snapshot(tmp_path, pid=2**22 + 1)
    with pytest.raises(InputError, match="no rank runs under"):
        snapshot(tmp_path, pid=start())
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="file/out: cannot be written"):
        snapshot(tmp_path / "file/out", pid=start("wait", "wait"))
