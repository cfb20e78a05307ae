"""Finds the steps and the metrics in the rows of an export from W&B, MLflow or a CSV logger.

A wide table has a column for each metric. A long one has a metric's name and value in each row.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime

from commsan.readers.curves.names import PLAIN_STEPS, STEPS, meaning_of, normalised
from commsan.readers.curves.scalars import RunNames, Scalars, Tracked
from commsan.readers.curves.series import finest, precision_of
from commsan.readers.curves.tables import Row
from commsan.readers.source import Unreadable

_TIMES = ("_timestamp", "timestamp", "wall_time")
_KEYS = ("key", "metric", "metric_name", "tag", "name")
_RUNS = ("run", "run_name", "run_id", "run_uuid")
_NOT_METRICS = frozenset((*STEPS, *_TIMES, *_KEYS, *_RUNS, "", "rank", "_runtime")) - {"epoch"}
_TAG_IN_FILE_NAME = re.compile(r"-tag-([^/]+)\.csv$")  # TensorBoard's download button
_NUMBER = re.compile(
    r"(?i)[-+]?((\d{1,40}\.?\d{0,400}|\.\d{1,400})(e[-+]?\d{1,3})?|nan|inf(inity)?)"
)
_EVALUATION = re.compile(r"(eval|val|validation|test)[_/]")
_MILLISECONDS = 1e11  # as seconds since 1970, this is thousands of years away


class ExportReader:
    """Reads one file's rows into `tracked`."""

    def __init__(self, name: str, file: int, tracked: Tracked) -> None:
        """`file` is the location of the file's start."""
        self._name, self._file, self._tracked = name, file, tracked
        self._step_columns: dict[tuple[str, RunNames], str] = {}
        self._epoch = 0
        self._padding: set[str] | None = None

    def read(self, rows: Iterable[Row]) -> None:
        """Raises `Unreadable` after the last row, if some could not be read."""
        faults, first = 0, ""
        for row in rows:
            try:
                self._read_row(row)
            except ValueError as fault:
                faults += 1
                first = first or f"{f'line {row.line}' if row.line else 'a row'} {fault}"
        if faults:
            more = f", as were {faults - 1:,} more" if faults > 1 else ""
            raise Unreadable(f"could not be read in full: {first}, and was left out{more}")

    def _read_row(self, row: Row) -> None:
        if row.cells is None:
            raise ValueError("is not a whole row")
        cells = {normalised(column): cell for column, cell in row.cells.items()}
        rank = int(cells["rank"]) if re.fullmatch("[0-9]{1,7}", cells.get("rank", "")) else None
        for column, name, run in self._metrics(row.cells, cells):
            if not (scalars := self._tracked.scalars(self._name, name, run, rank)):
                continue
            number = _number(row.cells[column], row.decimal_comma)
            value = float(number)
            least, most = (row.cells.get(column + end) for end in ("__MIN", "__MAX"))
            if column == name and self._is_padding(value, row.cells):
                continue
            if math.isfinite(value):
                scalars.precision = finest(scalars.precision, precision_of(number))
            epoch, step = self._position(cells, scalars, row.decimal_comma)
            if least and most and least != most:
                scalars.means.add(len(scalars.values))
            scalars.add(epoch, step, value, _time(cells), self._file + row.line)

    def _metrics(
        self, columns: dict[str, str], cells: dict[str, str]
    ) -> Iterator[tuple[str, str, RunNames]]:
        """Yield each column that may hold a metric, with the metric's name and its run's."""
        run = tuple(cells[column] for column in _RUNS if column in cells)
        key = next((cells[column] for column in _KEYS if column in cells), None)
        for column in columns:
            plain = normalised(column)
            if plain == "value":
                named = _TAG_IN_FILE_NAME.search(self._name)
                yield column, key or (named[1] if named else column), run
            elif not column.endswith(("__MIN", "__MAX")) and plain not in _NOT_METRICS:
                own_run, _, name = column.rpartition(" - ")
                yield column, name, (own_run,) if own_run else run

    def _position(
        self, cells: dict[str, str], scalars: Scalars, decimal_comma: bool
    ) -> tuple[int, int]:
        """Return the epoch and the step. A metric keeps to the column of its first row."""
        present = (column for column in STEPS if column in cells)
        column = self._step_columns.get((scalars.name, scalars.run)) or next(present, "")
        if column not in cells:
            raise ValueError(f"has a {scalars.name} but no step")
        self._step_columns[scalars.name, scalars.run] = column
        is_panel = any(name.endswith("__min") for name in cells) if column == "step" else False
        scalars.counts_calls = column == "_step" or is_panel
        if column == "epoch":
            scalars.unit = "epoch"
        elif column in PLAIN_STEPS and "epoch" in cells:  # steps may start again each epoch
            whole = re.match(r"[0-9]{1,6}(?![0-9eE])(?![.,]\d*[eE])", cells["epoch"])
            self._epoch = int(whole[0]) if whole else self._epoch
        epoch = self._epoch if column in PLAIN_STEPS else 0
        return epoch, _step(cells[column], decimal_comma)

    def _is_padding(self, value: float, cells: dict[str, str]) -> bool:
        """A data frame has NaN for what a row lacks, such as the loss in an evaluation's row.

        Such a row has a value in a column that is NaN in the rows of training.
        """
        empty = {
            column
            for column, cell in cells.items()
            if cell in ("nan", "NaN") and not meaning_of(column, self._tracked.loss)
        }
        if not math.isnan(value):
            self._padding = empty if self._padding is None else self._padding | empty
            return False
        if self._padding is None:
            return any(_EVALUATION.match(column) for column in cells.keys() - empty)
        return any(column in cells and column not in empty for column in self._padding)


def _number(cell: str, decimal_comma: bool) -> str:
    if "," in cell:
        if re.fullmatch(r"-?\d{1,3}(,\d{3})+\.\d+", cell):
            return cell.replace(",", "")
        if not decimal_comma and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
            raise ValueError(f"has {cell!r}, whose comma may mark thousands or decimals")
    number = cell.replace(",", ".")
    if not (number.isascii() and _NUMBER.fullmatch(number)):
        raise ValueError(f"has {cell[:40]!r} for a number")
    return number


def _step(cell: str, decimal_comma: bool) -> int:
    separators = r"[.'\s]" if decimal_comma else r"[,'\s]"
    if re.fullmatch(rf"[1-9]\d{{0,2}}({separators}\d{{3}}){{1,3}}", cell):
        return int(re.sub(r"\D", "", cell))
    with suppress(ValueError):
        step = float(_number(cell, decimal_comma))
        if step.is_integer() and step >= 0:
            return int(step)
    raise ValueError(f"has {cell[:40]!r} for a step")


def _time(cells: dict[str, str]) -> float:
    """Return the seconds since 1970, or NaN."""
    cell = next((cells[column] for column in _TIMES if column in cells), "nan")
    with suppress(ValueError):
        time = float(cell.replace(",", "."))
        return time / 1000 if time > _MILLISECONDS else time
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(cell.replace("Z", "+00:00")).timestamp()
    return math.nan
