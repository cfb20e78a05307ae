"""Reads the rows of an export in CSV, whichever of the usual separators it has."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from commsan.readers.logs.forms.rows import Remarks, Row
from commsan.readers.logs.records import is_vague, role_of

MAX_CELL_BYTES = 16 << 20
_TITLE_LINES = 6
_COLUMN = re.compile(r"[\w@./\[\]() -]{0,120}")
_RETURN = "\ue000"  # stands in for a progress bar's \r, which `csv` takes for the end of a row


class Cells(NamedTuple):
    """A row, with the line that its message starts on."""

    record: Mapping[str, object]
    line: int
    last_line: int


class Table(NamedTuple):
    """The header of a table."""

    columns: Sequence[str]
    separator: str
    lines: int  # up to the header's own

    @property
    def has_messages(self) -> bool:
        return "message" in map(role_of, self.columns)

    def read(self, rows: Iterator[Row], remarks: Remarks) -> Iterator[Cells]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_BYTES))
        numbers: list[int] = []

        def lines() -> Iterator[str]:
            for row in islice(rows, self.lines, None):
                numbers.append(row.number)
                text = row.text.decode(errors="replace").rstrip("\r")
                yield text.replace("\0", "").replace("\r", _RETURN) + "\n"

        places = [at for at, name in enumerate(self.columns) if role_of(name) == "message"]
        last = len(self.columns) - 1
        try:
            for cells in csv.reader(lines(), delimiter=self.separator):
                if last in places:  # a message with a separator in it, and no quotes
                    cells[last:] = [self.separator.join(cells[last:])] * (len(cells) > last)
                above = sum(cell.count("\n") for cell in cells[: places[0]])
                first, end = numbers[min(above, len(numbers) - 1)], numbers[-1]
                numbers.clear()
                if any(cells) and cells != self.columns:  # pages joined end to end repeat it
                    texts = (cell.replace(_RETURN, "\r") for cell in cells)
                    yield Cells(dict(zip(self.columns, texts, strict=False)), first, end)
        except csv.Error as error:
            remarks.gaps[f"is not valid CSV from line {numbers[0]:,} on ({error})"] = ""
            remarks.filtered = True


def find_table(head: bytes) -> Table | None:
    """Return the header of a table of timed records, which may come after a title."""
    for index, line in enumerate(head.split(b"\n", _TITLE_LINES)[:_TITLE_LINES]):
        for separator in ",;\t":
            if separator.encode() not in line and (index or len(line) > 20):
                continue
            with suppress(csv.Error):
                text = line.decode(errors="replace")
                columns = next(csv.reader([text], delimiter=separator), [])
                if all(map(_COLUMN.fullmatch, columns)) and _is_header(columns):
                    return Table(columns, separator, index + 1)
    return None


def _is_header(columns: Sequence[str]) -> bool:
    roles = {role_of(name) for name in columns}
    if "time" in roles and len(columns) > 1:
        return True
    named = any(role_of(name) == "message" and not is_vague(name) for name in columns)
    return named and (len(columns) == 1 or len(roles - {None}) > 1)
