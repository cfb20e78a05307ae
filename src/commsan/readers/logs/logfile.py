"""Walks one file chunk by chunk, and hands on the few lines that are worth reading."""

from commsan.knowledge.signatures.classifier import Classifier
from commsan.model.collector import without_collector
from commsan.model.log_signature import TIMEOUT
from commsan.model.logs import LineOrigin, LogEvent
from commsan.readers.logs.deaths import is_a_death
from commsan.readers.logs.events import MANY_PROCESSES, MAX_ATTEMPTS, EventReader
from commsan.readers.logs.last_lines import last_lines
from commsan.readers.logs.losses import Losses
from commsan.readers.logs.parts import Part
from commsan.readers.logs.prefixes import Prefixes
from commsan.readers.logs.progress import WINDOW_BYTES, Progress
from commsan.readers.logs.relaunches import launch_starts
from commsan.readers.logs.text import CHUNK_BYTES, MAX_LINE_BYTES

_FEW_BYTES, _NEWLINE = 1000, ord("\n")


class LogFile:
    """After `finish`, `parts` holds the file's share of each attempt."""

    def __init__(self, name: str, base: LineOrigin, classifier: Classifier) -> None:
        self.name, self.base = name, base
        self.lines = 0
        self.parts: list[Part] = []
        # There may be thousands of such files, and rank 0's shows as much.
        self.progress = Progress(WINDOW_BYTES // 8 if base.rank or base.local else WINDOW_BYTES)
        self.losses = Losses(name)
        self.cut_lines = self.overflowed = self.launched = False
        self._events = EventReader(name, classifier, self._on_error)
        self._prefixes = Prefixes(base)
        self._labelled_line, self._label = 0, base
        self._chunk, self._has_death = b"", False
        self._start = self._end = 0  # of the line that is being read

    @without_collector()
    def read(self, chunk: bytes, hits: list[int]) -> None:
        """Read each line that holds a literal, and the few lines after a traceback's."""
        events, number, size = self._events, self.lines + 1, len(chunk)
        position = counted = 0
        self._chunk, returns = chunk, b"\r" in chunk
        self.progress.begin_chunk(chunk, number)
        for hit in [*hits, size]:
            while position <= hit and position < size:
                start = position
                if events.follow:
                    events.follow -= 1
                elif hit == size:
                    break
                else:
                    start = chunk.rfind(b"\n", start, hit) + 1 or start
                    if returns:
                        start = chunk.rfind(b"\r", start, hit) + 1 or start
                end = self._end = _line_end(chunk, start, returns)
                if start - counted < _FEW_BYTES:
                    number += chunk.count(b"\n", counted, start)
                else:
                    number += _newlines(chunk[counted:start])
                counted = self._start = start
                if end - start > MAX_LINE_BYTES:
                    self.cut_lines = True
                    start = max(start, hit - 1024) if hit < end else start
                    end = min(end, start + MAX_LINE_BYTES)
                self._read_line(number, chunk, start, end)
                position = end + 1
        self.lines = number - 1 + _newlines(chunk[counted:])
        self._end_chunk(is_last=size < CHUNK_BYTES // 2)

    def finish(self) -> None:
        self._events.finish()
        self.progress.finish()
        self.overflowed, self.launched = self._events.overflowed, self._events.launched
        for part in self._events.parts:
            self.parts.append(part)
            part.close()
            events = list(part.all_events())
            starts = launch_starts(events, self.progress, part.start, min(part.end, self.lines + 1))
            for start in starts[-MAX_ATTEMPTS:]:
                self.parts.append(self.parts[-1].split(start))
        del self.parts[:-MAX_ATTEMPTS]

    def _end_chunk(self, is_last: bool) -> None:
        chunk, last_line = self._chunk, self.lines + 1
        self.progress.end_chunk(last_line, is_last)
        self.losses.read(chunk, last_line, may_end_job=is_last or self._has_death)
        self._has_death = False
        part = self._events.parts[-1]
        is_one_ranks = self.base.rank is not None or self.base.local is not None
        if (is_last or is_one_ranks) and not part.has_timeout:
            processes = 0 if is_one_ranks else min(len(part.origins), MANY_PROCESSES)
            part.last_lines = last_lines(self.name, chunk, last_line, self._prefixes, processes)
        self._chunk = b""

    def _on_error(self, event: LogEvent) -> None:
        self._has_death = self._has_death or is_a_death(event)
        self.progress.error_at(self._start, self._end, event.line)
        part = self._events.parts[-1]
        if event.signature.cause == TIMEOUT and not part.has_timeout:
            before, processes = self._chunk[: self._start], len(part.origins)
            part.last_lines = last_lines(self.name, before, event.line, self._prefixes, processes)
            part.has_timeout = True

    def _read_line(self, number: int, chunk: bytes, start: int, end: int) -> None:
        text = chunk[start:end].decode(errors="replace")
        previous, outer, pieces = "", None, [text]
        if start and chunk[start - 1] != _NEWLINE:
            # The launcher's label stands once, before all the redraws of a progress bar.
            if self._labelled_line != number:
                begin = chunk.rfind(b"\n", 0, start) + 1
                label = chunk[begin : begin + 512].decode(errors="replace")
                self._labelled_line, self._label = number, self._prefixes.peel(number, label).origin
            outer = self._label
        if "Traceback (most" in text:
            near = chunk[max(0, start - 2048) : start]
            previous = b"".join(near.splitlines()[-1:]).decode(errors="replace")
            if "Traceback (most recent call last):\\n" in text:  # quoted in JSON or by repr
                pieces = text.replace('\\"', '"').split("\\n")
                outer = self._prefixes.peel(number, text).origin
        for piece in pieces:
            for line in self._prefixes.split(number, piece, outer):
                self._events.take(line, previous)


def _newlines(text: bytes) -> int:
    # Several times faster than bytes.count, which looks at the bytes one by one.
    return len(text) - len(text.replace(b"\n", b""))


def _line_end(chunk: bytes, start: int, returns: bool) -> int:
    if not returns:
        return chunk.find(b"\n", start) % (len(chunk) + 1)
    # Bounded, or each piece of one endless progress bar would search all the rest.
    limit = min(len(chunk), start + MAX_LINE_BYTES + 1)
    if (end := chunk.find(b"\r", start, limit)) >= 0:
        limit = end
    end = chunk.find(b"\n", start, limit)
    if end >= 0 or limit - start <= MAX_LINE_BYTES:
        return end if end >= 0 else limit
    end = chunk.find(b"\n", limit)
    return end if end >= 0 else len(chunk)
