"""Leads from the lines of a restored log back to those of the file that the user has."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from commsan.model.finding import Evidence, Finding, Site
from commsan.model.words import listed

Cited = TypeVar("Cited", Evidence, Site)


@dataclass
class _Place:
    file: str
    stream: str
    untouched: int  # how many lines at the start kept their numbers
    numbers: "array[int]" = field(default_factory=lambda: array("Q"))


class Places:
    """Knows, by the name that a log was read under, where each of its lines stands."""

    def __init__(self) -> None:
        self._places: dict[str, _Place] = {}

    def add(self, name: str, file: str, stream: str, before: int, numbers: Sequence[int]) -> None:
        """Take the numbers of a log's next lines, which follow the `before` already read."""
        self._places.setdefault(name, _Place(file, stream, before)).numbers.extend(numbers)

    def file_of(self, name: str) -> str:
        return self._places[name].file if name in self._places else name

    def cite(self, finding: Finding) -> Finding:
        if not self._places:
            return finding
        places = [self._places.get(each.file) for each in finding.evidence[:1]]
        streams = [place.stream for place in places if place and place.stream]
        return replace(
            finding,
            evidence=tuple(map(self._moved, finding.evidence)),
            sites=tuple(map(self._moved, finding.sites)),
            context=(*finding.context, *([f"logged in {listed(streams)}"] if streams else [])),
        )

    def _moved(self, cited: Cited) -> Cited:
        if (place := self._places.get(cited.file)) is None:
            return cited
        index, line = cited.line - place.untouched - 1, cited.line
        if 0 <= index < len(place.numbers):
            line = place.untouched + place.numbers[index]
        return replace(cited, file=place.file, line=line)
