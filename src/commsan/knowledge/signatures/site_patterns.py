"""A site's regular expressions, which nobody has checked for catastrophic backtracking.

They are written for Python's `re`, and searched with the `regex` library, which has a timeout.
"""

import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import regex

# The standard library has no public way to look inside a pattern.
if sys.version_info >= (3, 11):
    from re import _parser as parser  # type: ignore[attr-defined]
else:
    import sre_parse as parser

# One search may take this much processor time, and all of a pattern's searches together this
# much plus a little for each.
MAX_SEARCH_S = 0.5
_PER_SEARCH_S = 0.0002
_MAX_TIMEOUTS = 100
# `regex` writes out each repetition that must occur, so (a{999}){999} takes 300 MB to compile.
_MAX_SIZE = 20_000


class TimedPattern:
    """A pattern with an allowance of time. A search that exceeds it finds nothing."""

    def __init__(self, pattern: str) -> None:
        """Raises `ValueError` with the reason why the pattern cannot be used."""
        try:
            self.groups = tuple(re.compile(pattern).groupindex)
            if _size(parser.parse(pattern)) > _MAX_SIZE:
                raise ValueError("repeats more than any line could hold")
            self._compiled = regex.compile(pattern)
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        self.timeouts = 0
        self._allowance_s = MAX_SEARCH_S

    def search(self, text: str) -> dict[str, str | None] | None:
        """Return the named groups of the first match."""
        if self.timeouts >= _MAX_TIMEOUTS:
            self.timeouts += 1
            return None
        allowed_s = min(MAX_SEARCH_S, max(0, self._allowance_s) + _PER_SEARCH_S)
        start = time.thread_time()
        try:
            # Free of the GIL, since under `commsan run` another thread relays the job's output.
            found = self._compiled.search(text, timeout=allowed_s, concurrent=True)
        except (TimeoutError, MemoryError):
            self.timeouts += 1
            found = None
        self._allowance_s = allowed_s - (time.thread_time() - start)
        return found.groupdict() if found else None


def required_literals(pattern: str) -> list[str]:
    """Return strings of which every match holds one, or none if that cannot be told."""
    parsed = parser.parse(pattern)
    return [] if parsed.state.flags & re.IGNORECASE else _best_literals(parsed)


def _best_literals(items: Any) -> list[str]:
    """The longer the shortest of them, the fewer lines need the pattern."""
    return max(_literal_choices(items), key=lambda choice: min(map(len, choice), default=0))


def _literal_choices(items: Any) -> Iterator[list[str]]:
    run = ""
    for kind, value in items:
        if kind is parser.LITERAL:
            run += chr(value)
            continue
        yield [run] if run else []
        run = ""
        if kind is parser.SUBPATTERN:
            _, flags, _, inner = value
            yield [] if flags & re.IGNORECASE else _best_literals(inner)
        elif kind is parser.BRANCH:
            branches = [_best_literals(branch) for branch in value[1]]
            yield [literal for branch in branches for literal in branch] if all(branches) else []
    yield [run] if run else []


def _size(node: Any) -> int:
    """Return an upper bound on the nodes of a parsed pattern, with its repetitions written out."""
    if not isinstance(node, parser.SubPattern | tuple | list):
        return 0
    if isinstance(node, tuple) and str(node[0]).endswith("_REPEAT"):
        _, (least, _, inner) = node
        return int(least + 1) * _size(inner)
    return 1 + sum(map(_size, node))
