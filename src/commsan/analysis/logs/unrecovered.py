"""Which of a log's alarming lines the job never recovered from."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from commsan.analysis.grouping import grouped_by
from commsan.analysis.logs.outcome import Outcome
from commsan.model.logs import LogEvent, LoggedAttempt

_LAST_LINES = 12  # a log ends in a stall that is this close to its last line
_CLOCK_SKEW_S = 2
_RERAISED = re.compile(r"Caught \w+ in (?:DataLoader worker|replica|pin memory)")
_EXCERPT_LINES = 60  # an exception with no traceback ends a log only if it is this near the end


@dataclass(frozen=True)
class Unrecovered:
    """The events of one attempt that may explain its failure."""

    errors: list[LogEvent]  # the job did not get past these
    doubtful: list[LogEvent]  # these count only if the job failed and nothing else says why
    stalls: list[LogEvent]  # the log ends in these


def unrecovered_events(attempt: LoggedAttempt) -> Unrecovered:
    events = _with_originals(attempt.events)
    outcome = Outcome(attempt)
    cleared = {
        (event.file, event.signature.cause): event.line
        for event in events
        if event.signature.role == "harmless"
    }
    # NCCL starts only once the ranks have found each other.
    started = {fact.file: fact.line for fact in attempt.facts if fact.name in ("nccl", "network")}
    last_uncaught = {event.file: event.line for event in events if event.is_uncaught}
    kinds = grouped_by(events, lambda event: (event.file, event.signature))
    repeats = Counter(event.signature for event in events)
    found = Unrecovered([], [], [])
    for event in events:
        signature = event.signature
        if signature.role in ("warning", "harmless") or outcome.outlived(event):
            continue
        if signature.name == "nccl-warning" and event.connected_after:
            continue  # NCCL warns of what it looks for as it starts, and can do without
        if signature.role == "stall":
            over = max(cleared.get((event.file, signature.cause), 0), started.get(event.file, 0))
            if event.line > over and not event.steps_after:
                found.doubtful.append(event)
                if repeats[signature] > 1 and event.lines_after < _LAST_LINES:
                    found.stalls.append(event)
        elif (
            event.disposition == "handled"
            or _is_weak(event, last_uncaught.get(event.file, 0))
            or (not outcome.failed and _is_passing(event, kinds[event.file, signature]))
        ):
            found.doubtful.append(event)
        else:
            found.errors.append(event)
    return found


def _with_originals(events: Sequence[LogEvent]) -> list[LogEvent]:
    """Give "Caught KeyError in DataLoader worker" the message and frames quoted under it."""
    found = list(events)
    for index, event in enumerate(events):
        if "type" in event.fields and _RERAISED.match(event.fields["message"]):
            later = (e for e in events[index + 1 : index + 8] if e.fault == event.fault)
            original = next(
                (e for e in later if not e.is_uncaught and same_process(e, event) is not False),
                None,
            )
            if original and not _RERAISED.match(original.fields["message"]):
                frames = (*original.frames, *event.frames)
                found[index] = replace(
                    event,
                    text=original.text,
                    line=original.line,
                    fields=original.fields,
                    frames=frames,
                )
    return found


def is_generic(event: LogEvent) -> bool:
    """Return whether this is an exception that the catalogue does not know."""
    return event.signature.cause == "process.exception" and event.signature.broad


def before(one: LogEvent, other: LogEvent) -> bool:
    """Return whether one surely came first. Hosts' clocks are trusted to within two seconds."""
    if (one.file, one.section, one.origin.pod) == (other.file, other.section, other.origin.pod):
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


def _is_passing(event: LogEvent, of_kind: list[LogEvent]) -> bool:
    """Return whether a bare line is a remark in passing, where nothing shows that the job failed.

    After a warning of NCCL's, a job may hang while it prints many more lines.
    """
    if event.disposition != "said" or event.chain or "NCCL WARN" in event.text:
        return False
    first, last = of_kind[0], of_kind[-1]
    return (first if "NCCL INFO" in event.text else last).lines_after > _EXCERPT_LINES


def _is_weak(event: LogEvent, last_uncaught: int) -> bool:
    """Return whether a line is no traceback's, and may be a mere remark."""
    if event.disposition == "raised" and is_generic(event) and not event.chain:
        return event.lines_after > _EXCERPT_LINES or event.line < last_uncaught
    if event.disposition != "said":
        return False
    is_unknown = event.signature.role == "suspect" or (is_generic(event) and not event.chain)
    return is_unknown or (event.steps_after > 0 and not event.chain)
