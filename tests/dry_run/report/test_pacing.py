"""When the supervisor ends a dry run, lets its ranks go on, and what it shows meanwhile."""

import io
import os
import pty

import pytest
from msgspec.structs import replace
from written_runs import ended, loading, rank, waiting

from commsan.analysis.dry_run.devices import are_devices_stuck
from commsan.analysis.dry_run.step_limit import StepLimit
from commsan.analysis.dry_run.twins import shared_ranks
from commsan.model.dry_run import DryRun, DryRunState
from commsan.model.recording import NodeState
from commsan.model.steps import StepSummary
from commsan.recorder import crowding, format
from commsan.supervisor.dry_run.memory import MemoryWatch
from commsan.supervisor.dry_run.notes import cuts_in, read_notes
from commsan.supervisor.dry_run.progress import ProgressLine

GB = 10**9


def held(number, after, device="done", seconds=3.0):
    return replace(loading(number, 2, seconds), held=device, held_after=after, is_idle=True)


def blocked(steps, position=1, seconds=3.0):
    summary = StepSummary(step=steps, is_over=True)
    return replace(waiting(1, 2, seconds), is_idle=True, position=position, steps=summary)


def node(*ranks):
    return NodeState(node="a", run="", started_ns=0, ranks=ranks, dry_run=DryRunState())


def review(limit, *ranks):
    limit.review(node(*ranks))
    return "end" if limit.is_reached else "gap" if limit.cut else limit.limit


@pytest.mark.parametrize(
    ("other", "outcome"),
    [
        ([held(1, 2)], "end"),
        ([], 2),
        ([rank(1, 2)], 2),
        ([loading(1, 2, seconds=20)], 2),
        ([blocked(1, seconds=0.5)], 2),
        ([replace(blocked(1), is_idle=False)], 2),
        ([held(1, 2, "busy")], 2),
        ([ended(1, 2, exit_code=1)], 2),
        ([blocked(1)], 3),
        ([blocked(2)], 3),
        ([held(1, 2, "busy", seconds=6)], 3),
        ([replace(loading(1, 2, seconds=6), is_idle=True)], 3),
        ([loading(1, 2, seconds=40)], 3),
        ([ended(1, 2)], 3),
    ],
)
def test_a_held_rank_goes_on_only_once_the_other_cannot(other, outcome):
    assert review(StepLimit(2), held(0, 2), *other) == outcome


def test_a_rank_that_has_not_noticed_a_raise_is_not_at_the_limit():
    limit = StepLimit(2)

    assert [review(limit, held(0, 2), blocked(2)) for _ in range(3)] == [3, 3, 3]
    assert review(limit, held(0, 2), held(1, 3, seconds=0)) == 3


def test_a_wait_that_belongs_to_the_next_step_costs_one_more():
    limit = StepLimit(2)

    assert review(limit, held(0, 2), blocked(2, position=10)) == 3
    assert review(limit, held(0, 3), blocked(3, position=20)) == "end"


def test_a_rank_without_an_optimizer_does_not_keep_the_job_going():
    limit = StepLimit(2)

    rounds = [review(limit, held(0, limit.limit), blocked(0, position)) for position in range(4)]

    assert rounds == [3, 5, 9, "end"]


def test_a_wait_that_never_ends_is_never_taken_for_covered():
    limit = StepLimit(2)

    rounds = [review(limit, held(0, limit.limit), blocked(2, seconds=40)) for _ in range(7)]

    assert rounds == [3, 5, 9, 17, 33, 65, "gap"]
    assert (
        limit.cut.gap.summary == "rank 1 was still waiting after the others had run 63 more steps"
    )


@pytest.mark.parametrize(
    ("calls", "seconds", "is_stuck"), [(41, 9, True), (41, 1, False), (40, 9, False)]
)
def test_devices_are_stuck_only_if_they_stay_busy_with_no_call_missing(calls, seconds, is_stuck):
    def on_device(number, seq):
        summary = waiting(number, 2, seconds, backend="nccl", seq=seq)
        lanes = (replace(summary.lanes[0], backend="nccl"),)
        return replace(held(number, 2, "busy", seconds), lanes=lanes, device_busy=("0",))

    assert are_devices_stuck(node(on_device(0, 41), on_device(1, calls)), 4) == is_stuck


def test_memory_runs_out_sooner_for_a_job_that_grows_fast():
    slow, fast = MemoryWatch(8 * GB), MemoryWatch(8 * GB)

    assert [slow.review(int(each * GB)) for each in (1, 0.45, 0.35, 0.3)] == [None] * 4
    assert "8.0 GB was free at the start" in slow.review(GB // 5).gap.summary
    assert fast.review(int(0.3 * GB))


@pytest.mark.parametrize(
    ("numbers", "seconds", "summary"),
    [
        ((0, 1, 0, 1), 500, "several processes joined as ranks 0-1, and none as ranks 2-3"),
        ((0, 1, 0, 1), 3, None),
        ((0, 1), 500, None),
        ((0, 1, 2, 3) * 2, 500, None),
    ],
)
def test_processes_that_share_a_rank_end_the_run(numbers, seconds, summary):
    cut = shared_ranks(node(*(replace(waiting(n, 4, seconds), is_idle=True) for n in numbers)))

    assert (cut and cut.gap.summary) == summary


def test_a_log_gets_few_lines_of_progress_and_one_hint():
    log = io.StringIO()
    progress = ProgressLine(log, None)

    for second in range(200):
        progress.show(DryRun(ending="running", size=8, ranks=8, steps=5, calls=1200), GB, second)

    hint, first, *rest = log.getvalue().splitlines()
    assert "--steps" in hint and len(rest) == 4
    assert first == "commsan: 8 of 8 ranks, 5 steps, 1,200 calls, 1.0 GB free, 10 s"


@pytest.mark.parametrize(("steps", "hints"), [(0, 1), (1, 0)])
def test_a_long_run_without_a_step_says_that_steps_may_not_end_it(steps, hints):
    log = io.StringIO()
    progress = ProgressLine(log, 2)

    for second in range(200):
        progress.show(DryRun(ending="running", size=2, ranks=2, steps=steps, calls=9), GB, second)

    assert log.getvalue().count("no torch optimizer has stepped") == hints


def test_a_terminal_gets_its_progress_in_place(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    screen, end = pty.openpty()
    with open(screen, "rb") as shown, open(end, "w") as terminal:
        ProgressLine(terminal, 2).show(DryRun(ending="running", size=8, ranks=3, steps=1), GB, 0)
        text = os.read(shown.fileno(), 1000).decode()

    assert "3 of 8 ranks, 1 of 2 steps" in text and "\n" not in text


def test_notes_with_one_reason_make_one_gap_and_a_damaged_one_still_ends_the_run(tmp_path):
    (tmp_path / "1.cut").write_text(
        '{"summary": "no GPU", "pid": 11, "frames": [["a.py", 3, "f"]]}'
    )
    (tmp_path / "2.cut").write_text('{"summary": "no GPU", "pid": 5, "ranks": [3]}')
    (tmp_path / "3.cut").write_text("{")

    same, damaged = cuts_in(read_notes(tmp_path), [rank(1, pid=11)])

    assert (same.gap.summary, same.ranks, same.frames[0].line) == ("no GPU", (1, 3), 3)
    assert "unreadable" in damaged.gap.summary


def test_only_a_crowd_gets_smaller_rings_and_fewer_samples():
    crowds = (0, 64, 128, 256, 1024)

    assert [crowding.ring_slots(each) * format.SLOT.size >> 20 for each in crowds] == [
        8,
        8,
        4,
        2,
        2,
    ]
    assert [crowding.sample_period_s(each) for each in crowds] == [0.25, 0.25, 0.5, 1, 4]
