"""`diagnose` on what the real libnccl logs."""

import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import real_nccl
from jobs import in_background

from commsan import diagnose

JOB = Path(__file__).with_name("job.py")
RANKS = 3
VARIABLES = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,BOOTSTRAP,ENV,NET,COLL",
    "NCCL_SOCKET_RETRY_CNT": "2",
}
MERGED = ["sh", "-c", 'exec "$@" >>job.log 2>&1', "sh"]
SMALL_SHM = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=1m none /dev/shm && "$@"', "sh"]
TIME_LIMIT = (
    "slurmstepd: error: *** JOB 7 ON node0 CANCELLED AT 2040-01-05T10:10:00 DUE TO TIME LIMIT ***\n"
)
RAISED = "NcclError: NCCL error"


class Case(NamedTuple):
    cause: str
    ranks: tuple[int, ...]
    until: tuple[tuple[str, int], ...] = ()  # texts and how often, if the ranks never get ready
    needs_names: bool = False  # no communicator gives the ranks, so only the files' names do


JOINED = ("- Init START", RANKS)
CASES = {
    "size": Case("collective.shape-mismatch", (1,)),
    "dtype": Case("collective.dtype-mismatch", (1,)),
    "operation": Case("collective.op-mismatch", (1,)),
    "reduction": Case("collective.arg-mismatch", (1,)),
    "root": Case("collective.arg-mismatch", (1,)),
    "size-after-split": Case("collective.shape-mismatch", (1,)),
    "message": Case("p2p.dtype-mismatch", (0, 1)),
    "killed": Case("peer.lost", (1,), ((RAISED, 2),)),
    "one-device": Case("device.duplicate", (0, 1), (JOINED, (RAISED, 1))),
    "world-size": Case("rendezvous.environment", (1,), (JOINED, ("Root : mismatch", 1))),
    "one-rank": Case("rendezvous.environment", (0, 1), (JOINED, ("already checked in", 1)), True),
    "interface": Case("network.interface", (1,), ((RAISED, 1),), True),
    "transport": Case("network.rdma", (1,), ((RAISED, 1),), True),
    "algorithm": Case("config.invalid-value", (0, 1, 2), ((RAISED, RANKS),)),
    "descriptors": Case("host.limits", (1,), (("Too many open files", 1),)),
    "no-such-peer": Case("collective.arg-mismatch", (1,), ((RAISED, 1),)),
}
IN_CI = ("size", "message", "killed", "one-device", "world-size", "interface", "algorithm")


def logs_of(fault, folder, release="nccl", form="merged", until=(), wrapper=(), **variables):
    """Run the job until its logs show all that they will, and return them."""
    options = ["--keep-going", *["--logs"] * (form == "named")]
    command = real_nccl.ranks(RANKS, sys.executable, JOB, fault, options=options)
    env = real_nccl.environment(release) | VARIABLES | variables
    if form == "debug-files":
        env["NCCL_DEBUG_FILE"] = "nccl.%h.%p.log"
    with in_background([*MERGED, *wrapper, *command], folder, 0 if until else RANKS, env):
        while not all(text_of(folder).count(text) >= times for text, times in until):
            time.sleep(0.05)
        # The ranks are killed one by one, and the last may yet complain of the first.
        (kept := folder / "kept").mkdir()
        written = (log for log in folder.glob("*.log") if log.stat().st_size)
        return [Path(shutil.copy(log, kept)) for log in written]


def text_of(folder):
    return "".join(log.read_text() for log in folder.glob("*.log"))


def verdicts(report):
    return [(each.cause, each.ranks) for each in report.findings if each.severity != "note"]


def runs():
    for fault, case in CASES.items():
        forms = ("named",) if case.needs_names else ("merged", "debug-files")
        for form in forms:
            is_cheap = fault in IN_CI and form == forms[0]
            yield pytest.param(fault, form, marks=() if is_cheap else pytest.mark.frameworks)


@pytest.mark.parametrize("release", real_nccl.releases())
@pytest.mark.parametrize(("fault", "form"), list(runs()))
def test_names_the_cause_and_the_ranks(fault, form, release, tmp_path):
    case = CASES[fault]
    report = diagnose(logs_of(fault, tmp_path, release, form, case.until))

    assert verdicts(report) == [(case.cause, case.ranks)]
    assert case.until or report.root_cause.certainty == "proven"


@pytest.mark.parametrize("release", real_nccl.releases())
@pytest.mark.parametrize(
    ("form", "variables"),
    [
        ("merged", {"NCCL_DEBUG_SUBSYS": "ALL"}),
        pytest.param("debug-files", {}, marks=pytest.mark.frameworks),
        pytest.param("named", {"NCCL_DEBUG_TIMESTAMP_LEVELS": "ALL"}, marks=pytest.mark.frameworks),
    ],
)
def test_a_correct_job_is_quiet_and_its_groups_are_known(form, variables, release, tmp_path):
    report = diagnose(logs_of("none", tmp_path, release, form, **variables))

    assert (verdicts(report), report.gaps) == ([], ())
    assert sorted(group.ranks for group in report.groups) == [(0, 1, 2), (1,), (2, 0)]
    assert all(group.ops for group in report.groups)
    assert report.versions["nccl"].startswith(release.partition("-")[2] or "2.")


@pytest.mark.frameworks
@pytest.mark.parametrize("release", real_nccl.releases())
def test_warnings_alone_are_quiet_or_give_the_cause(release, tmp_path):
    for folder in (correct := tmp_path / "correct", faulty := tmp_path / "faulty"):
        folder.mkdir()
    quiet = logs_of("none", correct, release, NCCL_DEBUG="WARN")
    failed = logs_of("one-device", faulty, release, until=[(RAISED, 1)], NCCL_DEBUG="WARN")

    assert verdicts(diagnose(quiet)) == []
    assert verdicts(diagnose(failed)) == [("device.duplicate", ())]


@pytest.mark.parametrize("release", real_nccl.releases(oldest="2.28"))
def test_the_parts_of_an_all_to_all_are_compared(release, tmp_path):
    report = diagnose(logs_of("parts", tmp_path, release))

    assert verdicts(report) == [("collective.shape-mismatch", (1,))]


@pytest.mark.parametrize("release", real_nccl.releases())
def test_an_absent_rank_is_pointed_out_once_the_job_is_stopped(release, tmp_path):
    (log,) = logs_of("absent", tmp_path, release)
    assert verdicts(diagnose([log])) == []

    log.write_text(log.read_text() + TIME_LIMIT)
    root = diagnose([log]).root_cause
    assert (root.cause, root.ranks) == ("process.terminated", ())
    assert "rank 1 had called fewer collectives than the others" in root.context


@pytest.mark.frameworks
@pytest.mark.parametrize("release", real_nccl.releases())
def test_an_unknown_warning_is_quoted(release, tmp_path):
    root = diagnose(logs_of("no-such-dtype", tmp_path, release, until=[(RAISED, 1)])).root_cause

    assert root.summary == "rank 1 got a warning from NCCL: AllReduce : invalid type 77"


@pytest.mark.frameworks
@pytest.mark.parametrize("release", real_nccl.releases())
def test_a_rank_that_dies_while_joining_is_no_fault_of_the_network(release, tmp_path):
    until = [JOINED, ("exceeded error retry count", 1)]
    ((cause, ranks),) = verdicts(
        diagnose(logs_of("killed-joining", tmp_path, release, until=until))
    )

    assert cause == "peer.lost"
    assert ranks in ((), (1,))  # it is known only if both others have been refused by then


@pytest.mark.parametrize("release", real_nccl.releases())
def test_a_small_dev_shm(release, tmp_path):
    if subprocess.run([*SMALL_SHM, "true"], capture_output=True).returncode:
        pytest.skip("a /dev/shm of the job's own needs root")
    logs = logs_of("none", tmp_path, release, until=[(RAISED, RANKS)], wrapper=SMALL_SHM)

    assert verdicts(diagnose(logs)) == [("host.shared-memory", (0, 1, 2))]
