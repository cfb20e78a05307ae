"""Finds which forms a file is in, and undoes one after the other."""

from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from commsan.readers.logs import text
from commsan.readers.logs.forms.exports import find_export
from commsan.readers.logs.forms.numbering import find_numbering
from commsan.readers.logs.forms.order import find_reversal
from commsan.readers.logs.forms.rows import TAIL_BYTES, Remarks, Row, Sample, Step, rows_of
from commsan.readers.logs.forms.wrapping import find_wrapping
from commsan.readers.source import Source, Unreadable

MAX_STREAMS = 20_000

Finder = Callable[[Sample], Step | None]


class Piece(NamedTuple):
    """A chunk of one stream's text."""

    text: bytes
    stream: str = ""
    # Each line's number in the file, counted from the end of the pieces that have none.
    numbers: Sequence[int] | None = None


class Restored:
    """One source's text as the job wrote it. A log in no other form passes through untouched."""

    def __init__(self, source: Source) -> None:
        self.remarks = Remarks()
        self.damage: Unreadable | None = None  # to be raised once the text before it has been used
        self._source = source

    def __iter__(self) -> Iterator[Piece]:
        chunks = self._chunks()
        if (first := next(chunks, None)) is None:
            return
        finders: list[Finder] = [find_numbering, find_wrapping, find_reversal]
        step, may_be_export = self._find(first, finders, may_be_export=True)
        if step is None:
            yield from self._untouched(first, chunks)
            return
        rows = rows_of(chain([first], chunks))
        while step is not None:
            head, rows = _peek(step(rows, self.remarks))
            step, may_be_export = self._find(head, finders, may_be_export)
        yield from self._pieces(rows)

    def _find(
        self, head: bytes, finders: list[Finder], may_be_export: bool
    ) -> tuple[Step | None, bool]:
        """Return what undoes the outermost form. No form is undone twice."""
        if may_be_export and (step := find_export(head)):
            return step, False
        sample = Sample.of(head)
        for finder in finders:
            if not (finder is find_reversal and self.remarks.ordered) and (step := finder(sample)):
                finders.remove(finder)
                return step, may_be_export
        return None, may_be_export

    def _chunks(self) -> Iterator[bytes]:
        try:
            yield from text.decoded(self._source)
        except Unreadable as damage:
            self.damage = damage

    def _untouched(self, first: bytes, chunks: Iterator[bytes]) -> Iterator[Piece]:
        """Judge a long log's end too, as its errors may be the first lines that were too long."""
        clean = text.cleaner(first)
        yield Piece(clean(first))
        last: deque[bytes] = deque()
        for chunk in chunks:
            last.append(chunk)
            if len(last) > 2:
                yield Piece(clean(last.popleft()))
        end = b"".join(chunk[-2 * TAIL_BYTES :] for chunk in last)[-2 * TAIL_BYTES :]
        if last and (step := find_wrapping(Sample(end.partition(b"\n")[2]))):
            yield from self._pieces(step(rows_of(last), self.remarks))
        else:
            yield from (Piece(clean(chunk)) for chunk in last)

    def _pieces(self, rows: Iterator[Row]) -> Iterator[Piece]:
        clean = None
        streams: set[str] = set()
        while batch := _take(rows):
            clean = clean or text.cleaner(_joined(batch[:20]))
            by_stream: dict[str, list[Row]] = defaultdict(list)
            for row in batch:
                known = len(streams) < MAX_STREAMS or row.stream in streams
                streams.add(row.stream if known else "")
                by_stream[row.stream if known else ""].append(row)
            for stream, own in by_stream.items():
                yield Piece(clean(_joined(own)), stream, array("Q", [row.number for row in own]))


def _take(rows: Iterator[Row]) -> list[Row]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += len(row.text) + 20
        if size >= text.CHUNK_BYTES:
            break
    return batch


def _peek(rows: Iterator[Row]) -> tuple[bytes, Iterator[Row]]:
    batch = _take(rows)
    return _joined(batch), chain(batch, rows)


def _joined(rows: Sequence[Row]) -> bytes:
    return b"\n".join([*(row.text for row in rows), b""])
