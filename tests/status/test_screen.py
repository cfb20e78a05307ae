"""What the screen says of a job in each phase."""

import pytest
from msgspec.structs import replace
from written_runs import ERROR, ended, loading, paced, rank, waiting

import commsan
from commsan.model.finding import Gap
from commsan.model.frames import Frame
from commsan.model.recording import Worker
from commsan.render.text import SCREEN_LINES


def screen(run):
    return commsan.render_report(commsan.status(run.out))


def held_up(seconds, size=4):
    return [(loading if n == 2 else waiting)(n, size, seconds) for n in range(size)]


def test_a_short_wait_is_shown_and_blames_no_one(run):
    assert screen(run.with_ranks(held_up(3))).splitlines() == [
        "running, after step 40",
        "  run      run-1, 4 ranks on 2 hosts",
        "  blocked  ranks 0-1, 3 have waited 3 s for rank 2 in all_reduce #41 in dp, "
        "at train.py:20",
        "  awaited  rank 2 on node1, at data.py:14: return queue.get()",
        "",
        "no error found so far (examined 4 ranks, 1 group)",
    ]


def timed_rows(run):
    return [line for line in screen(run).splitlines()[2:] if line.startswith(" ")]


def straggling(size, slow):
    """All is even for 100 steps, and then one rank makes each twice as long."""
    steps = [(0.2, 0.02)] * 100
    return [paced(n, size, steps + [(0.4, 0.02 if n == slow else 0.22)] * 20) for n in range(size)]


def test_the_latest_steps_say_who_waits_and_who_does_not(run):
    assert timed_rows(run.with_ranks(straggling(4, 2))) == [
        "  step     0.40 s lately, and 0.20 s in most of the run",
        "  waiting  ranks 0-1, 3 spend 55% of a step waiting",
        "           rank 2 waits least: 5%",
    ]
    metrics = commsan.render_report(commsan.status(run.out), "prometheus")
    assert 'ranks="least"} 0.05\n' in metrics and 'ranks="most"} 0.55\n' in metrics


def test_in_a_large_world_the_neighbours_of_a_slow_rank_are_not_said_to_be_slow(run):
    assert "some of ranks 70-71 wait least: 5%" in screen(run.with_ranks(straggling(128, 70)))


def test_ranks_that_wait_alike_are_not_told_apart(run):
    run.with_ranks([paced(n, 4, [(0.2, 0.02 + n / 500)] * 30) for n in range(4)])

    assert timed_rows(run) == [
        "  step     0.20 s lately",
        "  waiting  ranks 0-3 spend 10 to 13% of a step in calls",
    ]


@pytest.mark.parametrize(("backend", "hides_waits"), [("nccl", False), ("gloo", True)])
def test_ranks_whose_waits_are_unseen_are_not_said_to_wait_little(run, backend, hides_waits):
    def unseen(each):
        lane = replace(each.lanes[0], backend=backend)
        return replace(each, lanes=(lane,), pace=replace(each.pace, hides_waits=hides_waits))

    run.with_ranks([*map(unseen, straggling(4, 2))])

    assert timed_rows(run)[1].startswith("  waiting  cannot be seen")


def test_a_long_wait_is_a_stall(run):
    assert screen(run.with_ranks(held_up(300))).startswith("stalled for 5 min, after step 40\n")


def test_a_wait_that_has_been_found_to_be_a_hang_is_a_stall_at_once(run):
    cycle = [waiting(n, 2, kind="recv", peer=1 - n, seq=1) for n in range(2)]
    run.with_ranks(cycle).verdict(findings=(replace(ERROR, cause="deadlock.cycle"),))

    progress = commsan.status(run.out).progress

    assert (progress.phase, progress.awaited) == ("stalled", ())
    assert [(each.ranks, each.blockers) for each in progress.blocked] == [
        ((0,), (1,)),
        ((1,), (0,)),
    ]


def test_ranks_that_all_compute_or_wait_for_requests_do_not_stall(run):
    run.with_ranks([loading(n, seconds=300) for n in range(4)])
    assert screen(run).startswith("running, after step 40: no rank has made a call for 5 min\n")

    receivers = [waiting(n, seconds=300, kind="broadcast", peer=0) for n in (1, 2, 3)]
    run.with_ranks([loading(0), *(replace(r, worker=Worker(server="sglang")) for r in receivers)])
    assert screen(run).startswith("running, after step 40\n")
    assert screen(run.with_ranks([loading(0), *receivers])).startswith("stalled for 5 min")


def test_a_chain_of_waits_begins_at_the_rank_that_waits_for_no_one(run):
    chain = [waiting(n, 16, kind="recv", peer=n + 1, seq=1) for n in range(15)]
    progress = commsan.status(run.with_ranks([*chain, loading(15, 16)]).out).progress

    assert [each.ranks for each in progress.blocked] == [(14,), tuple(range(14))]
    assert [each.ranks for each in progress.awaited] == [(15,)]


def test_ranks_that_have_not_come_yet_are_not_lost(run):
    run.node("a", [rank(n, calls=0) for n in range(2)])
    run.verdict()

    report = commsan.status(run.out)

    assert commsan.render_report(report).startswith("starting: 2 of 4 ranks seen in this folder\n")
    assert report.gaps == ()


def test_without_a_verdict_nothing_is_said_to_be_checked(run):
    run.node("a", [rank(n) for n in range(4)])
    assert "nothing has been checked" in screen(run)


@pytest.mark.parametrize(
    ("last_words", "headline", "job_status"),
    [
        ({"status": 0}, "finished after step 40", 0),
        ({"status": 3}, "failed with exit status 3 after step 40", 3),
        ({"status": 143, "signal": "SIGTERM"}, "stopped by SIGTERM after step 40", 143),
        ({"status": None}, "stopped by commsan after step 40", None),
    ],
)
def test_how_a_job_ended(run, last_words, headline, job_status):
    run.with_ranks([ended(n) for n in range(4)], is_finished=True, **last_words)

    assert screen(run).splitlines()[0] == headline
    assert commsan.status(run.out).job_status == job_status


def test_the_leaders_last_report_is_shown_as_it_is(run):
    run.with_ranks([ended(n) for n in range(4)], is_finished=True, status=1)
    run.verdict(findings=(ERROR,), finished_nodes=("a", "b"))
    last = commsan.Report(findings=(ERROR,), gaps=(Gap(summary="only the leader knew"),))
    run.state_file("a").with_name("report.json").write_text(commsan.render_report(last, "json"))

    report = commsan.status(run.out)

    assert (report.findings, report.gaps, report.action) == (last.findings, last.gaps, "fix")


def test_a_job_ends_with_its_last_node_or_with_the_leaders_word_on_a_failure(run, clock):
    run.with_ranks([rank(n) for n in range(4)])
    run.node("a", [ended(0), ended(1)], is_finished=True, status=1)
    assert commsan.status(run.out).progress.phase == "running"

    clock.passed += 60
    assert commsan.status(run.out).progress.phase == "unknown"

    run.verdict(findings=(ERROR,), finished_nodes=("a",))
    progress = commsan.status(run.out).progress
    assert (progress.phase, progress.unheard) == ("failed", (2, 3))


def test_an_elastic_restart_on_other_nodes(run, clock):
    first = [ended(n, max_restarts=2, exit_code=1) for n in range(4)]
    run.with_ranks(first).verdict(findings=(ERROR,))
    assert screen(run).startswith("idle, after step 40: the ranks have ended, not all of them well")

    clock.passed += 60  # node "b" is never heard of again
    again = {"size": 2, "generation": 1, "restart": 1, "max_restarts": 2}
    run.node("a", [*first[:2], *(rank(n, calls=5, **again) for n in range(2))])
    run.verdict(findings=(ERROR,))
    assert screen(run).splitlines()[:5] == [
        "running, after step 5",
        "  run      run-1, 2 ranks on 1 host, after 1 restart",
        "",
        "error[process.exception]: it raised (proven)",
        "  This was in an earlier attempt, and the ranks have been restarted since.",
    ]

    run.node("a", [*first[:2], *(ended(n, **again) for n in range(2))], is_finished=True, status=0)
    assert commsan.status(run.out).progress.phase == "finished"


def test_one_screen_at_any_size(run):
    size = 1024
    ranks = [
        waiting(
            n, size, 300, kind="recv", peer=n + 1, seq=1, frames=(Frame("/job/stage.py", n % 40),)
        )
        if n % 2 == 0
        else loading(n, size)
        for n in range(size)
    ]
    findings = tuple(replace(ERROR, summary=f"fault {n}", ranks=(n,)) for n in range(50))
    run.with_ranks(ranks).verdict(findings=findings)

    lines = screen(run).splitlines()

    assert len(lines) <= SCREEN_LINES and max(map(len, lines)) <= 100
    assert any("more in the JSON report" in line for line in lines)


@pytest.mark.parametrize("format", ["text", "json", "markdown", "html"])
def test_every_format_has_the_phase_and_the_waits_and_can_be_redacted(run, format):
    report = commsan.status(run.with_ranks(held_up(300)).out)

    text = commsan.render_report(report, format, redact=True)

    assert "stalled" in text and "data.py" in text and "node1" not in text
