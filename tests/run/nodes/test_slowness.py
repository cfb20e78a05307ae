"""`process.slow`, on real jobs. The sizes of its gains are tested on simulated ones."""

import os
import sys
from pathlib import Path

import pytest
from jobs import SUPPORT, marked_lines, torchrun
from supervised import forked, verdict

import commsan

PROGRAM = SUPPORT / "slow_program.py"


def causes(outcome, severity="warning"):
    assert outcome.status == 0, outcome.stderr
    return [each for each in outcome.having("process.slow") if each["severity"] == severity]


def named(finding):
    site = finding["sites"][0]
    return finding["slowness"]["kind"], finding["ranks"], Path(site["file"]).name, {site["line"]}


def at(mark):
    return PROGRAM.name, marked_lines(PROGRAM, mark)


def test_a_slow_rank_is_named_where_no_optimizer_counts_the_steps(stage):
    outcome = stage.run(forked("straggling", 3))
    assert verdict(outcome.report) == [("process.slow", "warning", "likely", (2,))]
    assert outcome.report["timing"]["is_inferred"]
    assert verdict(commsan.diagnose(outcome.out)) == verdict(outcome.report)


def test_two_causes_are_both_told_live_and_kept_in_order(stage):
    outcome = stage.run(torchrun(2, PROGRAM, "two_causes"))
    expected = [("rank", [1], *at("load")), ("pause", [0], *at("save"))]
    assert list(map(named, causes(outcome))) == expected
    assert "in load_batch" in outcome.stderr.partition("no error found")[0]
    assert verdict(commsan.diagnose(outcome.out)) == verdict(outcome.report)


@pytest.mark.parametrize("recorder", ["auto", "python"])
def test_work_between_an_issue_and_its_wait_is_no_waiting(stage, recorder):
    outcome = stage.run(torchrun(2, PROGRAM, "overlapped"), "--recorder", recorder)
    assert list(map(named, causes(outcome))) == [("rank", [1], *at("load"))]
    early, late = outcome.report["timing"]["ranks"]
    assert early["work_s"] >= 0.15 and late["work_s"] >= 0.45  # a sleep is never shorter
    assert early["waiting_s"] > late["waiting_s"]


@pytest.mark.parametrize("backend", ["futures", "stand-in"])
def test_where_no_wait_is_seen_the_late_host_is_possible(stage, backend):
    if backend == "futures":
        outcome = stage.run(torchrun(2, PROGRAM, "through_futures"))
    else:
        command = torchrun(2, "-m", "nccl_stand_in", PROGRAM, "reading_results")
        outcome = stage.run(
            command,
            env={"NCCL_STAND_IN": "nccl", "PYTHONPATH": os.pathsep.join([str(SUPPORT), *sys.path])},
        )
        assert outcome.report["timing"]["source"] == "launch"
    (finding,) = causes(outcome)
    assert (named(finding), finding["certainty"]) == (("rank", [1], *at("load")), "possible")
    assert "up to" in finding["summary"]


@pytest.mark.parametrize("scenario", ["waiting_in_a_thread", "serving"])
def test_waiting_that_holds_nothing_up_is_not_slowness(stage, scenario):
    assert causes(stage.run(torchrun(2, PROGRAM, scenario))) == []


def test_a_pipelines_bubbles_are_not_slowness(stage):
    assert causes(stage.run(forked("pipeline", 3))) == []
