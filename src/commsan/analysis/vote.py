"""The minority vote, by which the ranks that differ from the rest get the blame."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from commsan.analysis.grouping import grouped_by

Voter = TypeVar("Voter")


def parties_by(voters: Iterable[Voter], key: Callable[[Voter], Hashable]) -> list[list[Voter]]:
    """Group the voters that agree, the smallest party first. A key of None abstains."""
    alike = grouped_by(voters, key)
    alike.pop(None, None)
    return sorted(alike.values(), key=len)


def lead_of(parties: Sequence[Sequence[Voter]]) -> int:
    """Return by how many votes the largest party, which comes last, is ahead of the next."""
    return len(parties[-1]) - (len(parties[-2]) if len(parties) > 1 else 0) if parties else 0


def minority(parties: Sequence[Sequence[Voter]]) -> list[Voter]:
    """Return the voters outside the largest party, or all of them where it has no lead."""
    return [voter for party in (parties[:-1] if lead_of(parties) else parties) for voter in party]
