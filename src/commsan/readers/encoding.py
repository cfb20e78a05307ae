"""Bytes to text, for every reader. Windows PowerShell saves redirected output as UTF-16."""

import codecs
import re

from commsan.readers.source import HEAD_BYTES

_MARKS = {
    "utf-8-sig": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_UNMARKED_UTF_32 = re.compile(rb"(?:\0{3})?(?:[\t-~]\0{3}){4}")


def encoding_of(data: bytes) -> str:
    """Return which of UTF-8, UTF-16 and UTF-32 some text is in, from its first bytes.

    charset-normalizer rejects text that stops in the middle of a character, as a killed job's log
    or the head of any file may. `json.detect_encoding` takes many binary files for UTF-16.
    """
    for encoding, marks in _MARKS.items():
        if data.startswith(marks):
            return encoding
    if _UNMARKED_UTF_32.match(data):
        return "utf-32-le" if data[0] else "utf-32-be"
    # In UTF-16 with no mark, every other byte of English text is NUL.
    head = data[:HEAD_BYTES]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 3 and min(even, odd) < len(head) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def decode(data: bytes) -> str:
    """Return the text without its byte-order mark, and with invalid bytes replaced."""
    return data.decode(encoding_of(data), errors="replace")


def with_unix_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
