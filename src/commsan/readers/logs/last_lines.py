"""What each process printed last, which is all that a log shows of a rank that fell silent."""

from commsan.model.finding import Evidence
from commsan.model.logs import LineOrigin
from commsan.readers.logs.prefixes import Prefixes

_FEWEST_LINES, _MOST_LINES, _LINES_FOR_EACH = 200, 4000, 4
_LONGEST, _PREFIXES = 300, 90


def last_lines(
    file: str, text: bytes, last_line: int, prefixes: Prefixes, processes: int
) -> dict[LineOrigin, Evidence]:
    """Return each process's last line among the last lines of a text."""
    count = min(_MOST_LINES, max(_FEWEST_LINES, _LINES_FOR_EACH * processes)) if processes else 3
    lines = text.rsplit(b"\n", count)[-count:]
    found = {}
    for number, whole in enumerate(lines, last_line + 1 - len(lines)):
        line = prefixes.peel(number, whole[:_PREFIXES].decode(errors="replace"))
        if line.body.strip():
            shown = whole.rstrip().rpartition(b"\r")[2][:_LONGEST].decode(errors="replace")
            found[line.origin] = Evidence(file=file, line=number, text=shown.strip())
    return found
