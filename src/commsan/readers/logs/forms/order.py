"""Turns a log that has its newest line first, as `tac`, `journalctl -r` and log viewers give it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice, pairwise
from typing import NamedTuple

from commsan.readers.logs.forms.rows import Remarks, Row, Sample, Step
from commsan.readers.logs.times import (
    Moment,
    TimeScale,
    first_moment,
    last_moment,
    moment_of_line,
    seconds_between,
)

MAX_HELD_BYTES = 256 << 20
_ROW_BYTES = 400  # what Python needs for a row and its record, besides the text
_RECORDS_JUDGED, _JITTER_S, _STEP_BYTES = 5000, 5, 16 << 10

_PARTS = re.compile(
    rb'(?P<header>\(most recent call)|(?P<frame>File "[^"\n]*", line \d+,? in )'
    rb"|frame #(?P<depth>\d+): |(?P<rank>rank +: \d+ \(local)|(?P<code>exitcode +: -?\d)"
)
_UPSIDE_DOWN = {
    b"(most recent": re.compile(rb'File ".{0,999}\n.{0,300}\(most recent call'),
    b"frame #2: ": re.compile(rb"frame #2: .{0,999}\n.{0,300}frame #1: "),
    b"exitcode ": re.compile(rb"exitcode +: .{0,99}\n.{0,300}rank +: "),
}
_ERROR = re.compile(rb"Error|Exception|Interrupt|\w: \S")
_STEP = re.compile(rb"(?:[Ss]tep|[Ii]ter(?:ation)?)['\"]?[ :=\[]+(\d{1,9})[^\n]{0,300}?[Ll]oss")
_BAR = re.compile(rb"\| *(\d{1,9})/\d+ \[[^\n]*")  # its first drawing on each line
_FEWEST_BARS = 30  # ranks that lag behind each other may count down for a few lines


class Record(NamedTuple):
    """Lines that were logged as one, and so keep their order."""

    time: float | None
    rows: Sequence[Row]
    writer: str = ""  # times are compared only within one writer, as clocks differ


class _Votes(NamedTuple):
    forward: int
    backward: int

    @classmethod
    def of(cls, changes: Iterable[float]) -> "_Votes":
        signs = [change > 0 for change in changes if change]
        return cls(sum(signs), len(signs) - sum(signs))

    def is_backward(self, least: int) -> bool:
        return self.backward >= max(least, 4 * self.forward)


def find_reversal(sample: Sample) -> Step | None:
    """A few lines out of order are usual, so times, tracebacks and steps must not disagree."""
    text = sample.text
    first, last = first_moment(text), last_moment(text)
    lasted = 0.0
    if first and last:
        lasted = (seconds_between(first.stamp, last.stamp) or 0) + last.fraction - first.fraction
    if lasted > _JITTER_S:
        return None
    if lasted >= 0 and not (_is_upside_down(text) or _steps(text[:_STEP_BYTES]).is_backward(2)):
        return None
    shape, steps = _shape(text), _steps(text)
    seconds = _seconds([moment_of_line(line) for line in text.split(b"\n")]) if first else []
    clock = _Votes.of(b - a for a, b in pairwise(seconds))
    # Ranks that print within a few seconds of each other do so in any order.
    coarse = _Votes.of(b - a for a, b in pairwise(seconds) if abs(b - a) > _JITTER_S)
    if steps.forward > max(1, steps.backward) or coarse.forward > max(1, coarse.backward):
        return None
    # An excerpt of tracebacks that ran into each other may also end with a header.
    if shape.backward > shape.forward and (shape.backward > 1 or _ends_with_error(text)):
        return _reverse_lines
    upright = shape.forward > 0
    if clock.is_backward(8) or (coarse.is_backward(2 + upright) and clock.is_backward(2)):
        return _reverse_records if upright else _reverse_lines
    if not upright and steps.is_backward(3) and clock.forward <= clock.backward:
        return _reverse_lines
    return None


def _is_upside_down(text: bytes) -> bool:
    return any(word in text and pair.search(text) for word, pair in _UPSIDE_DOWN.items())


def _ends_with_error(text: bytes) -> bool:
    """Return whether a turned traceback would have its last line, above its innermost frame."""
    return b'File "' not in text or bool(_ERROR.search(text, 0, text.find(b'File "')))


def _steps(text: bytes) -> _Votes:
    numbers = _STEP.findall(text) if b"oss" in text else []
    if len(numbers) < 2 and len(bars := _BAR.findall(text)) >= _FEWEST_BARS:
        numbers = bars
    return _Votes.of(int(second) - int(first) for first, second in pairwise(numbers))


def _seconds(moments: Sequence[Moment | None]) -> list[float]:
    scale = TimeScale(moment.stamp for moment in moments if moment)
    return [time for moment in moments if moment and (time := moment.seconds(scale)) is not None]


def _shape(text: bytes) -> _Votes:
    """Count the stacks and the rows of torchrun's table that are upright, and upside down."""
    if not any(word in text for word in _UPSIDE_DOWN):
        return _Votes(0, 0)
    changes: list[int] = []
    for one, other in pairwise(_PARTS.finditer(text)):
        kinds = (one.lastgroup, other.lastgroup)
        apart = text.count(b"\n", one.end(), other.start())
        if kinds == ("header", "frame"):
            # In a turned log, the next stack's last line, or an empty one, comes between them.
            between = text[one.end() : other.start()]
            changes.append(apart < 2 or not (b"Error" in between or b"\n\n" in between))
        elif kinds == ("rank", "code") and apart == 1:
            changes.append(1)
        elif kinds in (("frame", "header"), ("code", "rank")) and apart == 1:
            changes.append(-1)
        elif kinds == ("depth", "depth") and {one["depth"], other["depth"]} == {b"1", b"2"}:
            changes.append(1 if one["depth"] == b"1" else -1)
    return _Votes.of(changes)


def _reverse_lines(rows: Iterator[Row], remarks: Remarks) -> Iterator[Row]:
    for record in reversed(_held((Record(None, (row,)) for row in rows), remarks)):
        yield from record.rows


def _reverse_records(rows: Iterator[Row], remarks: Remarks) -> Iterator[Row]:
    return _rows(_turned(_held(_stamped_records(rows), remarks)))


def _stamped_records(rows: Iterator[Row]) -> Iterator[Record]:
    """A line with no time belongs to the one above it."""
    held: list[Row] = []
    time = None
    for row in rows:
        if (moment := moment_of_line(row.text)) or len(held) >= _RECORDS_JUDGED:
            if held:
                yield Record(time, held)
            held, time = [], next(iter(_seconds([moment])), None)
        held.append(row)
    yield Record(time, held)


def oldest_first(records: Iterator[Record], remarks: Remarks) -> Iterator[Row]:
    """Order an export by its own times. Services may list one stream after another."""
    head = list(islice(records, _RECORDS_JUDGED))
    changes = _changes(head)
    remarks.ordered = any(changes)
    if not remarks.ordered:
        yield from _rows(chain(head, records))
        return
    records = chain(head, records)
    votes = _Votes.of(changes)
    if votes.backward > votes.forward:
        yield from _rows(_by_time(_turned(_held(records, remarks))))
        return
    is_shuffled = not _is_in_order(changes)
    while batch := _held(records, remarks if is_shuffled else None):
        yield from _rows(_by_time(batch))
        batch.clear()
        if is_shuffled:
            return


def _by_time(records: list[Record]) -> list[Record]:
    """A record with no time stays behind the one before it."""
    last = 0.0

    def time_of(record: Record) -> float:
        nonlocal last
        last = record.time or last
        return last

    records.sort(key=time_of)
    return records


def is_in_order(records: Iterator[Record]) -> bool:
    return _is_in_order(_changes(islice(records, _RECORDS_JUDGED)))


def _changes(records: Iterable[Record]) -> list[float]:
    last: dict[str, float] = {}
    changes = []
    for time, _, writer in records:
        if time is not None:
            changes.append(time - last.get(writer, time))
            last[writer] = time
    # Where each writer has one time, only the order of the writers is left to judge by.
    return changes if any(changes) else [b - a for a, b in pairwise(last.values())]


def _is_in_order(changes: Sequence[float]) -> bool:
    votes = _Votes.of(changes)
    jumps = sum(change < -_JITTER_S for change in changes)
    return votes.backward <= 2 * votes.forward and jumps <= sum(votes) / 10


def _turned(records: Sequence[Record]) -> list[Record]:
    """Sorting by a coarse clock leaves the lines of one instant in their first order."""
    judged = b"\n".join(row.text for record in records[:_RECORDS_JUDGED] for row in record.rows[:1])
    shape = _shape(judged)
    if shape.forward <= shape.backward:
        return list(reversed(records))
    instants = [list(same) for _, same in groupby(records, key=lambda record: record.time)]
    return [record for same in reversed(instants) for record in same]


def _rows(records: Iterable[Record]) -> Iterator[Row]:
    return (row for record in records for row in record.rows)


def _held(records: Iterator[Record], remarks: Remarks | None) -> list[Record]:
    """Take as many records as may be held. `remarks` is told if the others are to be dropped."""
    held: list[Record] = []
    size = 0
    for record in records:
        held.append(record)
        size += sum(_ROW_BYTES + len(row.text) for row in record.rows)
        if size > MAX_HELD_BYTES and record.rows:
            if remarks:
                summary = "is not oldest first, and too long to put in order, so it was read only "
                summary += f"as far as line {record.rows[-1].number:,}"
                remarks.gaps[summary] = "Export it oldest first, or turn it with tac."
                remarks.filtered = True
            break
    return held
