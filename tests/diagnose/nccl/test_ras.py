"""`snapshot` and `diagnose` on the real libnccl's RAS service."""

import contextlib
import sys
import time
from pathlib import Path

import psutil
import pytest
import real_nccl
from jobs import in_background
from ports import free_port

from commsan import diagnose, snapshot
from commsan.collect.snapshot import ras, watch
from commsan.collect.snapshot.spy import find_spy

JOB = Path(__file__).with_name("job.py")
RANKS = 4
FORMS = ("json", "text")  # before 2.28, both give text


@contextlib.contextmanager
def running(fault, folder, release):
    """Yield the launcher, rank 1 and where RAS listens, once the ranks have made their calls."""
    address = ras.Address("127.0.0.1", free_port())
    variables = {"NCCL_RAS_ENABLE": "1", "NCCL_RAS_ADDR": f"{address.host}:{address.port}"}
    command = real_nccl.ranks(RANKS, sys.executable, JOB, fault, options=["--keep-going"])
    with in_background(command, folder, RANKS, real_nccl.environment(release) | variables) as job:
        # RAS's processes learn of each other a little after NCCL has started.
        while "INCOMPLETE" in ras.ask(address, "text"):
            time.sleep(0.1)
        yield job, psutil.Process(int((folder / "pid1").read_text())), address


def findings(folder, *reports):
    (folder / "ras.txt").write_text("".join(reports))
    report = diagnose([folder / "ras.txt"])
    assert report.gaps == ()
    return report.findings


def verdicts(folder, *reports):
    return [(each.severity, each.cause, each.ranks) for each in findings(folder, *reports)]


@pytest.fixture
def quick_snapshots(monkeypatch):
    monkeypatch.setattr(watch, "WATCH_S", 1.0)
    monkeypatch.setattr("commsan.collect.snapshot.node._RAS_PAUSE_S", 0)
    monkeypatch.setattr("commsan.analysis.inspections.activity.STUCK_S", 0)


@pytest.mark.parametrize("release", real_nccl.releases())
def test_a_correct_job_is_quiet_until_a_rank_dies(release, tmp_path):
    with running("none", tmp_path, release) as (_, odd, address):
        for form in FORMS:
            assert verdicts(tmp_path, ras.ask(address, form), ras.ask(address, form)) == []
        odd.kill()
        odd.wait()
        for form in FORMS:
            ((severity, cause, ranks),) = verdicts(tmp_path, ras.ask(address, form))
            assert (severity, cause) == ("error", "peer.lost")
            # 2.26 sometimes lists a communicator from stray memory, whose ranks are missing too.
            assert ranks == (1,) or (release == "nccl-2.26" and not ranks)


@pytest.mark.parametrize("release", real_nccl.releases())
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("absent", "collective.missing-rank"),
        pytest.param("operation", "collective.op-mismatch", marks=pytest.mark.frameworks),
    ],
)
def test_counts_that_differ_and_stay_so(fault, cause, release, tmp_path):
    with running(fault, tmp_path, release) as (_, _, address):
        for form in FORMS:
            first, second = ras.ask(address, form), ras.ask(address, form)
            assert verdicts(tmp_path, first) == [("warning", cause, (1,))]
            assert verdicts(tmp_path, first, second) == [("error", cause, (1,))]


@pytest.mark.frameworks
@pytest.mark.parametrize("release", real_nccl.releases())
def test_a_stopped_rank_that_shares_the_port_does_not_swallow_the_query(release, tmp_path):
    with running("size", tmp_path, release) as (_, odd, address):
        odd.suspend()
        for form in FORMS * 5:  # each has one chance in four to reach that rank first
            assert verdicts(tmp_path, ras.ask(address, form)) == [("error", "peer.lost", (1,))]


@pytest.mark.frameworks
@pytest.mark.parametrize("release", real_nccl.releases())
def test_a_dead_rank_is_named_and_not_those_that_lost_their_link_to_it(release, tmp_path):
    with running("lost-link", tmp_path, release) as (_, odd, address):
        odd.kill()
        odd.wait()
        for form in FORMS:
            assert verdicts(tmp_path, ras.ask(address, form)) == [("error", "peer.lost", (1,))]


@pytest.mark.frameworks
def test_a_rank_that_ras_gives_up_on(tmp_path):
    with running("size", tmp_path, "nccl") as (_, odd, address):
        odd.kill()
        while "DEAD" not in ras.ask(address, "text"):  # after a minute
            time.sleep(5)
        for form in FORMS:
            (found,) = findings(tmp_path, ras.ask(address, form))
            assert (found.cause, found.certainty, found.ranks) == ("peer.lost", "likely", (1,))


@pytest.mark.skipif(not find_spy(), reason="needs py-spy")
@pytest.mark.parametrize("release", real_nccl.releases(oldest="2.27"))
def test_a_snapshot_names_the_global_rank_that_a_subgroup_lacks(release, tmp_path, quick_snapshots):
    with running("absent-after-split", tmp_path, release) as (job, _, _):
        taken = snapshot(tmp_path / "out", pid=job.pid)
    root = diagnose([tmp_path / "out"]).root_cause

    assert ("NCCL RAS", "passed") in [(stage.name, stage.status) for stage in taken.stages]
    assert (root.cause, root.ranks) == ("collective.missing-rank", (1,))


@pytest.mark.frameworks
def test_a_snapshot_spares_an_nccl_that_a_query_can_crash(tmp_path, quick_snapshots):
    with running("absent", tmp_path, "nccl-2.26") as (job, _, _):
        taken = snapshot(tmp_path / "out", pid=job.pid)

    assert any("a query can crash NCCL 2.26.2" in gap.summary for gap in taken.gaps)
