"""Which of a log's alarming lines still stood when it ended."""

from collections import Counter
from dataclasses import dataclass

from commsan.model.logs import LogEvent, LoggedAttempt

_LAST_LINES = 12


@dataclass(frozen=True)
class Standing:
    live: list[LogEvent]  # errors that the job did not get past
    doubtful: list[LogEvent]  # these count only if the job failed and nothing else says why
    stalls: list[LogEvent]  # the log ends in these


def sort_out(attempt: LoggedAttempt) -> Standing:
    events = attempt.events
    failed = any(event.disposition == "fatal" and not _outlived(event, True) for event in events)
    cleared = {
        (event.file, event.signature.cause): event.line
        for event in events
        if event.signature.role == "harmless"
    }
    # NCCL starts only once the ranks have found each other.
    started = {fact.file: fact.line for fact in attempt.facts if fact.name in ("nccl", "network")}
    repeats = Counter(event.signature for event in events)
    standing = Standing([], [], [])
    for event in events:
        signature = event.signature
        if signature.role in ("warning", "harmless") or _outlived(event, failed):
            continue
        if signature.role == "stall":
            over = max(cleared.get((event.file, signature.cause), 0), started.get(event.file, 0))
            if event.line > over and not event.steps_after:
                standing.doubtful.append(event)
                if repeats[signature] > 1 and event.lines_after < _LAST_LINES:
                    standing.stalls.append(event)
        elif event.disposition == "handled" or (event.disposition == "said" and _is_weak(event)):
            standing.doubtful.append(event)
        else:
            standing.live.append(event)
    return standing


def is_generic(event: LogEvent) -> bool:
    """Return whether this is an exception that the catalogue does not know."""
    return event.signature.cause == "process.exception" and event.signature.broad


def before(one: LogEvent, other: LogEvent) -> bool:
    """Return whether one surely came first. Hosts' clocks are trusted to within two seconds."""
    if one.file == other.file:
        return one.line < other.line
    return one.time is not None and other.time is not None and one.time + 2 < other.time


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


def _outlived(event: LogEvent, failed: bool) -> bool:
    if event.disposition == "fatal":  # though a job that the scheduler stopped may be started again
        return event.signature.cause == "process.terminated" and event.steps_after >= 6
    # Buffered output follows a dying process's traceback, so a step or two prove little.
    if event.disposition == "raised":
        return not failed and (event.steps_after >= 3 or event.finished_after)
    if failed:
        return event.steps_after >= (2 if event.disposition == "handled" else 4)
    teardown = event.finished_before and event.signature.role in ("symptom", "link")
    enough = 1 if event.disposition == "caught" and event.lines_after > 1 else 2
    return teardown or event.finished_after or event.steps_after >= enough
