"""What a job did between the errors in one file, and at its end.

The search stops at the first few steps after an error, so a long log costs little more.
"""

from bisect import bisect_right
from operator import attrgetter

from commsan.readers.logs.marks import ENOUGH_STEPS, Mark, distinct_steps, marks_in, opening_of

WINDOW_BYTES = 32 << 10
_MOST_MARKS, _REACH_BYTES = 4096, 8 << 20
# Thousands of ranks that fail together leave as many short gaps, of which only some are searched.
_LONG_GAP_BYTES, _COST_OF_A_GAP, _SHORT_GAPS_BYTES = 4096, 300, 128 << 10
_LINE = attrgetter("line")


class Progress:
    """The marks of one file, in the order of their lines. It is told of each chunk and error."""

    def __init__(self, window: int = WINDOW_BYTES) -> None:
        self._window = window
        self._marks: list[Mark] = []
        self._first_seen: dict[bytes, int] = {}
        self._opening: list[bytes] | None = None
        self._chunk = b""
        self._offset, self._line = 0, 1  # where the text that has not been searched begins
        self._reach = 0  # how much more of that text to search for steps after the last error
        self._steps_wanted = 0
        self._allowance = 0
        self._tail: tuple[bytes, int] | None = None

    def begin_chunk(self, chunk: bytes, first_line: int) -> None:
        if len(chunk) < self._window:
            self.finish()
        self._chunk, self._offset, self._line, self._tail = chunk, 0, first_line, None
        self._allowance = _SHORT_GAPS_BYTES

    def error_at(self, start: int, end: int, line: int) -> None:
        """Search up to an error, given its offsets in the chunk and its line."""
        if start < self._offset or not self._chunk:
            return
        size = start - self._offset
        is_near_end = len(self._chunk) - self._offset < self._window
        if size and (size > _LONG_GAP_BYTES or self._allowance > 0 or is_near_end):
            self._allowance -= size + _COST_OF_A_GAP
            self._search(*self._search_after_error(start, line))
        self._open(start)
        self._offset, self._line = end + 1, line + (self._chunk[end : end + 1] == b"\n")
        self._reach, self._steps_wanted = _REACH_BYTES, ENOUGH_STEPS

    def end_chunk(self, last_line: int, is_last: bool) -> None:
        """Search after the chunk's last error. The chunk's end can wait, as more may follow."""
        end = len(self._chunk)
        self._offset = min(self._offset, end)
        follows_error = self._reach > 0
        self._tail = self._search_after_error(end, last_line)
        self._open(end)
        if is_last or follows_error:
            self.finish()
        self._chunk = b""

    def finish(self) -> None:
        if self._tail:
            self._search(*self._tail)
            self._tail = None

    def is_repeated(self, start: Mark) -> bool:
        """Return whether the file had printed this start-up line before."""
        return start.token in (self._opening or ()) or self._first_seen[start.token] < start.line

    def between(self, line: int, end: float) -> list[Mark]:
        """Return the marks after one line and before another."""
        first, last = (bisect_right(self._marks, at, key=_LINE) for at in (line, end - 1))
        return self._marks[first:last]

    def _open(self, end: int) -> None:
        if self._opening is None:
            self._opening = opening_of(self._chunk[: min(end, self._window)])

    def _search_after_error(self, end: int, last_line: int) -> tuple[bytes, int]:
        """Search the start of a gap, and return the text at its end with that text's first line."""
        start, line = self._offset, self._line
        while self._reach > 0 and start < end:
            text = self._chunk[start : min(end, start + self._window)]
            self._steps_wanted -= distinct_steps(self._search(text, line))
            start, line = start + len(text), line + text.count(b"\n")
            is_done = self._steps_wanted <= 0 and len(text) == self._window
            self._reach = 0 if is_done else self._reach - len(text)
        text = self._chunk[max(start, end - self._window) : end]
        return text, last_line - text.count(b"\n")

    def _search(self, text: bytes, first_line: int) -> list[Mark]:
        marks = list(marks_in(text, first_line, self._opening or ())) if text else []
        for mark in marks:
            self._marks.append(mark)
            if mark.kind == "start":
                self._first_seen.setdefault(mark.token, mark.line)
        if len(self._marks) > 2 * _MOST_MARKS:
            del self._marks[:-_MOST_MARKS]
        return marks
