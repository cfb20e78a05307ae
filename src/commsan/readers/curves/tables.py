"""The rows of a tracker's export, from CSV, JSON or MLflow's own files."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from commsan.readers.curves.names import STEPS, meaning_of, normalised
from commsan.readers.encoding import decode, encoding_of, with_unix_newlines
from commsan.readers.source import HEAD_BYTES, Source, Unreadable

JSON_LIMIT_MIB = 128
MAX_LINE = 16 << 20

_TITLE_ROWS = 10  # the most that may stand above a header
_MISSING = frozenset(("", "-", "na", "n/a", "#n/a", "null", "none", "undefined"))
_MLFLOW_FILE = re.compile(r"(?:^|/)(?:([0-9a-f]{32})/)?metrics/(.+)")
_MLFLOW_LINE = re.compile(r"\d{13} \S+ \d+\b")


class Row(NamedTuple):
    """The cells that hold something, by their column's name. None is a row that is damaged."""

    line: int
    cells: dict[str, str] | None
    decimal_comma: bool = False


def table_rows(source: Source, loss: str | None) -> Iterator[Row] | None:
    """Return the rows, or None for a file that is no export. `loss` is the user's name for it."""
    head = with_unix_newlines(decode(source.head))
    name = re.sub(r"\.(gz|zst|bz2|xz)$", "", source.name)
    # A history with a thousand columns has a first row that is longer than the head.
    is_wide = "\n" not in head.strip() and len(source.head) >= HEAD_BYTES
    if re.match(r'\s*(\[\s*)?\{\s*"', head):
        if name.endswith("wandb-summary.json") or not (
            _is_json_export(head, loss) or (is_wide and name.endswith(".jsonl"))
        ):
            return None
        is_whole = re.match(r'\s*(\[|\{\s*\n|\{\s*"metrics"\s*:\s*\[)', head)
        return _json_document(source) if is_whole else _json_lines(source)
    if _MLFLOW_LINE.match(head) and (found := _MLFLOW_FILE.search(name)):
        return _mlflow_lines(source, found[1] or "", found[2])
    lines, is_named = head.split("\n"), name.lower().endswith((".csv", ".tsv"))
    for above, line in enumerate(lines[:_TITLE_ROWS]):
        for delimiter in ",;\t|":
            if delimiter in line and _is_header(next(_reader([line], delimiter)), loss):
                # A log may list its metrics' names in one line.
                below = islice(_reader(filter(None, lines[above + 1 :]), delimiter), 3)
                if is_named or any(row[1:] and any(map(str.isdigit, row)) for row in below):
                    return _csv(source, above, delimiter)
    return _csv(source, 0, ",") if is_wide and is_named else None


def _is_json_export(head: str, loss: str | None) -> bool:
    """A script's own JSON lines are left to the reader of logs, which knows ranks and epochs."""
    keys = set(re.findall(r'"([^"\\]{1,200})"\s*:', head))
    if any(key == "_step" or key.endswith("/global_step") for key in keys):
        return True
    is_long = "value" in keys and not keys.isdisjoint(("key", "metric", "tag"))
    is_list = head.lstrip().startswith("[")
    return not keys.isdisjoint(STEPS) and (is_long or is_list or loss in keys)


def _is_header(cells: list[str], loss: str | None) -> bool:
    names = {normalised(cell) for cell in cells}
    if any(cell.endswith("__MIN") for cell in cells):
        return True
    has_metric = any(meaning_of(cell.rpartition(" - ")[2], loss) for cell in cells)
    has_other_loss = any("loss" in name for name in names)
    return not names.isdisjoint(STEPS) and (has_metric or has_other_loss or "value" in names)


def _lines(source: Source) -> Iterator[str]:
    text = io.TextIOWrapper(source.stream, encoding_of(source.head), errors="replace")
    try:
        yield from iter(partial(text.readline, MAX_LINE), "")
    finally:
        if not text.closed:
            text.detach()  # the stream is not ours to close


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    clean = (line.replace("\0", "") for line in lines)
    return csv.reader(clean, delimiter=delimiter, skipinitialspace=True)


def _csv(source: Source, above: int, delimiter: str) -> Iterator[Row]:
    last_line = ""

    def lines() -> Iterator[str]:
        nonlocal last_line
        for last_line in islice(_lines(source), above, None):  # noqa: UP028
            yield last_line

    reader = _reader(lines(), delimiter)
    try:
        header = _distinct([name.strip() for name in next(reader, [])])
        longest = 0  # of the cells in the last column
        for cells in reader:
            cells, number = [cell.strip() for cell in cells], above + reader.line_num
            if cells == header:  # files were joined
                continue
            # A killed job's last row may end in the middle of a number.
            is_closed = last_line.endswith('"') and last_line.count('"') % 2 == 0
            if not (last_line.endswith("\n") or is_closed) and (
                len(cells) < len(header) or len(cells[-1]) < longest
            ):
                cells = cells[:-1]
            elif len(cells) == len(header):
                longest = max(longest, len(cells[-1]))
            pairs = zip(header, cells, strict=False)
            named = {name: cell for name, cell in pairs if cell.lower() not in _MISSING}
            yield Row(number, None if any(cells[len(header) :]) else named, delimiter != ",")
    except csv.Error as error:
        raise Unreadable(f"is not CSV from line {above + reader.line_num} on ({error})") from error


def _distinct(header: list[str]) -> list[str]:
    """Two of W&B's runs may have one name. The second then becomes "name:2"."""
    seen: dict[str, int] = {}
    names = []
    for name in header:
        seen[name] = seen.get(name, 0) + 1
        run, separator, metric = name.rpartition(" - ")
        names.append(name if seen[name] == 1 else f"{run}:{seen[name]}{separator}{metric}")
    return names


def _cells(record: object) -> dict[str, str] | None:
    if not isinstance(record, dict):
        return None
    return {key: str(value) for key, value in record.items() if type(value) in (int, float, str)}


def _json_lines(source: Source) -> Iterator[Row]:
    for number, line in enumerate(_lines(source), 1):
        try:
            record = json.loads(line) if line.strip() else {}  # msgspec would refuse NaN
        except (ValueError, RecursionError):
            record = None
        yield Row(number, _cells(record))


def _json_document(source: Source) -> Iterator[Row]:
    """Read a list of records, or the answer of MLflow's `metrics/get-history`."""
    try:
        document = json.loads(decode(source.read_whole(JSON_LIMIT_MIB)))
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"is not valid JSON ({error})") from error
    records = document.get("metrics") if isinstance(document, dict) else document
    for record in records if isinstance(records, list) else ():
        yield Row(0, _cells(record))


def _mlflow_lines(source: Source, run: str, key: str) -> Iterator[Row]:
    """Read a file of mlruns/, which is named after its metric."""
    for number, line in enumerate(_lines(source), 1):
        cells = dict(zip(("timestamp", "value", "step"), line.split(), strict=False))
        cells |= {"key": key, "run_id": run} if run else {"key": key}
        yield Row(number, cells if line.endswith("\n") else None)
