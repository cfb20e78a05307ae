"""Takes off what `grep`, `rg`, `cat -n`, `nl` and `less -N` put before each line."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from commsan.readers.logs.forms.rows import Remarks, Row, Sample, Step
from commsan.readers.logs.text import without_escapes

_LINES_JUDGED, _MOST_CONTEXT = 200, 50

_COUNTED = re.compile(rb"(?=[ \d]{5}\d)( *\d{1,9})(?:[\t ]|$)")
# A name that a host, a clock or a warning's source file cannot have.
_PATH = (
    rb"(?:[A-Za-z]:\\)?[^\s:\[(][^:\t]{0,300}?"
    rb"(?:\.(?:log|out|err|txt|OU|ER|[oe]\d+)(?:[.-]\d+)?(?:\.gz)?|std(?:out|err)|dmesg|syslog)"
    rb"|\(standard input\)|[\w.-]{0,99}(?:/[\w.=+-]{1,99}){0,30}/[\w=+-]{1,99}(?=[:-]\d+[:-])"
)
_NUMBERED = rb"(?P<path>)(?P<number>[1-9]\d{0,9})(?P<mark>[:-])"
_NAMED_AND_NUMBERED = rb"(?P<path>%s)(?P<mark>[:-])(?P<number>[1-9]\d{0,9})(?P=mark)" % _PATH
_NAMED = rb"(?P<path>%s)(?P<mark>[:-])(?P<number>)" % _PATH
_HEADING = rb"(?:%s)$" % _PATH
# All of those have this, and it spares most logs their compiling and matching.
_ANY_FORM = re.compile(rb"[1-9]\d*[:-]|[^:\[]*(?:[./(]|std|dmesg|syslog)[^: ]*(?: input\))?[:-]")
_CLOCK_OR_DATE = re.compile(rb"\d\d?:\d\d(?::\d\d)?[ .,]|(?:\d{4}-)?\d\d-\d\d[ T]|\d{4}:\d\d:\d\d-")
_GREP_ITSELF = re.compile(rb"--$|$|grep: |Binary file .* matches$|.{0,200}[$#%>] (?:z?e?grep|rg) ")


def find_numbering(sample: Sample) -> Step | None:
    lines = [line for line in sample.lines[:_LINES_JUDGED] if line.strip()]
    if _is_counted(lines):
        return _without_counts
    said = (text for line in lines if not _GREP_ITSELF.match(text := without_escapes(line[:999])))
    first = list(islice(said, 3))
    if sum(map(bool, map(_ANY_FORM.match, first))) >= max(1, len(first) - 1):
        first += said
        for form in map(re.compile, (_NAMED_AND_NUMBERED, _NAMED, _NUMBERED)):
            if any(map(form.match, first[:3])) and _is_grepped(first, form):
                return _Grep(form).strip
    return _without_separators if _has_separators(sample.raw) else None


def _is_counted(lines: Sequence[bytes]) -> bool:
    if not lines or not (_COUNTED.match(lines[-1]) and _COUNTED.match(lines[len(lines) // 2])):
        return False
    numbers = [int(found[1]) for line in lines if (found := _COUNTED.match(line))]
    tabbed = b"\t" in lines[-1][:10]
    steps = {second - first for first, second in pairwise(numbers)}
    rising = min(steps, default=1) > 0 or max(steps) < 0
    return len(numbers) >= len(lines) - 1 and (rising if tabbed else steps == {1})


def _without_counts(rows: Iterator[Row], remarks: Remarks) -> Iterator[Row]:
    last = 0
    for row in rows:
        if found := _COUNTED.match(row.text):
            number = int(found[1])
            if last and abs(number - last) > 1 and number != 1:
                _note_filter(remarks)
            last = number
            row = Row(row.number, row.text[found.end() :], row.stream)
        yield row


def _is_grepped(lines: Sequence[bytes], form: re.Pattern[bytes]) -> bool:
    if form.pattern == _NUMBERED and all(map(_CLOCK_OR_DATE.match, lines)):
        return False
    matches: list[re.Match[bytes]] = []
    rises, strays = [], 0
    last = None
    for line in lines:
        if found := form.match(line):
            matches.append(found)
            if last and last["path"] == found["path"] and found["number"]:
                rises.append(int(found["number"]) - int(last["number"]))
        else:
            strays += not re.match(_HEADING, line)
        last = found
    # srun's labels are followed by a space, and so is a name that a program complains about.
    tight = any(found.string[found.end() :][:1] not in (b" ", b"") for found in matches)
    marked = any(found["mark"] == b":" for found in matches)
    in_order = all(rise > 0 for rise in rises) or (len(rises) > 2 and max(rises) < 0)
    is_long_listing = not strays and len(rises) > _MOST_CONTEXT and lines[0].startswith(b"1:")
    spaced_labels = not (tight or is_long_listing or form.pattern == _NAMED_AND_NUMBERED)
    return marked and in_order and not spaced_labels and strays <= min(2, len(lines) // 4)


class _Grep:
    """Splits grep's output into the files that it came from."""

    def __init__(self, form: re.Pattern[bytes]) -> None:
        self._form = form

    def strip(self, rows: Iterator[Row], remarks: Remarks) -> Iterator[Row]:
        heading = b""
        last: dict[bytes, int] = {}
        for row in rows:
            text = without_escapes(row.text)
            if found := self._form.match(text):
                path, number = found["path"] or heading, int(found["number"] or -1)
                if number != last.get(path, 0) + 1:
                    _note_filter(remarks)
                last[path] = number
                yield Row(row.number, text[found.end() :], path.decode(errors="replace"))
            elif re.match(_HEADING, text):
                heading = text
            elif not _GREP_ITSELF.match(text):
                yield row


def _has_separators(text: bytes) -> bool:
    """With -A, -B or -C and no numbers, only the `--` between short groups gives grep away."""
    groups = text.split(b"\n--\n")
    if len(groups) < 2:
        return False
    sizes = [group.strip().count(b"\n") + 1 for group in groups]
    return min(sizes[:-1]) > 1 and sorted(sizes)[len(sizes) // 2] <= _MOST_CONTEXT


def _without_separators(rows: Iterator[Row], remarks: Remarks) -> Iterator[Row]:
    _note_filter(remarks)
    return (row for row in rows if row.text != b"--")


def _note_filter(remarks: Remarks) -> None:
    remarks.filtered = True
    summary = "was filtered, as by grep, so the first error or a recovery may be missing"
    remarks.gaps[summary] = "Pass the whole log."
