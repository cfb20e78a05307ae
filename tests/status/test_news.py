"""Which run is shown, and whether it counts as live, whatever the clocks say."""

import random
import shutil
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import ROOT
from written_runs import ERROR, WrittenRun, ended, loading, rank, waiting

import commsan
from commsan.analysis.recordings.launcher import LauncherWait, explain_launcher_wait
from commsan.api.status import follow
from commsan.model.recording import Limits
from commsan.readers.recording.published import Version
from commsan.readers.recording.silences import WATCH_S, Look, Silences

RUNNING = [rank(number) for number in range(4)]
ENDED = [ended(number) for number in range(4)]
SKEWS = [0, 7, -7, 45, -45, 5 * 3600, -5 * 3600]


def headline(report):
    return commsan.render_report(report).splitlines()[0]


def test_fresh_files_are_answered_at_once_and_left_as_they_are(run, clock):
    def files():
        return {path: path.stat().st_mtime_ns for path in (run.out, *run.out.rglob("*"))}

    run.with_ranks(RUNNING)
    before = files()

    assert headline(commsan.status(run.out)) == "running, after step 40"
    assert (clock.passed, files()) == (0, before)


@pytest.mark.parametrize("ahead_s", [*SKEWS, -400 * 86400])
def test_a_calm_job_runs_whatever_its_clock_says(run, clock, ahead_s):
    run.ahead_s = ahead_s
    run.with_ranks(RUNNING)
    clock.every(2.25, run.beat)

    progress = commsan.status(run.out).progress

    assert (progress.phase, progress.unheard) == ("running", ())
    assert clock.passed <= 2.25


@pytest.mark.parametrize("ahead_s", SKEWS)
def test_a_leader_in_a_long_round_is_not_missed(run, clock, ahead_s):
    run.ahead_s = ahead_s
    run.with_ranks(RUNNING)
    clock.every(2, lambda: run.beat("b"))
    clock.every(8, lambda: run.beat("a"))
    reports = follow(run.out, 1)

    seen = {(each.phase, each.unheard) for each in (next(reports).progress for _ in range(30))}

    assert seen == {("running", ())}


def test_silence_is_told_as_that_and_no_more(run, clock):
    run.with_ranks([waiting(0), waiting(1), loading(2), waiting(3)])
    clock.passed += 715

    report = commsan.status(run.out)

    assert headline(report) == "no news for 12 min: the last was after step 40"
    assert (report.findings, report.gaps, report.progress.blocked) == ((), (), ())
    assert report.progress.no_news_s == 715 + WATCH_S


def test_a_time_in_the_future_keeps_no_job_alive(run):
    run.ahead_s = 3600
    progress = commsan.status(run.with_ranks(RUNNING).out).progress

    assert (progress.phase, progress.no_news_s) == ("unknown", WATCH_S)


def test_a_job_runs_again_once_a_slow_folder_answers(run, clock):
    reports = follow(run.with_ranks(RUNNING).out, 20)
    phases = [next(reports).progress.phase for _ in range(2)]
    clock.every(2, run.beat)

    assert [*phases, next(reports).progress.phase] == ["running", "unknown", "running"]


@pytest.mark.parametrize("ahead_s", SKEWS)
def test_one_silent_node_is_timed_by_the_others_clock(run, clock, ahead_s):
    run.ahead_s = ahead_s
    run.with_ranks([waiting(0), waiting(1), rank(2), waiting(3)])
    clock.passed += 60
    clock.every(1, lambda: run.beat("a"))

    report = commsan.status(run.out)

    assert (report.progress.phase, report.progress.unheard) == ("running", (2, 3))
    assert "  no news  from ranks 2-3 on node1, for 65 s\n" in commsan.render_report(report)
    assert [(each.ranks, each.blockers) for each in report.progress.blocked] == [((0, 1), (2,))]
    assert (report.findings, report.progress.awaited) == ((), ())


@settings(derandomize=True, deadline=None)
@given(st.floats(-1e7, 1e7), st.lists(st.floats(0.1, 9.5), min_size=2, max_size=20))
def test_a_file_that_was_seen_to_change_in_the_last_seconds_is_news(ahead_s, pauses):
    silences, now = Silences(), 0.0
    silences.update({"a": Version(ahead_s, 0, 1)}, Look(now, now))
    for inode, pause in enumerate(pauses, 1):
        now += 0.25
        version = Version(now + ahead_s, inode, 1)
        silences.update({"a": version}, Look(now, now))
        now += pause
        seconds, is_long = silences.update({"a": version}, Look(now, now))["a"]
        assert (seconds, is_long) == (pytest.approx(pause), False)


def test_the_newest_run_is_shown_unless_another_is_named(run, clock):
    run.with_ranks(ENDED, is_finished=True, status=0)
    clock.passed += 100
    WrittenRun(run.out, clock, "another").with_ranks(RUNNING)

    assert commsan.status(run.out).progress.run == "another"
    for path in (run.path, run.state_file("b").parent):
        assert headline(commsan.status(path)) == "finished after step 40"


def test_a_job_without_ranks_comes_before_the_run_that_ended(run, clock):
    run.with_ranks(ENDED, is_finished=True, status=3)
    clock.passed += 100
    run.starting("new")
    assert commsan.render_report(commsan.status(run.out)) == (
        "starting: no rank has called init_process_group yet"
    )
    assert commsan.diagnose(run.out).gaps == ()

    stall = explain_launcher_wait(LauncherWait("node0:29500", 90), Limits())
    run.starting("new", findings=(stall,))
    report = commsan.status(run.out)
    assert (report.progress.phase, report.findings) == ("stalled", (stall,))

    clock.passed += 55
    assert headline(commsan.status(run.out)).startswith("no news for 60 s: no rank has called")


def test_a_node_without_ranks_hides_neither_a_live_run_nor_a_later_one(run, clock):
    run.with_ranks(RUNNING)
    clock.passed += 1
    run.starting("spare")
    assert commsan.status(run.out).progress.phase == "running"

    clock.passed += 1
    run.with_ranks(ENDED, is_finished=True, status=0)
    assert commsan.status(run.out).progress.phase == "finished"


def test_a_run_that_has_only_its_folder_is_starting(run):
    assert commsan.status(run.out).progress.phase == "starting"


def test_the_findings_are_those_of_the_node_that_leads_now(run, clock):
    run.with_ranks(RUNNING)
    run.verdict("b", lowest_rank=2, findings=(ERROR,))
    assert commsan.status(run.out).findings == ()

    clock.passed += 60
    run.beat()
    run.verdict("b", lowest_rank=2, findings=(ERROR,))
    assert commsan.status(run.out).findings == (ERROR,)


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing", "no such folder"), ("empty", "holds no recorded run"), ("file", "is no folder")],
)
def test_where_there_is_no_run_the_error_names_the_path(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(commsan.InputError, match=f"{name}: {message}"):
        commsan.status(tmp_path / name)


def test_a_half_written_state_is_a_gap_and_ends_no_job(run):
    run.with_ranks(ENDED, is_finished=True, status=0)
    run.write(run.state_file("b"), run.state_file("b").read_bytes()[:60])
    (run.state_file("a").parent / ".state.a.part").write_bytes(b"commsanN")

    report = commsan.status(run.out)

    assert report.progress.phase != "finished"
    assert [gap.file for gap in report.gaps] == [str(run.state_file("b"))]
    run.write(run.state_file("a"), b"")
    with pytest.raises(commsan.InputError, match="state is damaged"):
        commsan.status(run.out)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/compatibility/*.tar.gz")), ids=lambda p: p.name
)
def test_earlier_releases_recordings_give_their_verdict_and_survive_damage(path, tmp_path, clock):
    with tarfile.open(path) as archive:
        archive.extractall(tmp_path, filter="data")
    out = next(tmp_path.rglob("started")).parents[1]

    report = commsan.status(out)

    def verdict(each):
        return each.findings[0].summary if each.findings else each.dry_run.gap.summary

    assert verdict(report) == verdict(commsan.diagnose(path))
    assert report.progress.phase in ("finished", "failed", "stopped")
    assert (report.timing is not None) == ("slow" in path.name)
    noise = random.Random(0)
    for file in [*out.rglob("state"), *out.rglob("*.verdict")] * 10:
        whole = file.read_bytes()
        start = noise.randrange(len(whole))
        file.write_bytes(whole[:start] + noise.randbytes(4) + whole[start + 4 :])
        try:
            assert commsan.render_report(commsan.status(out))
        except commsan.InputError as error:
            assert str(file) in str(error)
        file.write_bytes(whole)


@pytest.mark.parametrize("ahead_s", SKEWS)
def test_diagnose_says_that_a_live_run_goes_on(run, clock, ahead_s):
    run.ahead_s = ahead_s
    run.with_ranks([waiting(0), waiting(1), loading(2), waiting(3)])
    clock.every(2, run.beat)

    report = commsan.diagnose(run.out)

    assert report.findings == ()
    assert [gap.summary.partition(",")[0] for gap in report.gaps] == ["is still being recorded"]
    assert not any("silent" in each.detail for each in report.ranks)


def test_diagnose_takes_a_run_that_has_just_been_killed_for_cut_short(run, clock, tmp_path):
    run.with_ranks(RUNNING)
    cut_short = ["had no supervisor to the end, so the records stop early"]
    assert [gap.summary for gap in commsan.diagnose(run.out).gaps] == cut_short

    clock.passed = began = 3 * 86400
    for path in (run.out, shutil.make_archive(tmp_path / "packed", "gztar", run.out)):
        assert [gap.summary for gap in commsan.diagnose(path).gaps] == cut_short
    assert clock.passed == began


def test_diagnose_reports_the_end_of_a_run_that_ends_meanwhile(run, clock):
    run.with_ranks(RUNNING)
    clock.every(1, lambda: run.with_ranks(ENDED, is_finished=True, status=0))

    assert commsan.diagnose(run.out).gaps == ()
