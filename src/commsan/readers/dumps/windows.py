"""Which of a job's millions of entries the analysis needs to see."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from commsan.readers.dumps.calls import MARK_BITS
from commsan.readers.dumps.digest import Dump, GroupCollectives
from commsan.readers.dumps.ranks import RankDump

_DISPUTES = 16  # different ones, in each group
_LEAD_UP = 4  # collectives before a dispute, which may show where the paths parted


def disputed(owners: Iterable[RankDump]) -> dict[str, set[int]]:
    """Compare every collective of every rank, and return by group those that differ."""
    marks: dict[str, set[int]] = defaultdict(set)
    compared: set[tuple[str, int]] = set()
    for owner in owners:
        for pg_id, lane in owner.dump.lanes.items():
            key = owner.keys.get(pg_id)
            if key and (key, digest := hash(lane.marks.tobytes())) not in compared:
                compared.add((key, digest))
                marks[key].update(lane.marks)
    found: dict[str, set[int]] = defaultdict(set)
    for key, seen in marks.items():
        seqs = [mark >> MARK_BITS for mark in seen]
        if len(set(seqs)) == len(seqs):
            continue
        split = {seq for seq, count in Counter(seqs).items() if count > 1}
        variants: dict[int, set[int]] = defaultdict(set)
        for mark in sorted(seen):
            if mark >> MARK_BITS in split:
                variants[mark >> MARK_BITS].add(mark % (1 << MARK_BITS))
        firsts: dict[frozenset[int], int] = {}
        for seq, each in variants.items():
            firsts.setdefault(frozenset(each), seq)
        for seq in list(firsts.values())[:_DISPUTES]:
            found[key].update(range(seq - _LEAD_UP, seq + 1))
    return found


def positions_of(lane: GroupCollectives, seqs: Collection[int]) -> list[int]:
    if len(seqs) > len(lane.marks):
        pairs = zip(lane.marks, lane.positions, strict=True)
        return [position for mark, position in pairs if mark >> MARK_BITS in seqs]
    found = []
    for seq in seqs:
        index = bisect_left(lane.marks, seq << MARK_BITS)
        if index < len(lane.marks) and lane.seq(index) == seq:
            found.append(lane.positions[index])
    return found


def heads(dump: Dump, pending: Sequence[int], overtaken: int) -> list[int]:
    """Return the entries that a device may be waiting in. The rest are queued behind them.

    Streams are not recorded. An entry that a later one overtook is on a stream of its own, and
    the first that none overtook is taken to hold up everything after it.
    """
    first = pending[overtaken : overtaken + 1]
    batch = dump.batches.get(first[0]) if first else None
    same_batch = [at for at in pending[overtaken + 1 :] if dump.batches.get(at, -1) == batch]
    begun = [at for at in pending[overtaken + 1 :] if dump.call(at).state == "started"]
    return sorted({*pending[:overtaken], *first, *same_batch, *begun})
