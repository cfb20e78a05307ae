"""Reads the text that log services print: each line behind its time, and its stream or labels."""

import re
from collections.abc import Iterator

from commsan.readers.logs.forms.rows import Row
from commsan.readers.logs.forms.tables import Cells

_LINES_JUDGED = 20
_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d"
_FORMS = (
    # `aws logs tail` has milliseconds in six digits, which tells it from syslog's lines.
    rf"(?P<time>{_TIME}(?:\.\d\d\d000)?\+00:00) (?=\S*[/_-])(?P<logStreamName>\S*\w) "
    r"(?P<message>.*)",
    # `aws logs get-log-events --output text`, and `filter-log-events`.
    r"EVENTS\t(?:\d{20,}\t)?\d{13}\t(?:(?<=\d{7}\t\d{13}\t)(?P<logStreamName>\S+)\t)?"
    r"(?P<message>.*)\t(?P<time>\d{13})",
    # Loki's `logcli query`, and Grafana's download as text.
    rf"(?P<time>{_TIME}\S*) \{{(?P<labels>(?:\w+=\"[^\"]*\",? ?)*)\}} +(?P<message>.*)",
    rf"(?P<time>\d{{13,19}})\t{_TIME}\S*\t(?P<message>.*)",
)
_ANY_FORM = re.compile(rb"\d{4}-\d\d-\d\dT\S+ \S*[/_{-]|EVENTS\t|\d{13,19}\t")
_TITLE = re.compile(rb"Common labels: |Line limit: |Total bytes processed: |[bf]/\d{20}|\s*$")


def find_listing(head: bytes) -> re.Pattern[str] | None:
    lines = [line for line in head.split(b"\n", _LINES_JUDGED)[:-1] if not _TITLE.match(line)]
    if not lines or not _ANY_FORM.match(lines[0]):
        return None
    # The later lines of one record have no time.
    timed = [line.decode(errors="replace") for line in lines if re.match(rb"\d{4}|EVENTS", line)]
    forms = map(re.compile, _FORMS)
    return next((form for form in forms if all(map(form.fullmatch, timed))), None)


def listed_records(form: re.Pattern[str], rows: Iterator[Row]) -> Iterator[Cells]:
    record: dict[str, object] = {}
    lines: list[str] = []
    first = last = 0
    for row in rows:
        text = row.text.decode(errors="replace")
        found = form.fullmatch(text)
        if lines and (found or len(lines) >= 1000):
            yield Cells(record | {"message": "\n".join(lines)}, first, last)
            lines, first = [], row.number
        if found:
            record, text, first = dict(found.groupdict()), found["message"], row.number
            labels = str(record.get("labels", ""))
            record["labels"] = dict(re.findall(r'(\w+)="([^"]*)"', labels))
        if record:
            lines.append(text)
            last = row.number
    yield Cells(record | {"message": "\n".join(lines)}, first, last)
