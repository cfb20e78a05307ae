"""Of each rank's first difference, finds those that no other rank's could have caused."""

from collections.abc import Mapping
from typing import NamedTuple

from commsan.analysis.compare.curves.first_difference import Tolerance
from commsan.analysis.compare.recordings.runs import RunWorld
from commsan.analysis.compare.recordings.walk import Difference, Frontier, Walk, WalkResult
from commsan.model.fingerprints import FingerprintedOp
from commsan.model.lanes import LaneKey
from commsan.model.recording import lane_of

_MOST_ORIGINS = 8  # of differences that arose apart, so many have their sender looked up


class Origin(NamedTuple):
    """The ranks that differ in one operation, through nothing that they had received."""

    differences: list[Difference]
    # The send in each run, where a message arrived differently.
    sent_in_a: FingerprintedOp | None = None
    sent_in_b: FingerprintedOp | None = None

    @property
    def sent(self) -> tuple[FingerprintedOp | None, FingerprintedOp | None]:
        return self.sent_in_a, self.sent_in_b


class Outcome(NamedTuple):
    """Each rank's walk, and where the differences began."""

    walks: dict[int, WalkResult]
    origins: list[Origin]  # the earliest first


def trace(a: RunWorld, b: RunWorld, tolerance: Tolerance, small: bool = True) -> Outcome:
    ranks = sorted(a.recorded.ranks.keys() & b.recorded.ranks.keys())
    walks = {rank: Walk(a, b, rank, tolerance, small).run() for rank in ranks}
    prefix = _CommonPrefix(walks, b)
    differences = [walk.difference for walk in walks.values() if walk.difference]
    first = [each for each in differences if prefix.covers(each.rank, each.frontier)]
    if not first:
        # Ranks that disagree on the order of their calls can seem to follow each other.
        first = [each for each in differences if each.kind == "sequence"]
    by_operation: dict[object, list[Difference]] = {}
    for each in sorted(first, key=lambda each: each.op.time_ns or 0):
        group = (b if each.b else a).lane(lane_of(each.op)).group
        channel = each.op.channel
        key = each.kind, group, channel and channel[1:], each.op.seq
        by_operation.setdefault(key, []).append(each)
    origins = [_origin(a, b, alike) for alike in list(by_operation.values())[:_MOST_ORIGINS]]
    return Outcome(walks, sorted(origins, key=_began))


def _origin(a: RunWorld, b: RunWorld, differences: list[Difference]) -> Origin:
    differences = sorted(differences, key=lambda each: each.rank)
    first = differences[0]
    if first.kind == "output" and first.a and first.b:
        return Origin(differences, a.send_of(first.a), b.send_of(first.b))
    return Origin(differences)


def _began(origin: Origin) -> int:
    """Clocks only choose between differences of which neither led to the other."""
    sent = origin.sent_in_b
    return (sent.op if sent else origin.differences[0].op).time_ns or 0


class _CommonPrefix:
    """Knows how far each rank did the same in both runs."""

    def __init__(self, walks: Mapping[int, WalkResult], run_world: RunWorld) -> None:
        self._walks, self._groups = walks, run_world.recorded.groups
        self._lowest: dict[LaneKey, int] = {}

    def covers(self, rank: int, frontier: Frontier) -> bool:
        """Tell whether all that a rank had heard was sent while its senders were still alike."""
        return all(
            seq <= (self._everybody(lane) if sender is None else self._one(lane, sender, seq))
            for (lane, sender), seq in frontier.heard.items()
            if sender != rank
        )

    def _one(self, lane: LaneKey, sender: int, unknown: int) -> int:
        walk = self._walks.get(sender)
        return walk.frontier.issued.get(lane, 0) if walk else unknown

    def _everybody(self, lane: LaneKey) -> int:
        if lane not in self._lowest:
            group = self._groups.get(lane.group)
            members = (rank for rank in (group.ranks if group else ()) if rank in self._walks)
            seqs = (self._one(lane, rank, 0) for rank in members)
            self._lowest[lane] = min(seqs, default=1 << 62)
        return self._lowest[lane]
