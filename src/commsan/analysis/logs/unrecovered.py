"""Which of a log's alarming lines the job never recovered from."""

from collections import Counter
from dataclasses import dataclass

from commsan.model.logs import LogEvent, LoggedAttempt

# A job has recovered from an error once its log shows this many further steps. Buffered output
# follows a dying process's traceback, so a step or two prove little.
_STEPS_AFTER_RAISING = 3
_STEPS_AFTER_SIGNAL = 6
_STEPS_IN_FAILED_JOB, _STEPS_IN_FAILED_JOB_IF_HANDLED = 4, 2
_STEPS_OTHERWISE, _STEPS_OTHERWISE_IF_CAUGHT = 2, 1
_LAST_LINES = 12  # a log ends in a stall that is this close to its last line
_CLOCK_SKEW_S = 2


@dataclass(frozen=True)
class Unrecovered:
    """The events of one attempt that may explain its failure."""

    errors: list[LogEvent]  # the job did not get past these
    doubtful: list[LogEvent]  # these count only if the job failed and nothing else says why
    stalls: list[LogEvent]  # the log ends in these


def unrecovered_events(attempt: LoggedAttempt) -> Unrecovered:
    events = attempt.events
    failed = any(
        event.disposition == "fatal" and not _was_survived(event, True) for event in events
    )
    cleared = {
        (event.file, event.signature.cause): event.line
        for event in events
        if event.signature.role == "harmless"
    }
    # NCCL starts only once the ranks have found each other.
    started = {fact.file: fact.line for fact in attempt.facts if fact.name in ("nccl", "network")}
    repeats = Counter(event.signature for event in events)
    found = Unrecovered([], [], [])
    for event in events:
        signature = event.signature
        if signature.role in ("warning", "harmless") or _was_survived(event, failed):
            continue
        if signature.role == "stall":
            over = max(cleared.get((event.file, signature.cause), 0), started.get(event.file, 0))
            if event.line > over and not event.steps_after:
                found.doubtful.append(event)
                if repeats[signature] > 1 and event.lines_after < _LAST_LINES:
                    found.stalls.append(event)
        elif event.disposition == "handled" or (event.disposition == "said" and _is_weak(event)):
            found.doubtful.append(event)
        else:
            found.errors.append(event)
    return found


def is_generic(event: LogEvent) -> bool:
    """Return whether this is an exception that the catalogue does not know."""
    return event.signature.cause == "process.exception" and event.signature.broad


def went_on(event: LogEvent) -> bool:
    return event.steps_after >= _STEPS_AFTER_RAISING or event.finished_after


def before(one: LogEvent, other: LogEvent) -> bool:
    """Return whether one surely came first. Hosts' clocks are trusted to within two seconds."""
    if one.file == other.file:
        return one.line < other.line
    if one.time is None or other.time is None:
        return False
    return one.time + _CLOCK_SKEW_S < other.time


def same_process(one: LogEvent, other: LogEvent) -> bool | None:
    """Return None where the log does not tell."""
    for name in ("rank", "pid", "local"):
        mine, theirs = getattr(one.origin, name), getattr(other.origin, name)
        if mine is not None and theirs is not None:
            if mine != theirs or name == "rank":
                return bool(mine == theirs)
            break
    for name in ("host", "task", "pod"):
        mine, theirs = getattr(one.origin, name), getattr(other.origin, name)
        if mine != theirs and not {mine, theirs} & {None, ""}:
            return False
    return True if one.chain and (one.chain, one.file) == (other.chain, other.file) else None


def _is_weak(event: LogEvent) -> bool:
    return event.signature.role == "suspect" or (is_generic(event) and not event.chain)


def _was_survived(event: LogEvent, failed: bool) -> bool:
    if event.disposition == "fatal":  # though a job that the scheduler stopped may be started again
        return (
            event.signature.cause == "process.terminated"
            and event.steps_after >= _STEPS_AFTER_SIGNAL
        )
    if event.disposition == "raised":
        return not failed and went_on(event)
    if failed:
        is_handled = event.disposition == "handled"
        enough = _STEPS_IN_FAILED_JOB_IF_HANDLED if is_handled else _STEPS_IN_FAILED_JOB
        return event.steps_after >= enough
    teardown = event.finished_before and event.signature.role in ("symptom", "link")
    logged_more = event.disposition == "caught" and event.lines_after > 1
    enough = _STEPS_OTHERWISE_IF_CAUGHT if logged_more else _STEPS_OTHERWISE
    return teardown or event.finished_after or event.steps_after >= enough
