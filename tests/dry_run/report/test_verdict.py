"""What the report makes of a dry run's states, which are written by hand."""

import json

import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from written_runs import LOADING, TRAINING, ended, loading, rank, waiting

import commsan
from commsan.analysis.verdict.summary import summarise
from commsan.cli import main
from commsan.model.dry_run import Cut, DryRunState
from commsan.model.finding import Gap
from commsan.model.frames import Frame
from commsan.model.ops import Op
from commsan.model.recording import Ending, IgnoredTimeout, NodeState, RecordedException
from commsan.model.steps import StepSummary
from commsan.readers.recording.reader import Recorded
from commsan.render.formats import FORMATS
from commsan.render.summary import render_summary
from commsan.supervisor.final_report import analyzer_for, final_report

GAP = Gap(summary="flash_attn needs a GPU", remedy="Choose another attention.")
KERNEL = (Frame("/job/model.py", 9, "forward", "return flash_attn(q, k, v)"),)
LAST_CALL = Op(rank=0, index=1, group="0", kind="all_reduce", seq=40, backend="gloo", step=40)


def raised(kind="ValueError", message="no", frames=LOADING, from_peers=False):
    return RecordedException(type=kind, message=message, frames=frames, from_peers=from_peers)


def finished(number, size=2, **fields):
    return ended(number, size, **{"recent": (replace(LAST_CALL, rank=number),), **fields})


def node(ranks, status=0, cuts=(), is_finished=True, signal="", **state):
    return NodeState(
        node="a",
        run="run-1",
        started_ns=1,
        ranks=tuple(ranks),
        is_finished=is_finished,
        status=status,
        signal=signal,
        dry_run=DryRunState(cuts=cuts, **state),
    )


def conclude(state):
    return final_report(Recorded([state], [], lambda name: {}))


def causes(report):
    return [(finding.cause, finding.ranks) for finding in report.findings]


def as_real(state):
    return replace(state, dry_run=None)


def cut_off(summary, message="Connection closed by peer"):
    failed = tuple(replace(op, state="failed") for op in summary.recent)
    error = raised("RuntimeError", message, TRAINING, from_peers=True)
    ending = Ending(how="exited", time_ns=1)
    return replace(summary, recent=failed, threads=(), failure=error, ending=ending)


def idle(summary):
    return replace(summary, is_idle=True)


CUT = Cut(gap=GAP, ranks=(1,), frames=KERNEL)
INCOMPLETE = {
    "a rank's gap": (
        node([cut_off(waiting(0, 2)), ended(1, 2, failure=raised(frames=KERNEL))], 1, (CUT,)),
        GAP.summary,
    ),
    "a gap before any rank": (node([], None, (Cut(gap=GAP),)), GAP.summary),
    "a launcher that failed": (node([], 2), "the command failed with status 2 before any rank"),
    "no rank": (node([]), "no process of the command called init_process_group"),
    "no call": (node([ended(n, 2, lanes=()) for n in (0, 1)]), "no rank communicated"),
    "a world each": (
        node([replace(finished(0, 1), address=f"a:{n}") for n in (0, 1)]),
        "no rank c",
    ),
    "calls only before training": (node([ended(n, 2) for n in (0, 1)]), "each rank trained alone"),
    "some ranks": (node([finished(n, 4) for n in (0, 1)]), "only 2 of 4 ranks took part"),
    "a script's own failure": (node([finished(0), finished(1)], 7), "the command failed with st"),
    "no supervisor": (node([rank(0, 2), rank(1, 2)], None, is_finished=False), "its supervisor"),
    "Ctrl-C": (
        node(
            [
                cut_off(waiting(0, 2)),
                rank(1, 2, ending=Ending(how="exited", time_ns=0, in_teardown=True)),
            ],
            130,
            signal="SIGINT",
        ),
        "it was stopped from outside by SIGINT",
    ),
    "the OOM killer": (
        node([cut_off(waiting(0, 2)), rank(1, 2, ending=Ending(how="vanished", time_ns=0))], 1),
        "rank 1 was killed",
    ),
    "a timeout": (
        node([cut_off(waiting(0, 2), "Timed out waiting 5000ms for recv"), loading(1, 2)], 1),
        "a timeout ran out",
    ),
}


@pytest.mark.parametrize("case", INCOMPLETE)
def test_what_is_not_the_jobs_fault_is_a_gap_and_no_finding(case):
    state, reason = INCOMPLETE[case]

    report = conclude(state)

    assert causes(report) == [] and report.is_incomplete
    assert report.dry_run.gap == report.gaps[0] and report.gaps[0].summary.startswith(reason)
    assert "culprit" not in {each.role for each in report.ranks}


@pytest.mark.parametrize("case", ["a rank's gap", "Ctrl-C", "the OOM killer", "a timeout"])
def test_the_same_records_of_a_real_run_give_an_error(case):
    report = conclude(as_real(INCOMPLETE[case][0]))

    assert report.root_cause and report.dry_run is None


def test_a_failure_from_before_the_gap_still_stands():
    ranks = [ended(0, 3, failure=raised()), rank(1, 3), ended(2, 3, failure=raised(frames=KERNEL))]

    report = conclude(node(ranks, None, (CUT,)))

    assert causes(report) == [("process.exception", (0,))]
    assert report.dry_run.gap == GAP and not report.is_incomplete


def test_a_clean_verdict_says_what_it_rests_on():
    report = conclude(node([finished(0), finished(1)]))

    assert (report.dry_run.ending, report.is_incomplete) == ("finished", False)
    assert "only on Gloo" in report.gaps[0].summary
    for format in ("text", "markdown", "html", "github"):
        shown = commsan.render_report(report, format)
        assert "error found in a dry run of 2 ranks, 40 steps and 80 calls" in shown


def test_calls_on_nccl_leave_no_gap():
    ranks = [finished(number) for number in (0, 1)]
    ranks = [replace(s, lanes=(replace(s.lanes[0], backend="nccl"),)) for s in ranks]

    assert conclude(node(ranks)).gaps == ()


def test_the_steps_covered_are_those_of_the_slowest_rank_with_an_optimizer():
    steps = [StepSummary(step=9, is_over=True), StepSummary(step=4), None]
    ranks = [finished(number, 3, steps=each) for number, each in enumerate(steps)]

    assert conclude(node(ranks)).dry_run.steps == 3
    assert conclude(node(ranks, None, step_limit=2, has_reached_limit=True)).dry_run.steps == 2


@pytest.mark.parametrize("format", FORMATS)
def test_no_format_passes_an_incomplete_run(format):
    shown = commsan.render_report(conclude(INCOMPLETE["a rank's gap"][0]), format)

    assert GAP.summary in shown and "no error found" not in shown.lower()
    if format == "sarif":
        assert not json.loads(shown)["runs"][0]["invocations"][0]["executionSuccessful"]
    elif format != "github":
        assert "return flash_attn(q, k, v)" in shown and GAP.remedy in shown


@pytest.mark.parametrize("command", ["diagnose", "status"])
def test_other_commands_agree_on_an_incomplete_run(run, command):
    state = INCOMPLETE["a rank's gap"][0]
    run.node("a", state.ranks, is_finished=True, status=1, dry_run=state.dry_run)

    result = CliRunner().invoke(main, [command, str(run.out)])

    assert result.exit_code == 3 and f"dry run incomplete: {GAP.summary}" in result.stdout


def test_a_summary_of_many_jobs_does_not_pass_an_incomplete_one():
    summary = summarise([replace(conclude(INCOMPLETE["a rank's gap"][0]), command="diagnose")])

    assert [(job.status, job.summary) for job in summary.jobs] == [("incomplete", GAP.summary)]
    assert render_summary(summary).startswith("0 of 1 job failed, 1 incomplete")


def live(ranks):
    state = node(ranks, None, is_finished=False)
    return [
        causes(analyzer_for(lambda name: {}).examine([each], 0.0).report)
        for each in (state, as_real(state))
    ]


def test_a_wait_for_a_rank_that_computes_is_no_stall():
    ranks = [idle(waiting(0, 2, seconds=500)), loading(1, 2, seconds=500)]

    assert live(ranks) == [[], [("process.slow", (1,))]]


def test_a_wait_in_which_no_rank_computes_is_told_of():
    ranks = [idle(waiting(0, 2, seconds=500)), idle(loading(1, 2, seconds=500))]

    assert live(ranks)[0] == [("collective.missing-rank", (1,))]


def test_a_wait_for_a_held_rank_is_nobodys_fault():
    held = replace(idle(loading(1, 2, seconds=500)), held="done", held_after=40)

    assert live([idle(waiting(0, 2, seconds=500)), held])[0] == []


def test_this_machines_settings_and_timeouts_are_not_reviewed():
    ignored = (IgnoredTimeout(group="0", backend="gloo", seconds=5, frames=()),)
    ranks = [rank(n, 2, variables={"NCCL_DEBUG": "LOUD"}, ignored_timeouts=ignored) for n in (0, 1)]

    dry, real = live(ranks)

    assert dry == [] and {"backend.timeout-ignored", "config.invalid-value"} <= dict(real).keys()
