"""Reads a frame of a Python stack, as a traceback, faulthandler or rich prints it."""

import re
from typing import NamedTuple

from commsan.model.frames import Frame

# A traceback has a comma before "in" and faulthandler has none. faulthandler prints "???" for a
# line that it does not know.
_PYTHON = re.compile(
    r'File "(?P<file>[^"]{1,1000})", line (?:(?P<line>\d{1,9})|\?\?\?)'
    r"(?:(?P<comma>,)? in (?P<function><[\w ]{1,200} \w+>|\S+))?"
)
_RICH = re.compile(r"[│|] (?P<file>\S+\.py):(?P<line>\d{1,9}) in (?P<function>\S+)")


class PrintedFrame(NamedTuple):
    """A frame, and how it stood in the text."""

    frame: Frame  # its line is 0 where that is unknown
    column: int  # where it starts, as another process's output may stand before it
    in_traceback: bool  # it has the form that only a traceback uses


def find_frame(text: str) -> PrintedFrame | None:
    """Return the first frame on a line of text."""
    if not (found := _PYTHON.search(text) or _RICH.match(text)):
        return None
    frame = Frame(found["file"], int(found["line"] or 0), found["function"] or "")
    return PrintedFrame(frame, found.start(), found.re is _PYTHON and bool(found["comma"]))
