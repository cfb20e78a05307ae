"""Walks the records of a JSON export one at a time, so that its size does not matter."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from commsan.readers.logs.forms.rows import Remarks, Row

MAX_RECORD_BYTES = 64 << 20
_READ_AHEAD, _MOST_FAULTS = 64 << 10, 1000

# Under these keys, services keep their list of records.
_ENVELOPE = re.compile(
    r'"(events|results?|hits|data|logs|entries|records|rows|value|columns|fields)"\s*:\s*\['
    r"(?=\s*[{\[\]])"
)
_OWN_MESSAGE = re.compile(r'"@?(?:message|log|msg|textPayload|_raw|line)"\s*:\s*"')
_BETWEEN = re.compile(r"[\s,]*")
_WORDS = re.compile(r"[A-Za-z0-9][A-Za-z0-9 .:_-]{3,60}")
_DECODER = json.JSONDecoder(strict=False)


class Found(NamedTuple):
    """A record, and the JSON that it was read from."""

    record: Mapping[str, Any]
    line: int
    text: str


def line_of(found: Found, message: str) -> int:
    """Return the line that the message is on, in a record that is spread over several."""
    if "\n" not in found.text:
        return found.line
    words = max(_WORDS.findall(message[:300]), key=len, default="")
    return found.line + found.text.count("\n", 0, max(0, found.text.find(words)))


class Document:
    """An array, objects one after another, or either of them inside a service's answer."""

    def __init__(self, rows: Iterator[Row], remarks: Remarks) -> None:
        self._rows, self._remarks = rows, remarks
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text, self._position = "", 0
        self._line = self._last_row = self._faults = 0
        self._columns: list[str] = []

    def __iter__(self) -> Iterator[Found]:
        while self._faults < _MOST_FAULTS and self._next_character():
            if self._text[self._position] == "[":
                self._advance(self._position + 1)
                yield from self._elements()
            elif found := self._envelope():
                self._advance(found.end())
                if found[1] in ("columns", "fields"):
                    self._columns = [str(each.record.get("name")) for each in self._elements()]
                else:
                    yield from self._elements()
            elif self._text.startswith("{", self._position) and (whole := self._value()):
                yield from self._records(*whole)
            else:  # the rest of an answer, such as the token of its next page
                following = self._text.find("{", self._position + 1)
                self._advance(following if following > 0 else len(self._text))

    def _envelope(self) -> re.Match[str] | None:
        found = _ENVELOPE.search(self._text, self._position, self._position + _READ_AHEAD // 4)
        if found and not _OWN_MESSAGE.search(self._text, self._position, found.start()):
            return found
        return None

    def _elements(self) -> Iterator[Found]:
        while (character := self._next_character()) and character != "]":
            if not (whole := self._value()):
                return
            yield from self._records(*whole)
        self._advance(self._position + bool(character))

    def _records(self, value: Any, line: int, text: str) -> Iterator[Found]:
        if isinstance(value, list):
            if all(isinstance(cell, dict) and "field" in cell for cell in value):  # Logs Insights
                value = {str(cell["field"]): cell.get("value") for cell in value}
            else:
                value = dict(zip(self._columns, value, strict=False))
        if not isinstance(value, dict):
            return
        if not isinstance(pairs := value.get("values"), list) or "stream" not in value:
            yield Found(value, line, text)
            return
        position = 0
        for pair in pairs:  # Loki's, under the labels of their stream
            if isinstance(pair, list) and len(pair) > 1:
                at = max(position, text.find(f'"{pair[0]}"', position, position + _READ_AHEAD))
                line += text.count("\n", position, at)
                position = at + 1
                record = {"labels": value["stream"], "timestamp": pair[0], "line": pair[1]}
                yield Found(record, line, text[at : at + 400])

    def _value(self) -> tuple[Any, int, str] | None:
        """Return the next value with its line and its text, or None after noting damage."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except (ValueError, RecursionError) as error:
                size = len(self._text) - self._position
                # A string that is cut by the end of the text is reported where it starts.
                cut = getattr(error, "pos", 0) > len(self._text) - 8 or "Unterminated" in str(error)
                if cut and size < MAX_RECORD_BYTES and self._read(size):
                    continue
                self._skip_damage(cut, size)
                return None
            found = value, self._line, self._text[self._position : end]
            self._advance(end)
            return found

    def _skip_damage(self, cut: bool, size: int) -> None:
        fault = "is cut short" if cut else "is not valid JSON"
        if size >= MAX_RECORD_BYTES:
            fault = f"has a record of over {MAX_RECORD_BYTES >> 20} MiB, which is the limit,"
        self._faults += 1
        if self._faults == 1:
            self._remarks.gaps[f"{fault} at line {self._line:,}, so records are missing"] = ""
        self._remarks.filtered = True
        self._advance(len(self._text) if cut else self._position + 1)

    def _next_character(self) -> str:
        while True:
            ended = len(self._text) - self._position < _READ_AHEAD and not self._read(_READ_AHEAD)
            if between := _BETWEEN.match(self._text, self._position):
                self._advance(between.end())
            if ended or self._position < len(self._text):
                return self._text[self._position : self._position + 1]

    def _read(self, least: int) -> bool:
        parts: list[bytes] = []
        size = 0
        for row in self._rows:
            self._line = self._line or row.number
            parts += [b"\n" * (row.number - (self._last_row or row.number)), row.text]
            self._last_row = row.number
            size += len(row.text) + 1
            if size > 4 * least:
                break
        if parts:
            self._text = self._text[self._position :] + self._decoder.decode(b"".join(parts))
            self._position = 0
        return bool(parts)

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position
