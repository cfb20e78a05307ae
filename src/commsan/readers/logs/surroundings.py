"""What a file's marks say of each of its errors, and of the attempt as a whole."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from commsan.model.finding import Evidence
from commsan.model.logs import LastStep, LogEvent
from commsan.readers.logs.deaths import is_a_death
from commsan.readers.logs.logfile import LogFile
from commsan.readers.logs.marks import (
    ENOUGH_STEPS,
    FINISHES,
    LAUNCHER_BANNER,
    WORK,
    Mark,
    distinct_steps,
    has_ended,
    is_winding_down,
)
from commsan.readers.logs.parts import Part
from commsan.readers.logs.times import TimeScale, parse_timestamp, seconds_between

_NEAR_MARKS = 200
_CANCELLED_AT = re.compile(r"CANCELLED AT (\S+)")


def marks_of(file: LogFile, part: Part) -> list[Mark]:
    return file.progress.between(part.start - 1, part.end)


def surrounded(file: LogFile, part: Part) -> Iterator[tuple[LogEvent, dict[str, Any]]]:
    """Yield each event in the order of lines, with the fields that the lines around it give."""
    marks = marks_of(file, part)
    lines = [mark.line for mark in marks]
    last_finish = max((index for index, m in enumerate(marks) if m.kind in FINISHES), default=-1)

    @cache
    def around(index: int) -> dict[str, Any]:
        before, after = (
            marks[max(0, index - _NEAR_MARKS) : index],
            marks[index : index + _NEAR_MARKS],
        )
        return {
            "steps_after": min(ENOUGH_STEPS, distinct_steps(after)),
            "requests_after": min(ENOUGH_STEPS, distinct_steps(after, ("request",))),
            "finished_before": is_winding_down(before),
            "finished_after": last_finish >= index,
            "ended_before": has_ended(before) and not distinct_steps(after, ("step",)),
        }

    last_line = int(min(file.lines, part.end - 1))
    sections = _section_starts(part, marks)
    for event in part.all_events():
        known = around(bisect_right(lines, event.line)) | {"lines_after": last_line - event.line}
        if sections:
            known["section"] = bisect_right(sections, event.line)
        if event.line in part.stacks:
            known["frames"] = tuple(part.stacks[event.line])
        yield event, known


def _section_starts(part: Part, marks: list[Mark]) -> list[int]:
    """Return the lines on which a launcher starts at a time before a death that stands above it."""
    banners = [mark for mark in marks if mark.token == LAUNCHER_BANNER]
    deaths = [e for e in part.all_events() if e.timestamp and is_a_death(e)] if banners else []
    lines = [death.line for death in deaths]
    return [
        banner.line
        for banner in banners
        if (index := bisect_right(lines, banner.line))
        if (seconds_between(deaths[index - 1].timestamp, banner.timestamp) or 0) < 0
    ]


def last_step(marks: Mapping[str, list[Mark]], scale: TimeScale) -> LastStep | None:
    """Return the latest of the files' last steps, by their times where they have any."""
    steps = {
        name: [m for m in each if m.kind in WORK][-ENOUGH_STEPS:] for name, each in marks.items()
    }
    ends = {name: scale.seconds(each[-1].timestamp) for name, each in steps.items() if each}
    if not ends:
        return None
    name = max(ends, key=lambda name: ends[name] or 0)
    last = steps[name][-1]
    times = [time for mark in steps[name] if (time := scale.seconds(mark.timestamp))]
    pace = max((later - first for first, later in pairwise(times)), default=None)
    line = Evidence(file=name, line=last.line, text=last.text.decode(errors="replace").strip())
    return LastStep(line, ends[name], pace)


def stopped_at(events: Sequence[LogEvent], scale: TimeScale) -> float | None:
    for stop in (event for event in events if event.signature.cause == "process.terminated"):
        if found := _CANCELLED_AT.search(stop.text):
            return scale.seconds(parse_timestamp(found[1]))
        if stop.time is not None:
            return stop.time
    return None
