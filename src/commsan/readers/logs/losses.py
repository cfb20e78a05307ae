"""Notices a training loss that stops being a number, and stays so."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from commsan.model.curves import GRAD_NORM, LOSS
from commsan.model.finding import Evidence
from commsan.model.logs import NonFiniteLoss
from commsan.readers.curves.formats import entries, numbers_in
from commsan.readers.logs.text import line_around

_NOT_FINITE = (b"nan", b": inf", b"=inf", b"  inf", b"loss inf")
# The closing summaries of transformers and of trackers give a mean over the whole run.
_SUMMARY = re.compile(r"train_runtime|^\s*train_loss +=|(?:wandb|swanlab): ")
_LAST_LINES, _NEAR_LINES, _REACH, _TAIL_BYTES = 200, 20, 2000, 16 << 10


class _Loss(NamedTuple):
    start: int  # of its line
    text: str
    step: int | None
    is_finite: bool


class Losses:
    """Follows the last run of lines, in one file, whose loss is not finite."""

    def __init__(self, file: str) -> None:
        self.non_finite: NonFiniteLoss | None = None
        self._file = file

    def read(self, chunk: bytes, last_line: int, may_end_job: bool) -> None:
        """Most chunks end in a finite loss, and only their end is looked at."""
        tail = chunk if may_end_job else chunk[-_TAIL_BYTES:]
        if self.non_finite or _may_end_non_finite(tail):
            self._read_whole(chunk, last_line)

    def _read_whole(self, chunk: bytes, last_line: int) -> None:
        lowered = chunk.lower()
        earlier, run = self.non_finite, []
        for loss in _before(len(chunk), chunk, lowered, _LAST_LINES):
            if loss.is_finite:
                earlier = None
                break
            run.append(loss)
        else:
            if run:
                first, follows_finite = _first_of_run(run[-1], chunk, lowered)
                earlier = None if follows_finite else earlier
                run.append(first)
        steps = len({(loss.start if loss.step is None else -loss.step) for loss in run})
        if earlier:
            self.non_finite = earlier._replace(steps=earlier.steps + steps)
        elif run:
            first = run[-1]
            line = last_line - chunk.count(b"\n", first.start)
            quote = Evidence(file=self._file, line=line, text=first.text.strip()[:1000])
            self.non_finite = NonFiniteLoss(quote, first.step, steps)
        else:
            self.non_finite = None


def _may_end_non_finite(text: bytes) -> bool:
    lowered = text.lower()
    at = lowered.rfind(b"loss")
    near = lowered[max(0, at - 4 * _TAIL_BYTES) : at + _REACH]
    if at < 0 or not any(word in near for word in _NOT_FINITE):
        return False
    lines = _NEAR_LINES if len(text) == _TAIL_BYTES else _LAST_LINES
    last = next(_before(len(text), text, lowered, lines), None)
    return last is not None and not last.is_finite


def _first_of_run(first: _Loss, chunk: bytes, lowered: bytes) -> tuple[_Loss, bool]:
    """Bisect for the start of a long run, and say whether the chunk has a finite loss before it."""
    low, high, follows_finite = 0, first.start, False
    while low < high:
        middle = (low + high) // 2
        loss = next(_before(middle, chunk, lowered, _NEAR_LINES), None)
        if loss and not loss.is_finite:
            first, high = loss, min(middle, loss.start)
        else:
            low, follows_finite = middle + 1, follows_finite or loss is not None
    return first, follows_finite


def _before(end: int, chunk: bytes, lowered: bytes, lines: int) -> Iterator[_Loss]:
    """Yield the training losses, the latest first, in so many lines that mention a loss."""
    for start, text in islice(_mentions(end, chunk, lowered), lines):
        found = [(e.numbers, None if e.style.unit == "epoch" else e.step) for e in entries(text)]
        for numbers, step in found or [(numbers_in(text), None)]:
            if LOSS in numbers and not _SUMMARY.search(text):
                loss = float(numbers[LOSS].replace(",", ""))
                # transformers logs a loss that is NaN as 0.
                is_hidden = loss == 0 and numbers.get(GRAD_NORM, "").lower() == "nan"
                yield _Loss(start, text, step, math.isfinite(loss) and not is_hidden)


def _mentions(end: int, chunk: bytes, lowered: bytes) -> Iterator[tuple[int, str]]:
    while (at := lowered.rfind(b"loss", 0, end)) >= 0:
        end, stop = line_around(chunk, at, _REACH)
        yield end, chunk[end:stop].decode(errors="replace")
