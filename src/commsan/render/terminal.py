"""Wraps, aligns and colours lines for a terminal, with a job's control characters escaped."""

import re
from collections.abc import Iterable, Sequence

from commsan.render.plain import printable

Span = tuple[str, str]  # text and the name of its style

NO_LABEL: Span = ("", "")
DEFAULT_WIDTH = 100
GUTTER = 11  # an indent, a label and a space

_STYLES = {
    "error": "1;31",
    "warning": "1;33",
    "note": "1;36",
    "good": "1;32",
    "strong": "1",
    "location": "36",
    "faint": "2",
}
# Each match is kept on one line, so that commands, settings and paths can be copied whole.
_WORD = re.compile(
    r" *\S*`[^`]+`\S*"  # a quoted command
    r"|(?:^|(?<=:) )(?:commsan|export|pip|torchrun) .{1,100}[^.]$"  # a command that ends the text
    r"| *(?:[A-Z][A-Z0-9_]+=\S* )+(?=[A-Z]\w+=)\S+"  # a run of variables
    r"| *\S+"
)


class TerminalPage:
    """Collects styled lines. `width` is the terminal's, or None for a pipe or a file."""

    def __init__(self, colour: bool, width: int | None) -> None:
        self.colour = colour
        self.is_terminal = width is not None
        self.width = min(max(width or DEFAULT_WIDTH, 40), 120)
        self.lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self.lines).rstrip("\n")

    def blank(self) -> None:
        if self.lines and self.lines[-1]:
            self.lines.append("")

    def line(self, *spans: Span) -> None:
        self.lines.append("".join(self._styled(*span) for span in spans).rstrip())

    def wrap(self, *spans: Span, first: Sequence[Span] = (), rest: Sequence[Span] = ()) -> None:
        """Fill lines with words. `first` opens the first line and `rest` each later one."""
        line, used, empty = list(first), _length(first), True
        for text, style in spans:
            for word in _WORD.findall(printable(text).rstrip()):
                if not empty and word.startswith(" ") and used + len(word) > self.width:
                    self.line(*line)
                    line, used, empty = list(rest), _length(rest), True
                word = word.lstrip() if empty else word
                last_text, last_style = ("", None) if empty else line[-1]
                if last_style == style:
                    line[-1] = (last_text + word, style)
                else:
                    line.append((word, style))
                used, empty = used + len(word), False
        self.line(*line)

    def item(self, label: Span, *spans: Span, bar: str = "", indent: int = 0) -> None:
        """Write text beside a label in the gutter, behind `bar` if it is a quotation."""
        name, style = label
        first = [(f"  {name}".ljust(GUTTER - 1), style), (" ", ""), (bar, "faint")]
        self.wrap(*spans, first=first, rest=[(" " * (GUTTER + indent), ""), (bar, "faint")])

    def items(self, label: Span, texts: Iterable[str]) -> None:
        """Write a list, with the label beside its first entry."""
        for index, text in enumerate(texts):
            self.item(NO_LABEL if index else label, (text, ""), indent=2)

    def _styled(self, text: str, style: str) -> str:
        text = printable(text)
        if not (self.colour and style and text.strip()):
            return text
        shown = text.strip(" ")
        return text.replace(shown, f"\x1b[{_STYLES[style]}m{shown}\x1b[0m", 1)


def aligned(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Pad each cell to its column's width and a gap. An empty column takes no space."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        [cell.ljust(width + 2 if width else 0) for cell, width in zip(row, widths, strict=True)]
        for row in cells
    ]


def _length(spans: Sequence[Span]) -> int:
    return sum(len(text) for text, _ in spans)
