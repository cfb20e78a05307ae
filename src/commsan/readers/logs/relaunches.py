"""Finds where a file goes on with another launch that nothing announces, as nohup.out does.

Other things follow a death too: its fallout, the output that a buffer held back, slower ranks that
are still starting, and another node's log that was joined on. So a new launch needs work of its
own, or a start and a failure of its own.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from commsan.model.logs import LogEvent, Timestamp
from commsan.readers.logs.marks import WORK, Mark, distinct_steps
from commsan.readers.logs.progress import Progress
from commsan.readers.logs.times import seconds_between

_CLOCK_SKEW_S, _SURELY_LATER_S = 2, 20
_STEPS_AFTER_START, _STEPS_ALONE, _BARS_ALONE = 2, 3, 4
_BUFFERED_LINES, _RECENT = 100, 64
LONG_OUTPUT_LINES = 300
_GRACE_S = 600  # a job that is told to stop may train on until it is killed
_MOST_EVENTS = 20_000  # a file with more is one large job's
# Ranks report these when a peer has died, so they may belong to the launch before.
_FROM_A_PEER = (
    *("rendezvous.incomplete", "rendezvous.unreachable", "collective.missing-rank"),
    *("process.crash", "process.terminated", "process.host-oom"),
)
_LAUNCHERS_LAST_WORDS = (
    *("ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "SignalException"),
    *("exits with return code", "Main process received", "CANCELLED AT"),
)


def launch_starts(events: Sequence[LogEvent], progress: Progress, end: float) -> Iterator[int]:
    """Yield the first line of each launch but the first. `events` are in the order of lines."""
    if len(events) > _MOST_EVENTS:
        return
    bursts = _bursts([event for event in events if _is_a_death(event)], progress)
    launch: list[LogEvent] = []
    for burst, following in pairwise([*bursts, []]):
        launch += burst
        marks = progress.between(burst[-1].line, following[0].line if following else end)
        if _is_new_launch(launch, marks, following, end - burst[-1].line):
            yield _first_line(burst[-1], marks, following)
            launch = []


def _first_line(last: LogEvent, marks: list[Mark], following: list[LogEvent]) -> int:
    if following and _failed_to_start(following[0]):
        return max(last.line + 1, following[0].chain or following[0].line)
    starts = (mark.line for mark in marks if mark.kind == "start")
    return next(starts, marks[0].line if marks else last.line + 1)


def _bursts(deaths: Sequence[LogEvent], progress: Progress) -> list[list[LogEvent]]:
    """Group the deaths that have no sign of life between them."""
    bursts = [list(deaths[:1])] if deaths else []
    for last, death in pairwise(deaths):
        if _is_another_command(last, death) or progress.between(last.line, death.line):
            bursts.append([])
        bursts[-1].append(death)
    return bursts


def _is_new_launch(
    launch: list[LogEvent], marks: list[Mark], following: list[LogEvent], lines_left: float
) -> bool:
    died_at = next((e.timestamp for e in reversed(launch) if e.timestamp), None)
    delays = [_delay(died_at, mark.timestamp) for mark in marks]
    earlier = [delay is not None and delay < -_CLOCK_SKEW_S for delay in delays]
    if any(earlier) and not any(delay and delay > _SURELY_LATER_S for delay in delays):
        return False
    is_later = any(delay and delay > _SURELY_LATER_S for delay in delays)
    dies_again = not _ranks(launch).isdisjoint(_ranks(following))
    is_closed = any(map(_closes_the_launch, launch))
    if following and _failed_to_start(following[0]):
        return is_later or _kind(following[0]) not in map(_kind, launch[-_RECENT:])
    if following and _is_another_command(launch[-1], following[0]):
        return True
    if not (dies_again or is_closed or all(map(_may_be_the_only_process, launch))):
        return False  # other ranks live on

    has_start = any(mark.kind in ("start", "loading") for mark in marks)
    steps = distinct_steps(marks)
    is_unbuffered = is_later or distinct_steps(marks, ("bar",)) >= _BARS_ALONE
    if not is_unbuffered and not is_closed and _flushes_late(launch, marks):
        return False
    has_finished = any(mark.kind in ("end", "ready") for mark in marks)
    has_worked = steps >= (_STEPS_AFTER_START if has_start or is_later else _STEPS_ALONE) or (
        has_start and has_finished
    )
    is_stopping = any(event.signature.cause == "process.terminated" for event in launch)
    is_fresh = has_start and (is_later or lines_left > _BUFFERED_LINES or not _is_cancelled(launch))
    if is_stopping and not is_fresh and not any(delay and delay > _GRACE_S for delay in delays):
        return has_worked and any(map(_has_its_own_cause, following))
    if not following:
        return has_worked or (
            is_closed and has_start and (_has_loaded(marks) or lines_left > LONG_OUTPUT_LINES)
        )
    if own := next(filter(_has_its_own_cause, following), None):
        is_new_fault = _kind(own) not in map(_kind, launch)
        if is_closed or dies_again:
            return has_worked or dies_again or is_later or is_new_fault
        return has_worked or (is_new_fault and has_start)
    if any(event.signature.cause in ("peer.lost", "timeout.unexplained") for event in following):
        return has_start and (dies_again or (is_later and (is_closed or has_worked)))
    if all(map(_is_exit_status, following)):
        return has_start and (has_worked or (is_closed and is_later))
    return has_worked or (is_closed and has_start and is_later)


def _delay(first: Timestamp | None, second: Timestamp | None) -> float | None:
    return seconds_between(first, second) if first and second else None


def _has_loaded(marks: list[Mark]) -> bool:
    return distinct_steps(marks, ("loading", *WORK)) >= _BARS_ALONE


def _flushes_late(launch: list[LogEvent], marks: list[Mark]) -> bool:
    """`python -m` prints its traceback before the output that is still in its buffer."""
    is_module = any(e.frames and e.frames[-1].function == "_run_module_as_main" for e in launch)
    return is_module and bool(marks) and marks[-1].line - launch[-1].line < _BUFFERED_LINES


def _is_a_death(event: LogEvent) -> bool:
    return event.disposition == "fatal" or event.is_uncaught


def _closes_the_launch(event: LogEvent) -> bool:
    """Return whether a launcher, the scheduler or the shell says that all of it is over."""
    return event.fields.get("first") == "agent" or any(
        words in event.text for words in _LAUNCHERS_LAST_WORDS
    )


def _is_cancelled(launch: list[LogEvent]) -> bool:
    """Slurm says so first, and only then do the processes empty their buffers."""
    return any("CANCELLED AT" in event.text for event in launch)


def _may_be_the_only_process(event: LogEvent) -> bool:
    """Return whether no other rank need be left. A server's workers go with their parent."""
    origin = event.origin
    if origin.local or origin.task:
        return False
    if origin.rank is None or (origin.assumed and origin.pid):
        return True
    return origin.rank == 0 and (event.is_uncaught or event.signature.role == "cause")


def _is_exit_status(event: LogEvent) -> bool:
    return event.signature.cause == "error.unexplained" and event.signature.aftermath


def _failed_to_start(event: LogEvent) -> bool:
    """Return whether Python could not even compile or import the script, or read its options."""
    if event.signature.cause != "process.exception":
        return False
    if event.signature.final and not event.frames:
        return True
    if event.fields.get("type") in ("SyntaxError", "IndentationError"):
        return event.is_uncaught
    return event.is_uncaught and all(
        frame.function in ("<module>", "") or "importlib" in frame.file for frame in event.frames
    )


def _is_another_command(last: LogEvent, death: LogEvent) -> bool:
    """Ranks run one script, so they do not fail to start and fail in another way as well."""
    if _kind(death) == _kind(last):
        return False
    is_alone = last.origin == death.origin and _has_its_own_cause(death)
    return _failed_to_start(death) or (_failed_to_start(last) and is_alone)


def _has_its_own_cause(event: LogEvent) -> bool:
    return event.signature.role == "cause" and event.signature.cause not in _FROM_A_PEER


def _kind(event: LogEvent) -> tuple[str, str | None]:
    return event.signature.cause, event.fields.get("type")


def _ranks(events: Sequence[LogEvent]) -> set[int]:
    """Return the ranks that ended on an exception, which each can do once."""
    return {
        event.origin.rank
        for event in events
        if event.origin.rank is not None and not event.origin.assumed
        if event.is_uncaught and event.disposition == "fatal"
    }
