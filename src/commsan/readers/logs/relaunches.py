"""Finds where a file goes on with another launch that nothing announces, as nohup.out does.

Other things follow a death too: its fallout, the output that a buffer held back, slower ranks that
are still starting, the job script's evaluation, and another node's log that was joined on. So a new
launch needs work of its own, or a start and a failure of its own.
"""

from collections.abc import Sequence
from itertools import dropwhile, pairwise

from commsan.model.log_signature import LOST, TIMEOUT
from commsan.model.logs import LogEvent, Timestamp
from commsan.readers.logs import deaths
from commsan.readers.logs.marks import (
    LSF_REPORT,
    OUTPUT_FOLLOWS,
    WORK,
    Mark,
    distinct_steps,
    longest_series,
)
from commsan.readers.logs.progress import Progress
from commsan.readers.logs.times import seconds_between

LONG_OUTPUT_LINES = 300  # more than buffers hold
_CLOCK_SKEW_S, _SURELY_LATER_S = 2, 20
_GRACE_S = 600  # a job that is told to stop may train on until it is killed
_STEPS_AFTER_START, _STEPS_ALONE, _BARS_ALONE = 2, 3, 4
_EXAMINED = 64
_REQUEUED = ("PREEMPTION", "REQUEUE", "NODE FAILURE")


def launch_starts(
    events: Sequence[LogEvent], progress: Progress, start: int, end: float
) -> list[int]:
    """Return the first line of each launch but the first. `events` are in the order of lines."""
    starts: list[int] = []
    launch: list[LogEvent] = []
    bursts = _bursts([*filter(deaths.is_a_death, events)], progress)
    for burst, following in pairwise([*bursts, []]):
        launch += burst
        del launch[_EXAMINED:-_EXAMINED]
        before = progress.between(max([start, *starts[-1:]]) - 1, launch[0].line + 1)
        sequel = _Sequel(launch, before[-_EXAMINED:], following, progress, end)
        if sequel.is_new_launch():
            starts.append(sequel.first_line())
            launch = []
    return starts


def _bursts(events: Sequence[LogEvent], progress: Progress) -> list[list[LogEvent]]:
    """Group the deaths that have no sign of life between them."""
    bursts = [list(events[:1])] if events else []
    for last, death in pairwise(events):
        if deaths.is_another_command(last, death) or progress.between(last.line, death.line):
            bursts.append([])
        bursts[-1].append(death)
    return bursts


class _Sequel:
    """What comes after a launch's deaths so far: some marks, and then the `following` deaths."""

    def __init__(
        self,
        launch: list[LogEvent],
        before: list[Mark],
        following: list[LogEvent],
        progress: Progress,
        end: float,
    ) -> None:
        self._launch, self._before, self._following = launch, before, following
        last = launch[-1]
        marks = progress.between(last.line, following[0].line if following else end)
        if any(mark.token == OUTPUT_FOLLOWS for mark in marks[:2]):
            # LSF may put its report on a job before that job's output.
            marks = [*dropwhile(lambda mark: mark.token != LSF_REPORT, marks)]
        if last.origin.pod:
            marks = [mark for mark in marks[: 4 * _EXAMINED] if mark.pod in ("", last.origin.pod)]
        self._marks = marks
        self._is_long = end - last.line > LONG_OUTPUT_LINES
        self._is_closed = any(map(deaths.closes_the_launch, launch))
        self._has_start = any(mark.kind in ("start", "loading") for mark in marks)
        self._starts_again = any(m.kind == "start" and progress.is_repeated(m) for m in marks)
        self._dies_again = bool(
            deaths.ranks_that_raised(launch) & deaths.ranks_that_raised(following)
        )
        self._delays = _delays(_last_time(launch), marks)
        self._is_later = max(self._delays, default=0) > _SURELY_LATER_S

    def first_line(self) -> int:
        after, following = self._launch[-1].line + 1, self._following
        if following and deaths.failed_to_start(following[0]):
            return max(after, following[0].chain or following[0].line)
        starts = (mark.line for mark in self._marks if mark.kind == "start")
        return next(starts, self._marks[0].line if self._marks else after)

    def is_new_launch(self) -> bool:
        launch, following = self._launch, self._following
        if min(self._delays, default=0) < -_CLOCK_SKEW_S and not self._is_later:
            return False  # printed before the death
        if len({event.origin.pod for event in (launch[-1], *following[:1])} - {""}) > 1:
            return False
        if following and deaths.failed_to_start(following[0]):
            return self._is_later or self._is_new_fault(following[0])
        if following and deaths.is_another_command(launch[-1], following[0]):
            return True
        is_over = self._is_closed or all(map(deaths.may_be_the_only_process, launch))
        if not (is_over or self._dies_again):
            return False  # other ranks live on
        if own := next(filter(deaths.has_its_own_cause, following), None):
            return self._fails_anew(own)
        if self._is_grace_period():
            return False
        if not following:
            # torchrun prints a table of failures if it gives up, and else starts the workers again.
            is_restart = launch[-1].fields.get("first") == "agent"
            is_starting = self._starts_again and (
                is_restart or (self._is_closed and self._has_got_far())
            )
            return is_starting or self._works_anew()
        if any(event.signature.cause in (LOST, TIMEOUT) for event in following):
            is_proven = self._is_later and (self._is_closed or self._works_anew())
            return self._has_start and (self._dies_again or is_proven)
        never_started = all(map(deaths.failed_to_start, launch))
        if self._has_start and (never_started or (self._is_closed and self._is_later)):
            return True
        return self._works_anew() and (
            self._has_start or not all(map(deaths.is_exit_status, following))
        )

    def _is_new_fault(self, event: LogEvent) -> bool:
        return all(event.fault != each.fault for each in self._launch)

    def _fails_anew(self, event: LogEvent) -> bool:
        if self._dies_again or self._has_steps(self._marks):
            return True
        if self._is_stopped() and not self._has_start:
            return False  # a signal makes a process raise
        if self._is_closed:
            return self._is_later or self._is_new_fault(event)
        return self._has_start and self._is_new_fault(event)

    def _is_stopped(self) -> bool:
        return any(event.signature.cause == "process.terminated" for event in self._launch)

    def _is_grace_period(self) -> bool:
        """Slurm first says that it stops a job, and then the processes empty their buffers."""
        if not self._is_stopped():
            return False
        delays = self._delays or _delays(_last_time(self._before), self._marks)
        if max(delays, default=0) > _GRACE_S and (self._delays or self._has_start):
            return False
        cancels = [event.text for event in self._launch if "CANCELLED AT" in event.text]
        is_requeued = any(word in text for text in cancels for word in _REQUEUED)
        is_sure = self._is_later or self._is_long or self._counts_again() or self._has_ended()
        return not (self._has_start and (not cancels or is_requeued or is_sure))

    def _has_got_far(self) -> bool:
        has_worked = any(mark.kind in WORK for mark in self._before)
        if has_worked and any(mark.is_evaluation for mark in self._marks):
            return False
        return self._is_long or distinct_steps(self._marks, ("loading",)) >= _BARS_ALONE

    def _has_ended(self) -> bool:
        return any(mark.kind in ("end", "ready") for mark in self._marks)

    def _has_steps(self, marks: list[Mark]) -> bool:
        is_announced = self._has_start or self._is_later
        return longest_series(marks) >= (_STEPS_AFTER_START if is_announced else _STEPS_ALONE)

    def _works_anew(self) -> bool:
        """Return whether the steps that follow are real, and make up for the failed launch's."""
        done = {mark.series for mark in self._before if mark.kind in (*WORK, "request", "ready")}
        is_evaluating = any(mark.is_evaluation for mark in self._before[-1:])
        marks = [mark for mark in self._marks if is_evaluating or not mark.is_evaluation]
        if self._starts_again:
            return (
                self._has_steps(marks)
                or self._has_ended()
                or (not done and self._has_steps(self._marks))
            )
        if done and not self._has_start:
            marks = [mark for mark in marks if mark.series in done]
        return self._has_steps(marks) and not self._may_be_buffered()

    def _may_be_buffered(self) -> bool:
        """Output may be the dead process's own, or once a launcher has reported, another node's."""
        bars = longest_series(mark for mark in self._marks if mark.kind == "bar")
        if self._is_later or self._is_long or bars >= _BARS_ALONE or self._counts_again():
            return False
        if self._is_closed:
            return not self._has_ended() and not any(mark.timestamp for mark in self._marks[-1:])
        return any(map(deaths.precedes_its_output, self._launch))

    def _counts_again(self) -> bool:
        """Return whether a step's counter has gone back to where it was well before the death."""
        last = {m.series: m.counter for m in self._before if m.kind == "step" and m.counter}
        latest = {m.series: m.counter for m in self._marks if m.kind == "step" and m.counter}
        first = {
            m.series: m.counter for m in reversed(self._marks) if m.kind == "step" and m.counter
        }
        return any(
            first[series] < last[series] and first[series] < latest[series]
            for series in first.keys() & last.keys()
        )


def _last_time(lines: Sequence[LogEvent | Mark]) -> Timestamp | None:
    return next(filter(None, (line.timestamp for line in reversed(lines))), None)


def _delays(since: Timestamp | None, marks: list[Mark]) -> list[float]:
    """Return how long after a moment the first and the last marks with a time were printed."""
    near = [*marks[:_EXAMINED], *marks[_EXAMINED:][-_EXAMINED:]] if since else []
    delays = (seconds_between(since, time) for mark in near if (time := mark.timestamp))
    return [delay for delay in delays if delay is not None]
