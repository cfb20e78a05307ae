"""Compares the digests that ranks publish of their copies."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.analysis.vote import lead_of, minority, parties_by
from commsan.model.replicas import CopyMarks, Mark


class Compared(NamedTuple):
    """The outcome for one set of copies."""

    key: str
    group: str
    kind: str
    mark: Mark  # one rank's, of the check that decided it
    parties: list[list[int]]  # the ranks that agree, the fewest first
    has_healed: bool = False  # they have differed, and are equal now

    @property
    def differs(self) -> bool:
        return len(self.parties) > 1

    @property
    def family(self) -> tuple[str, str]:
        """What the same parameters have in common in other groups."""
        return self.kind, self.key.removeprefix(self.group)


def compare_copies(recorded: RecordedWorld, final: bool) -> list[Compared]:
    """Until the end, a check waits for all members, since a vote among some may blame others."""
    sets: dict[str, dict[int, CopyMarks]] = defaultdict(dict)
    for rank, summary in sorted(recorded.ranks.items()):
        for each in summary.replicas.copies if summary.replicas else ():
            sets[each.key][rank] = each
    found = []
    for members in sets.values():
        group = recorded.groups.get(next(iter(members.values())).group)
        needed = 2 if final or group is None else len(group.ranks)
        if compared := _compare(members, needed):
            found.append(compared)
    return found


def _compare(members: dict[int, CopyMarks], needed: int) -> Compared | None:
    moments: dict[tuple[int, int], dict[int, Mark]] = defaultdict(dict)
    for rank, each in members.items():
        for mark in each.marks:
            moments[mark.moment][rank] = mark
    usable = [
        marks
        for _, marks in sorted(moments.items())
        if len(marks) >= needed and not all(mark.is_local for mark in marks.values())
    ]
    if not usable:
        return None
    first = next(iter(members.values()))
    fullest = max(map(len, usable))

    def outcome(marks: dict[int, Mark], field: str) -> Compared:
        parties = parties_by(marks, lambda rank: getattr(marks[rank], field))
        mark = marks[parties[-1][0]]
        return Compared(first.key, first.group, first.kind, mark, parties, field == "history")

    for marks in sorted(usable, key=lambda marks: -len(marks)):
        if len({mark.digest for mark in marks.values()}) > 1:
            return outcome(marks, "digest")
    return outcome([marks for marks in usable if len(marks) == fullest][-1], "history")


def odd_ranks(sets: Iterable[Compared]) -> tuple[int, ...]:
    """Where a set's vote is tied, blame the ranks that are in the most sets that differ."""
    differing = list(sets)
    groups = {(rank, each.group) for each in differing for rank in minority(each.parties)}
    counts = Counter(rank for rank, _ in groups)
    odd: set[int] = set()
    for each in differing:
        suspects = minority(each.parties)
        most = 0 if lead_of(each.parties) else max(counts[rank] for rank in suspects)
        odd.update(rank for rank in suspects if counts[rank] >= most)
    return tuple(sorted(odd))
