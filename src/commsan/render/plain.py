"""Escapes and shortens untrusted text, and writes to streams of any encoding."""

import os
import re
from typing import TextIO

_CONTROL = re.compile(
    "[\x00-\x08\x0a-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Return one line in which nothing can move the cursor or reorder what follows."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text).replace("\t", " ")


def clip(text: str, limit: int) -> str:
    """Shorten text from the middle, since a log line often ends with what matters."""
    if len(text) <= limit:
        return text
    end = (limit - 5) // 3
    head, tail = (
        re.sub(r"\s+\S{0,12}$", "", text[: limit - 5 - end]),
        re.sub(r"^\S{0,12}\s+", "", text[-end:]),
    )
    return f"{head} ... {tail}"


def wants_colour(stream: TextIO | None) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return terminal_width(stream) is not None


def terminal_width(stream: TextIO | None) -> int | None:
    """Return the columns of the terminal behind a stream, or None where there is none."""
    try:
        if stream is None or not stream.isatty():
            return None
        return os.get_terminal_size(stream.fileno()).columns or 80
    except (OSError, ValueError):
        return None


def write_line(text: str, stream: TextIO | None, encoding: str | None = None) -> bool:
    """Write a line, escaping what the encoding lacks. Return False where nobody reads any more."""
    if stream is None:  # started with the descriptor closed
        return False
    try:
        stream.flush()
        if hasattr(stream, "buffer"):
            stream.buffer.write(f"{text}\n".encode(encoding or stream.encoding, "backslashreplace"))
        else:
            stream.write(f"{text}\n")
        stream.flush()
    except BrokenPipeError:
        # Python flushes again at exit, and would then complain and change the exit status.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        return False
    return True
