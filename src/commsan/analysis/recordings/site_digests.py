"""Sorts a group's ranks by the lines and subjects of their calls, from their digests alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from commsan.analysis.grouping import grouped_by
from commsan.model.digest import SITE_DIGESTS, SITE_MODULUS
from commsan.model.recording import Lane

Digests = tuple[int, int]  # of lines, and of subjects

_NOTHING: Digests = (0, 0)


class Stretch(NamedTuple):
    """The calls after `start` and up to `end`, and the ranks by their digests of just those."""

    start: int
    end: int
    alike: dict[Digests, list[int]]
    totals: list[tuple[Digests, list[int]]]  # the digests of all calls up to `end`

    @property
    def subjects_differ(self) -> bool:
        return len({subjects for _, subjects in self.alike}) > 1


@dataclass
class Baseline:
    """The digests up to which a group has been compared, so that old differences do not count."""

    seq: int = 0
    usual: Digests = _NOTHING
    odd: dict[int, Digests] = field(default_factory=dict)  # by rank

    def stretch(self, lanes: Mapping[int, Lane]) -> Stretch:
        """Return what has happened since, up to the last call for which all have digests."""
        marked = self._marked(lanes)
        end = max(set.intersection(*(set(marks) for marks, _ in marked)), default=0)
        totals = [(marks[end], ranks) for marks, ranks in marked] if end > self.seq else []
        return Stretch(self.seq, max(end, self.seq), self._alike(totals), totals)

    def tail(self, lanes: Mapping[int, Lane], start: int) -> Stretch:
        """Return the calls that only some ranks have come to, told apart by all that they made."""
        ahead = {rank: lane for rank, lane in lanes.items() if lane.count > start and lane.digests}
        last = [(marks[max(marks)], ranks) for marks, ranks in self._marked(ahead)]
        end = max((lane.count for lane in ahead.values()), default=start)
        return Stretch(start, end, self._alike(last), [])

    def advance(self, stretch: Stretch) -> None:
        if stretch.totals:
            self.seq = stretch.end
            self.usual, _ = max(stretch.totals, key=lambda each: len(each[1]))
            others = (each for each in stretch.totals if each[0] != self.usual)
            self.odd = {rank: digests for digests, ranks in others for rank in ranks}

    def _marked(self, lanes: Mapping[int, Lane]) -> list[tuple[dict[int, Digests], list[int]]]:
        """Most ranks have published the same bytes, which are then decoded once."""
        groups = grouped_by(lanes, lambda r: (lanes[r].count, lanes[r].sites, self.odd.get(r)))
        return [(_digests_of(lanes[ranks[0]]), ranks) for ranks in groups.values()]

    def _alike(self, totals: list[tuple[Digests, list[int]]]) -> dict[Digests, list[int]]:
        alike: dict[Digests, list[int]] = {}
        for now, ranks in totals:
            before = self.odd.get(ranks[0], self.usual)
            since = (now[0] - before[0]) % SITE_MODULUS, (now[1] - before[1]) % SITE_MODULUS
            alike.setdefault(since, []).extend(ranks)
        return alike


def _digests_of(lane: Lane) -> dict[int, Digests]:
    if len(lane.sites) != SITE_DIGESTS.size * len(lane.digests):
        return dict.fromkeys(lane.digests, _NOTHING)
    return dict(zip(lane.digests, SITE_DIGESTS.iter_unpack(lane.sites), strict=True))
