"""transformers' Trainer prints each loss with its epoch but no step, which must be worked out."""

import json
import re
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from commsan.model.config import Setting
from commsan.model.curves import CLOCK, GRAD_NORM, LOSS, Bounds, Series
from commsan.readers.curves.formats import TRANSFORMERS, Metrics, Style
from commsan.readers.curves.series import SeriesBuilder, finest, precision_of
from commsan.readers.curves.timing import bar_seconds
from commsan.readers.source import Source, Unreadable

STATE_LIMIT_MIB = 128

_BAR = re.compile(r"(?:^|[^:] |\]:|\d: ) *\d+%\|[^|]*\| (\d{1,12})/\d+ \[")
_STATE = Style("trainer_state.json", averaged=True)


@dataclass(slots=True)
class _Row:
    epoch: str
    loss: str
    grad_norm: str | None
    location: int
    bar: int | None = None
    seconds: int | None = None  # on the bar
    resumed: bool = False


class TrainerLog:
    """Keeps the Trainer's entries until the end, when their steps can be worked out."""

    def __init__(self) -> None:
        self._rows: list[_Row] = []

    def add(self, entry: Metrics, location: int) -> bool:
        """Return whether the entry is new, rather than another node's copy."""
        row = _Row(entry.epoch or "0", entry.numbers[LOSS], entry.numbers.get(GRAD_NORM), location)
        rows, epoch = self._rows, float(row.epoch)
        index = bisect_left(rows, epoch, key=lambda row: float(row.epoch))
        # Rounded epochs repeat. So can a loss, but hardly together with its gradient's norm.
        for known in (rows[index : index + 1] + rows[-1:]) if row.grad_norm != "nan" else ():
            if (known.epoch, known.loss, known.grad_norm) == (row.epoch, row.loss, row.grad_norm):
                return False
        if rows and epoch < float(rows[-1].epoch):
            del rows[index:]
            row.resumed = True
        rows.append(row)
        return True

    def take_bar(self, line: str) -> bool:
        """tqdm draws its bar again after each loss, and then shows the very step."""
        if found := _BAR.search(line):
            self._rows[-1].bar, self._rows[-1].seconds = int(found[1]), bar_seconds(line)
        return bool(found)

    def finish(self, arguments: dict[str, Setting], resumed_from: int | None) -> list[Series]:
        """Raises `Unreadable` where the log does not show how far the run had come."""
        if not self._rows:
            return []
        style, steps = TRANSFORMERS, self._steps_by_bars()
        clock = SeriesBuilder(CLOCK, style)
        for row, step in zip(self._rows, steps, strict=False):
            if row.seconds is not None:
                clock.put(0, step, row.seconds, row.location, None)
        if not steps:
            printed = arguments.get("logging_steps", Setting(None)).value or ""
            interval = int(float(printed)) if re.fullmatch(r"[1-9]\d{0,8}(\.0)?", printed) else 0
            strategy = arguments.get("logging_strategy", Setting(None)).value or ""
            if "epoch" in strategy.lower() or not interval:
                style, interval = TRANSFORMERS._replace(unit="entry"), 1
            first = self._first_entry(interval, resumed_from if style.unit == "step" else None)
            steps = [(first + index) * interval for index in range(len(self._rows))]
            steps[0] = steps[0] or int(interval > 1)
        builders = {metric: SeriesBuilder(metric, style) for metric in (LOSS, GRAD_NORM)}
        for row, step in zip(self._rows, steps, strict=False):
            for metric, number in ((LOSS, row.loss), (GRAD_NORM, row.grad_norm)):
                if number:
                    if row.resumed:
                        builders[metric].restart()
                    builders[metric].add(0, step, number, row.location, None)
        pace = self._pace(steps)
        curves = [replace(builder.finish(), epochs_per_step=pace) for builder in builders.values()]
        return [*curves, clock.finish()]

    def _steps_by_bars(self) -> list[int]:
        """Trust the bars only if they are regular: a buffer can put stdout and stderr apart."""
        bars = [row.bar for row in self._rows]
        steps = [bar for bar in bars if bar is not None]
        if not steps or None in bars[:-1]:
            return []
        strides = Counter(later - earlier for earlier, later in pairwise(steps)) or {steps[0]: 1}
        stride = max(strides, key=strides.__getitem__)
        regular = min(strides) > 0 and all(step % stride == 0 for step in steps[1:-1])
        return steps if regular else []

    def _first_entry(self, interval: int, resumed_from: int | None) -> int:
        """Return how many intervals had passed when the first loss was logged."""
        pace = self._pace(list(range(len(self._rows))))
        epoch, error = float(self._rows[0].epoch), self._epoch_error(self._rows[0])
        if pace and epoch + error < 0.6 * pace.least:
            return 0  # logging_first_step
        if not pace or epoch - error < 1.5 * pace.most:
            return 1
        if resumed_from is not None:
            return resumed_from // interval + 1
        least, most = (epoch - error) / pace.most, (epoch + error) / max(pace.least, 1e-30)
        if most - least >= 1:
            raise Unreadable("begins in the middle of training, and does not show at which step")
        return round((least + most) / 2)

    def _pace(self, steps: list[int]) -> Bounds | None:
        """Return the least and the most epochs that one step can be, as epochs are rounded."""
        start = 1 if len(steps) > 2 else 0  # the first interval may be a short one
        first, last, span = self._rows[start], self._rows[len(steps) - 1], steps[-1] - steps[start]
        if span <= 0:
            return None
        epochs = float(last.epoch) - float(first.epoch)
        error = self._epoch_error(first) + self._epoch_error(last)
        return Bounds(max(epochs - error, 0) / span, (epochs + error) / span)

    def _epoch_error(self, row: _Row) -> float:
        precision = reduce(finest, (precision_of(row.epoch) for row in self._rows))
        epoch = float(row.epoch)
        return min(precision.resolution(epoch), 0.01) / 2 + epoch * 1e-9


def is_trainer_state(source: Source) -> bool:
    return source.head.lstrip().startswith(b"{") and b'"log_history":' in source.head


def state_entries(source: Source) -> list[Metrics]:
    """Read a checkpoint's trainer_state.json, which has the steps and every digit."""
    try:
        state = json.loads(source.read_whole(STATE_LIMIT_MIB))  # msgspec would refuse NaN
        logs = msgspec.convert(state["log_history"], list[_Logged])
    except (ValueError, KeyError, RecursionError, msgspec.ValidationError) as error:
        raise Unreadable(f"is no whole trainer_state.json ({error})") from error
    return [
        Metrics(_STATE, log.step, {metric: repr(value) for metric, value in log.metrics()})
        for log in logs
        if 0 <= log.step < 10**12
    ]


class _Logged(msgspec.Struct):
    step: int = -1
    loss: float | None = None
    grad_norm: float | None = None

    def metrics(self) -> list[tuple[str, float]]:
        both = ((LOSS, self.loss), (GRAD_NORM, self.grad_norm))
        return [(metric, value) for metric, value in both if value is not None]
