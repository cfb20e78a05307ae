"""Sets of steps or ranks as a user writes them, such as "0-3,8" or "100-"."""

import re
from bisect import bisect_right
from collections.abc import Iterable

from commsan.model.errors import InputError
from commsan.model.words import listed

ENDLESS = 1 << 64  # the end of a range that has none
_PART = re.compile(r"\s*([0-9]{1,18})\s*(-\s*([0-9]{1,18})?\s*)?")


class Ranges:
    """Whole numbers, kept as pairs of first and last, since a range may hold billions."""

    def __init__(self, spans: Iterable[tuple[int, int]] = ()) -> None:
        self.spans: list[tuple[int, int]] = []
        for first, last in sorted(span for span in spans if span[0] <= span[1]):
            if self.spans and first <= self.spans[-1][1] + 1:
                first, before = self.spans.pop()
                last = max(last, before)
            self.spans.append((first, last))

    @classmethod
    def of(cls, numbers: Iterable[int]) -> "Ranges":
        return cls((number, number) for number in numbers)

    def __bool__(self) -> bool:
        return bool(self.spans)

    def __contains__(self, number: int) -> bool:
        at = bisect_right(self.spans, (number, ENDLESS))
        return at > 0 and number <= self.spans[at - 1][1]

    def __and__(self, other: "Ranges") -> "Ranges":
        return Ranges((max(a, c), min(b, d)) for a, b in self.spans for c, d in other.spans)

    def __sub__(self, other: "Ranges") -> "Ranges":
        firsts = [0, *(last + 1 for _, last in other.spans)]
        lasts = [*(first - 1 for first, _ in other.spans), ENDLESS]
        return self & Ranges(zip(firsts, lasts, strict=True))

    @property
    def first(self) -> int:
        return self.spans[0][0]

    @property
    def last(self) -> int:
        return self.spans[-1][1]

    def goes_past(self, number: int) -> bool:
        """Tell whether a greater number was written. "100-" names only 100."""
        first, last = self.spans[-1]
        return (first if last == ENDLESS else last) > number

    def named(self, noun: str) -> str:
        """Return "step 3" or "steps 3-5, 8"."""
        parts = (
            str(first) if first == last else f"{first}-{'' if last == ENDLESS else last}"
            for first, last in self.spans
        )
        return f"{noun}{'s' * (self.first != self.last)} {listed(parts, 8)}"


def parse_ranges(given: str | int | Iterable[int], what: str) -> Ranges:
    """`what` names the option in the error."""
    if isinstance(given, str):
        return Ranges(_span(part, what) for part in given.split(","))
    if isinstance(given, range) and given.step == 1:
        ranges = Ranges([(given.start, given.stop - 1)])
    else:
        ranges = Ranges.of([given] if isinstance(given, int) else given)
    if not ranges or ranges.first < 0:
        raise InputError(f"{what} needs at least one number, and none below 0")
    return ranges


def _span(part: str, what: str) -> tuple[int, int]:
    match = _PART.fullmatch(part)
    if not match:
        raise InputError(f"{what}: {part.strip()!r} is no number or range; write 7, 0-3,8 or 100-")
    first = int(match[1])
    last = int(match[3]) if match[3] else ENDLESS if match[2] else first
    if last < first:
        raise InputError(f"{what}: {part.strip()!r} ends before it begins")
    return first, last
