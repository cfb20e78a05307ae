"""A report as JSON."""

import re

import msgspec

from commsan.model.finding import Finding
from commsan.model.report import Report
from commsan.model.strings import map_strings
from commsan.model.summary import Summary

# A raw newline is never inside a string, so this matches only real arrays.
_NUMBERS = re.compile(r'\[\n[^"\[\]{}]*\]')
# JSON allows these unescaped, but a terminal would act on them.
_CONTROL = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def render_json(record: Report | Finding | Summary) -> str:
    try:
        encoded = msgspec.json.encode(record)
    except UnicodeEncodeError:  # a file name that is not UTF-8
        encoded = msgspec.json.encode(map_strings(record, _encodable))
    text = _NUMBERS.sub(_on_one_line, msgspec.json.format(encoded).decode())
    return _CONTROL.sub(lambda match: f"\\u{ord(match.group()):04x}", text)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _on_one_line(numbers: re.Match[str]) -> str:
    return f"[{' '.join(numbers.group()[1:-1].split())}]"
