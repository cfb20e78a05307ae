"""Slowness from stored recordings of simulated jobs that are too large or too long to run."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from timed_jobs import Job
from timed_recordings import write_run

import commsan
from commsan.analysis.recordings import slowness
from commsan.model.pace import column
from commsan.model.pace_log import PaceLog
from commsan.model.recording import NodeState
from commsan.readers.recording import stored


def diagnosed(job, folder):
    write_run(job.run()[0], folder)
    return commsan.diagnose(folder)


def kinds(report):
    return [(each.slowness.kind, each.ranks) for each in report.findings]


def slow(rank, since=0):
    return lambda r, step, part: 0.4 * (r == rank and part == "forward" and step >= since)


def test_one_rank_among_more_than_are_replayed(tmp_path):
    job = Job(data=40, stages=2, tensor=2, microbatches=2, steps=12, skew_s=300, extra=slow(133))
    report = diagnosed(job, tmp_path)
    assert kinds(report) == [("rank", (133,))]
    assert (report.findings[0].hosts, report.findings[0].sites[0].function) == (
        ("node16",),
        "forward",
    )
    rows = report.timing.ranks
    assert len(rows) <= 64 and 133 in max(rows, key=lambda row: row.work_s).ranks


def test_a_pause_is_counted_although_the_replayed_steps_have_none(tmp_path):
    def extra(rank, step, part):
        return 200.0 * (rank == 0 and part == "save_checkpoint" and step % 1000 == 0)

    report = diagnosed(Job(data=2, steps=3900, extra=extra), tmp_path)
    assert kinds(report) == [("pause", (0,))]
    assert "every 1,000 steps" in report.findings[0].summary
    assert report.findings[0].slowness.gain == pytest.approx(0.507 / 0.307, rel=0.05)
    assert len(report.timing.steps) <= 128 and report.timing.steps[-1] == 3900


def test_a_rank_that_slowed_long_ago_gets_its_step_and_line(tmp_path):
    report = diagnosed(Job(data=2, steps=2000, extra=slow(1, since=500)), tmp_path)
    assert kinds(report) == [("slowed", (1,))]
    assert abs(report.findings[0].step - 500) <= 16
    assert report.findings[0].sites[0].function == "forward"


@pytest.mark.parametrize(
    "damage", [{"stride": 0}, {"totals": b"\xff" * 400}, {"active_s": -1.0}, {"step": 1 << 60}]
)
def test_impossible_times_are_refused_with_the_files_name(tmp_path, damage):
    write_run(Job(data=2, steps=8).run()[0], tmp_path)
    path = next(tmp_path.rglob(stored.STATE_FILE))
    state = stored.decode(path.read_bytes(), NodeState)
    ranks = tuple(replace(each, pace=replace(each.pace, **damage)) for each in state.ranks)
    path.write_bytes(stored.encode(replace(state, ranks=ranks)))
    with pytest.raises(commsan.InputError, match=r"state .*(impossible|a step)"):
        commsan.diagnose(tmp_path)


def test_a_failure_in_the_analysis_is_a_gap_and_costs_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(slowness, "explain_slowness", lambda *_: 1 / 0)
    report = diagnosed(Job(data=2, steps=8), tmp_path)
    assert report.scope.startswith("2 ranks")
    assert any("ZeroDivisionError" in gap.summary for gap in report.gaps)


def test_a_pause_of_all_ranks_is_found_without_an_optimizer(tmp_path):
    def extra(rank, step, part):
        return 2.0 * (part == "evaluate" and step % 10 == 0)

    report = diagnosed(Job(data=2, has_optimizer=False, extra=extra), tmp_path)
    assert kinds(report) == [("pause", (0, 1))]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 10**6), st.integers(1, 10**10)), min_size=2, max_size=300))
def test_the_sums_are_bounded_and_lose_no_time(steps):
    log, number, time, ends = PaceLog(entries=8), 0, 0, []
    for skipped, took in steps:
        number, time = number + skipped, time + took
        log.add_wait(took // 2)
        log.end_step(number, time)
        ends.append((number, time))
    totals = log.summary().totals
    assert len(column(totals, "steps")) <= 8
    assert sum(column(totals, "steps")) == pytest.approx(number - ends[0][0])
    assert sum(column(totals, "took")) == pytest.approx((time - ends[0][1]) / 1e9)
    assert sum(column(totals, "blocked")) <= sum(column(totals, "took"))
