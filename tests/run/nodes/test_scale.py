"""The leader of a large, simulated job."""

import runpy

import pytest
from jobs import ROOT

from commsan.supervisor.nodes.node import beat_period, rest_after


def test_one_stalled_rank_in_a_thousand_is_named(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["scale.py", "--ranks=1024"])
    runpy.run_path(str(ROOT / "benchmarks" / "scale.py"), run_name="__main__")
    assert "rank 643 has not reached all_reduce" in capsys.readouterr().err


@pytest.mark.parametrize("stall_at", range(40, 49))
def test_a_long_round_never_starts_just_too_early_to_see_a_stall(stall_at):
    now, round_s, shown_at = 0.0, 7.0, stall_at + beat_period(16384)
    while now < shown_at:
        now += round_s
        now += rest_after(round_s, 16384, stall_at - now)
    assert now == pytest.approx(shown_at)
