"""Reads what log services export, as JSON or as a table, into lines in the order written."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice

from commsan.readers.logs.forms.listings import find_listing, listed_records
from commsan.readers.logs.forms.order import Record, is_in_order, oldest_first
from commsan.readers.logs.forms.rows import HEAD_BYTES, Remarks, Row, Step, rows_of
from commsan.readers.logs.forms.tables import Cells, Table, find_table
from commsan.readers.logs.records import Entry, entry_of, json_object, role_of
from commsan.readers.logs.times import seconds_of_field

_RECORDS_JUDGED, _MOST_STRAYS = 20, 2
_JSON = re.compile(rb'\s*(?:\[\s*){0,2}\{\s*"')
_NO_JSON = re.compile(rb'\n *(?:[^\s\d"{}\[\],tfn-]|\[[^\s{\[\]"]|\d+[:-])[^\n]*')
_FAILURE = re.compile(rb"Traceback \(most|Error: |NCCL WARN|exitcode")


def find_export(text: bytes) -> Step | None:
    """`text` is the start of the file, as much as is at hand."""
    head = text[:HEAD_BYTES]
    if _JSON.match(head):
        return _find_json(text, head)
    if form := find_listing(head):
        return partial(_from_listing, form)
    if head.startswith(b"---\ninsertId: "):
        return partial(_as_plain_text, "is in YAML", "Export it again with --format=json.")
    if (table := find_table(head[:8192])) is None:
        return None
    if table.has_messages:
        return partial(_from_table, table)
    return _without_messages if _FAILURE.search(text) else None


def _find_json(text: bytes, head: bytes) -> Step | None:
    first = json_object(text[: text.find(b"\n")]) if b"\n" in text.rstrip() else {}
    if first and not any(isinstance(first.get(key), list) for key in ("events", "data", "results")):
        # Records in order and from one stream need no more than `cleaner` does, which is faster.
        lines = text[: 4 * HEAD_BYTES].split(b"\n")
        records = list(_json_lines(Row(0, line) for line in lines))
        named = any(row.stream for record in records for row in record.rows)
        return _from_json_lines if named or not is_in_order(iter(records)) else None
    strays = [found[0] for found in islice(_NO_JSON.finditer(text), _MOST_STRAYS + 1)]
    if len(strays) > _MOST_STRAYS or any(map(_FAILURE.search, strays)):
        return None  # a log that merely starts with some JSON
    from commsan.readers.logs.forms.documents import Document

    found = list(islice(Document(rows_of([text]), Remarks()), _RECORDS_JUDGED))
    entries = [entry for each in found if (entry := entry_of(each.record))]
    if any(entry.time is not None or entry.prefix or entry.stream for entry in entries):
        return _from_document
    if not found and b'"values"' in head and b'"stream"' in head:  # one long record of Loki's
        return _from_document
    keys = {key for each in found for key in each.record}
    if len(found) > 1 and entries and keys & {"message", "@message", "log", "textPayload", "_raw"}:
        return _from_document
    timed = len(found) > 1 and "time" in map(role_of, keys)
    return _without_messages if timed and _FAILURE.search(text) else None


def _from_table(table: Table, rows: Iterator[Row], remarks: Remarks) -> Iterator[Row]:
    return _from_cells(table.read(rows, remarks), remarks)


def _from_listing(form: re.Pattern[str], rows: Iterator[Row], remarks: Remarks) -> Iterator[Row]:
    return _from_cells(listed_records(form, rows), remarks)


def _from_cells(table: Iterator[Cells], remarks: Remarks) -> Iterator[Row]:
    records = (
        _record(entry, cells.line, cells.last_line)
        for cells in table
        if (entry := entry_of(cells.record, in_table=True)) and entry.text
    )
    return oldest_first(records, remarks)


def _from_document(rows: Iterator[Row], remarks: Remarks) -> Iterator[Row]:
    from commsan.readers.logs.forms.documents import Document, line_of

    records = (
        _record(entry, line_of(found, entry.text))
        for found in Document(rows, remarks)
        if (entry := entry_of(found.record))
    )
    return oldest_first(records, remarks)


def _from_json_lines(rows: Iterator[Row], remarks: Remarks) -> Iterator[Row]:
    return oldest_first(_json_lines(rows), remarks)


def _json_lines(rows: Iterator[Row]) -> Iterator[Record]:
    for row in rows:
        entry = entry_of(json_object(row.text))
        yield _record(entry, row.number) if entry else Record(None, (row,))


def _record(entry: Entry, line: int, last_line: int = 0) -> Record:
    """In a table, the newlines of a message are newlines of the file, up to `last_line`."""
    rows = [
        Row(min(line + index, last_line or line), text.encode(errors="replace"), entry.stream)
        for index, text in enumerate(entry.lines())
    ]
    return Record(seconds_of_field(entry.time), rows, entry.writer)


def _as_plain_text(fault: str, remedy: str, rows: Iterator[Row], remarks: Remarks) -> Iterator[Row]:
    remarks.gaps[f"{fault}, so it was read as plain text"] = remedy
    remarks.filtered = remarks.ordered = True
    return rows


_without_messages = partial(
    _as_plain_text,
    "looks like an export with no field for the message",
    "Name the field that holds the log's lines `message`.",
)
