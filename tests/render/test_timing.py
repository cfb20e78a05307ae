"""Step times in every format, and the ranks that a warning blames."""

import math
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sample_reports import flood, pipeline, probed, slowed

from commsan import render_report
from commsan.model.report import Report
from commsan.model.timing import RankTiming, Timing
from commsan.model.words import duration
from commsan.render.formats import FORMATS
from commsan.render.html.standings import standings
from commsan.render.html.timing import MOST_ROWS, timing_view
from commsan.render.text import SCREEN_LINES

(SLOW,) = slowed().findings
LINE = "100 steps of 0.65 s on average, 1.6 times as long as with the work spread evenly"

steps, seconds = st.integers(-1, 10**9), st.floats()
any_timing = st.builds(
    Timing,
    step=steps,
    first_step=steps,
    steps=st.lists(steps, max_size=4).map(tuple),
    step_s=st.lists(seconds, max_size=4).map(tuple),
    slowdown=st.none() | seconds,
    ranks=st.lists(
        st.builds(
            RankTiming,
            ranks=st.lists(st.integers(0, 9), max_size=2).map(tuple),
            waiting_s=st.none() | seconds,
            transfer_s=st.none() | seconds,
            blocked=st.lists(st.none() | seconds, max_size=4).map(tuple),
        ),
        max_size=3,
    ).map(tuple),
)


def with_timing(report, **fields):
    return replace(report, timing=replace(report.timing, **fields))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *((0, "0 s"), (0.00042, "0.42 ms"), (0.042, "42 ms"), (0.0999, "0.10 s")),
        *((0.3, "0.30 s"), (12.54, "12.5 s"), (1234.0, "1,234 s")),
    ],
)
def test_durations(value, text):
    assert duration(value) == text


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
def test_one_line_gives_the_steps_and_a_notable_slowdown(format):
    assert LINE in render_report(slowed(), format)
    even = render_report(with_timing(slowed(), slowdown=1.04), format)
    assert "100 steps of 0.65 s on average" in even and "times as long" not in even


def test_the_average_weighs_each_entry_by_its_steps():
    report = with_timing(slowed(), step=11, first_step=2, steps=(10, 11), step_s=(1.0, 11.0))
    assert "11 steps of 2.00 s on average" in render_report(report)


def test_the_line_never_takes_room_from_a_finding():
    seen, gaps = set(), flood(6).gaps
    for count in range(24):
        report = replace(pipeline(), stages=probed().stages[:1] * count, gaps=gaps)
        lines = render_report(replace(report, timing=slowed().timing)).splitlines()
        others = [line for line in lines if LINE not in line]
        assert others == render_report(report).splitlines()
        assert (lines == others) == (len(others) >= SCREEN_LINES)
        seen.add(lines == others)
    assert seen == {True, False}


def test_launch_times_say_why_they_show_no_waiting():
    page = render_report(with_timing(slowed(), source="launch"), "html")
    assert 'id="step-times"' in page and 'id="heat"' not in page and 'id="average"' not in page
    assert "nothing timed the devices" in page


def test_waiting_that_was_not_seen_is_not_drawn_as_none():
    seen, unseen = slowed().timing.ranks[0], RankTiming(ranks=(1,), work_s=0.65)
    waiting = timing_view(with_timing(slowed(), ranks=(seen, unseen))).waiting
    assert waiting.has_gaps and not any(" 1H" in path for path in waiting.shades.values())
    assert (waiting.rows[1].parts, waiting.rows[1].title) == ((), "rank 1: waiting not seen")
    assert "were not timed" in render_report(with_timing(slowed(), ranks=(unseen,)), "html")


def test_one_slow_rank_of_16384_keeps_its_row_and_its_label():
    rows = timing_view(slowed(16_384, steps=2, rows=16_384)).waiting.rows
    assert len(rows) == MOST_ROWS
    assert [(row.label, row.work) for row in rows if row.is_slow] == [("10240-10367", "0.55 s")]


def test_one_long_step_of_many_stays_in_the_chart():
    times = tuple(9.0 if step == 54_321 else 1.0 for step in range(100_000))
    report = with_timing(slowed(), steps=tuple(range(1, 100_001)), step_s=times, ranks=())
    chart = timing_view(report).chart
    assert chart.y_ticks[-1][1] == "8 s" and chart.path.count("H") < 600


@pytest.mark.parametrize(("step", "marked"), [(1, [0.5]), (101, [100]), (102, []), (None, [])])
def test_a_findings_step_is_marked_even_if_it_never_ended(step, marked):
    report = replace(slowed(), findings=(replace(SLOW, step=step),))
    assert [mark.x for mark in timing_view(report).chart.marks] == marked


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=80,
    suppress_health_check=list(HealthCheck),
)
@given(any_timing)
def test_any_stored_timing_is_drawn_with_finite_numbers(timing):
    report = Report(findings=(SLOW,), timing=timing)
    pages = {format: render_report(report, format) for format in FORMATS}
    paths = " ".join(re.findall(r' d="([^"]*)"', pages["html"]))
    assert all(math.isfinite(float(n)) for n in re.split("[MLHVvz ]+", paths) if n)


def test_only_a_warning_marks_ranks_and_never_a_culprit():
    def marked(report, **fields):
        found = replace(report, findings=(*report.findings, replace(SLOW, **fields)))
        return [rank for rank, role in standings(found).items() if role == "warned"]

    healthy = replace(slowed(4), findings=())
    assert marked(healthy, cause="async.unwaited", ranks=(0, 1, 2, 3)) == [0, 1, 2, 3]
    assert marked(healthy, severity="note", ranks=(1,)) == []
    assert marked(pipeline(4), ranks=(1, 2)) == [2]
    assert marked(pipeline(4), ranks=(0, 1, 2, 3)) == []
