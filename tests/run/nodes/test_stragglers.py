"""`process.slow`, on real jobs."""

import re

from supervised import forked, verdict

import commsan


def test_a_slow_rank_under_ddp_is_named_with_its_cost(stage):
    outcome = stage.run(forked("straggling", 3))
    assert outcome.status == 0
    assert verdict(outcome.report) == [("process.slow", "warning", "likely", (2,))]
    assert re.search(r"\d+ times, [\d.]+ s late", outcome.having("process.slow")[0]["context"][0])
    assert verdict(commsan.diagnose(outcome.out)) == verdict(outcome.report)


def test_a_pipelines_bubbles_are_not_slowness(stage):
    outcome = stage.run(forked("pipeline", 3))
    assert (outcome.status, verdict(outcome.report)) == (0, [])
