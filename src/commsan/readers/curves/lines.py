"""Finds the few lines of a log that matter, without looking at each of the rest."""

from collections.abc import Callable, Iterable, Iterator

from commsan.knowledge.literals import Literals
from commsan.model.secrets import mask
from commsan.readers.curves.formats import entries
from commsan.readers.logs.text import MAX_LINE_BYTES, chunks
from commsan.readers.source import Source

MAX_QUOTED_BYTES = 32 << 20


class LineFinder:
    """Searches a source for the lines that hold any of some words."""

    def __init__(self, cues: Iterable[str]) -> None:
        self._cues = Literals(sorted({cue.lower().encode() for cue in cues}))

    def lines(
        self, source: Source, wants_next: Callable[[], bool]
    ) -> Iterator[tuple[int, str, bool]]:
        """Yield each line with a cue, in any case: its number, its text and whether it ended.

        Each drawing of a progress bar is a line, with the number of the line that it is on.
        """
        number = 1
        for chunk in chunks(source):
            flat = chunk.replace(b"\r", b"\n")
            hits = [start for _, start, _ in self._cues.find(flat.lower())]
            position = counted = 0
            for hit in [*hits, len(flat)]:
                while position <= hit and position < len(flat):
                    if not wants_next():
                        if hit == len(flat):
                            break
                        position = flat.rfind(b"\n", position, hit) + 1 or position
                    end = flat.find(b"\n", position) % (len(flat) + 1)
                    number += chunk.count(b"\n", counted, position)
                    text = flat[position : min(end, position + MAX_LINE_BYTES)]
                    counted, position = position, end + 1
                    if text.strip():
                        yield number, text.decode(errors="replace").rstrip(), end < len(flat)
            number += chunk.count(b"\n", counted)


def _drawings(source: Source, number: int) -> list[str]:
    """Return a line, in as many pieces as a progress bar was drawn on it."""
    first, line = 1, b""
    for chunk in chunks(source):
        count = chunk.count(b"\n")
        if first + count >= number:
            line = line[-MAX_QUOTED_BYTES:] + chunk.split(b"\n", number - first + 1)[number - first]
            if first + count > number:
                break
        first += count
    return line.decode(errors="replace").split("\r")


def quote(source: Source, number: int, value: float) -> str:
    """Return the first drawing on a line that shows the value, or else the line's last."""
    pieces = [mask(piece[:MAX_LINE_BYTES].strip()) for piece in _drawings(source, number)]
    for piece in pieces:
        for printed in (n for entry in entries(piece) for n in entry.numbers.values()):
            if repr(float(printed.replace(",", ""))) == repr(value):
                return _around(printed, piece)
    return pieces[-1]


def _around(printed: str, text: str) -> str:
    """Shorten a line here, as a report would cut out its middle, where Megatron has its loss."""
    at = text.find(printed)
    if len(text) <= 200:
        return text
    if at < 120:
        return f"{text[:190]} ..."
    return f"{text[:70]} ... {text[at - 30 : at + 80]}" + " ..." * (len(text) > at + 80)
