"""Notices a training loss that stops being a number, and stays so."""

import math
import re
from collections.abc import Iterator

from commsan.model.curves import GRAD_NORM, LOSS
from commsan.model.finding import Evidence
from commsan.model.logs import NonFiniteLoss
from commsan.readers.curves.formats import entries, numbers_in

_BEFORE_NAN = (": ", ":", "=", "= ", "  ", "oss ", "'", "oss\t")
CUES = (
    *(before + word for before in _BEFORE_NAN for word in ("nan", "NaN", "NAN")),
    *("oss: inf", "oss=inf", "oss': inf"),
)
_LINE_END = re.compile(rb"[\r\n]")
_MOST_LINES = 2000  # of one chunk; where all of these are NaN, so are the ones between


class Losses:
    """Follows the last run of lines, in one file, whose loss is not finite."""

    def __init__(self, file: str) -> None:
        self.non_finite: NonFiniteLoss | None = None
        self._file = file

    def read(self, chunk: bytes, last_line: int) -> None:
        """Take a chunk that holds a cue, or that follows one whose last loss was not finite."""
        first = None
        steps: set[object] = set()
        earlier = self.non_finite
        for number, text, step, is_finite in _from_the_end(chunk, last_line):
            if is_finite:
                earlier = None
                break
            first = Evidence(file=self._file, line=number, text=text.strip()[:1000]), step
            steps.add((number, text) if step is None else step)
            if len(steps) > _MOST_LINES and earlier:
                break
        if earlier:
            self.non_finite = NonFiniteLoss(earlier.first, earlier.step, earlier.steps + len(steps))
        else:
            self.non_finite = NonFiniteLoss(*first, len(steps)) if first else None


def _from_the_end(chunk: bytes, number: int) -> Iterator[tuple[int, str, int | None, bool]]:
    """Yield each line with a training loss: its number, text and step, and whether it is finite."""
    end = len(chunk)
    lowered = chunk.lower()
    while (at := lowered.rfind(b"loss", 0, end)) >= 0:
        near = max(0, at - 2000)
        start = max(chunk.rfind(b"\n", near, at) + 1, chunk.rfind(b"\r", near, at) + 1, near)
        number -= chunk.count(b"\n", start, end)
        stop = _LINE_END.search(chunk, at, at + 2000)
        text = chunk[start : stop.start() if stop else at + 2000].decode(errors="replace")
        end = start
        found = [(e.numbers, None if e.style.unit == "epoch" else e.step) for e in entries(text)]
        for numbers, step in found or [(numbers_in(text), None)]:
            if LOSS in numbers:
                loss = float(numbers[LOSS].replace(",", ""))
                # transformers logs a loss that is NaN as 0.
                is_hidden = loss == 0 and numbers.get(GRAD_NORM, "").lower() == "nan"
                yield number, text, step, math.isfinite(loss) and not is_hidden
