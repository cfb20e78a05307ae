"""Of each rank's first difference, finds those that no other rank's could have caused."""

from collections.abc import Mapping
from typing import NamedTuple

from commsan.analysis.compare.curves.first_difference import Tolerance
from commsan.analysis.compare.recordings.runs import Half
from commsan.analysis.compare.recordings.walk import Difference, Moment, Walk, Walked
from commsan.model.fingerprints import FingerprintedOp
from commsan.model.recording import LaneKey, lane_of

_WEIGHED = 8  # of differences that arose apart, so many have their sender looked up


class Origin(NamedTuple):
    """The ranks that differ in one operation, through nothing that they had received."""

    differences: list[Difference]
    sent: tuple[
        FingerprintedOp | None, FingerprintedOp | None
    ]  # in each run, if a message arrived differently


class Outcome(NamedTuple):
    walks: dict[int, Walked]
    origins: list[Origin]  # the earliest first


def trace(a: Half, b: Half, tolerance: Tolerance, small: bool = True) -> Outcome:
    ranks = sorted(a.recorded.ranks.keys() & b.recorded.ranks.keys())
    walks = {rank: Walk(a, b, rank, tolerance, small).run() for rank in ranks}
    alike = _Alike(walks, b)
    differences = [walk.difference for walk in walks.values() if walk.difference]
    first = [each for each in differences if alike.was_all_that(each.rank, each.moment)]
    if not first:
        # Ranks that disagree on the order of their calls can seem to follow each other.
        first = [each for each in differences if each.kind == "sequence"]
    by_operation: dict[object, list[Difference]] = {}
    for each in sorted(first, key=lambda each: each.op.time_ns or 0):
        lane = lane_of(each.op) if each.b else a.lane(lane_of(each.op))
        channel = each.op.channel
        key = each.kind, lane[0], channel and channel[1:], each.op.seq
        by_operation.setdefault(key, []).append(each)
    origins = [_origin(a, b, alike) for alike in list(by_operation.values())[:_WEIGHED]]
    return Outcome(walks, sorted(origins, key=_began))


def _origin(a: Half, b: Half, differences: list[Difference]) -> Origin:
    differences = sorted(differences, key=lambda each: each.rank)
    first = differences[0]
    if first.kind == "output" and first.a and first.b:
        return Origin(differences, (a.send_of(first.a), b.send_of(first.b)))
    return Origin(differences, (None, None))


def _began(origin: Origin) -> int:
    """Clocks only choose between differences of which neither led to the other."""
    sent = origin.sent[1]
    return (sent.op if sent else origin.differences[0].op).time_ns or 0


class _Alike:
    """Knows how far each rank did the same in both runs."""

    def __init__(self, walks: Mapping[int, Walked], half: Half) -> None:
        self._walks, self._groups = walks, half.recorded.groups
        self._lowest: dict[LaneKey, int] = {}

    def was_all_that(self, rank: int, moment: Moment) -> bool:
        """Tell whether all that a rank had heard was sent while its senders were still alike."""
        return all(
            place <= (self._everybody(lane) if sender is None else self._one(lane, sender, place))
            for (lane, sender), place in moment.heard.items()
            if sender != rank
        )

    def _one(self, lane: LaneKey, sender: int, unknown: int) -> int:
        walk = self._walks.get(sender)
        return walk.moment.issued.get(lane, 0) if walk else unknown

    def _everybody(self, lane: LaneKey) -> int:
        if lane not in self._lowest:
            group = self._groups.get(lane[0])
            members = (rank for rank in (group.ranks if group else ()) if rank in self._walks)
            places = (self._one(lane, rank, 0) for rank in members)
            self._lowest[lane] = min(places, default=1 << 62)
        return self._lowest[lane]
