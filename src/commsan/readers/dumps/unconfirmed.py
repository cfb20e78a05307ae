"""Decide which entries that ended at issue cannot have finished, by the other ranks' dumps."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from commsan.model.backends import traits_of
from commsan.readers.dumps.messages import message_queues
from commsan.readers.dumps.ranks import RankDump
from commsan.readers.dumps.windows import positions_of

_Entry = tuple[int, int]  # a rank, and a position in its dump


def still_open(owners: Mapping[int, RankDump]) -> dict[int, set[int]]:
    """Return by rank the positions that lack a partner, or that wait behind an unfinished call."""
    found: dict[int, set[int]] = defaultdict(set)
    left = {rank: list(owner.dump.unconfirmed) for rank, owner in owners.items()}
    if not any(left.values()):
        return found
    partners = dict(_message_pairs(owners))
    unconfirmed = {(rank, position) for rank in left for position in left[rank]}
    stuck = [*_collectives_not_joined(owners)]
    stuck += [entry for entry in unconfirmed if entry in partners and not partners[entry]]
    for rank, owner in owners.items():
        stuck += [(rank, at) for at in owner.dump.pending[owner.dump.overtaken :]]
    while stuck:
        rank, position = entry = stuck.pop()
        if position in found[rank]:
            continue
        found[rank].add(position)
        if (partner := partners.get(entry)) and partner in unconfirmed:
            stuck.append(partner)
        batches, later = owners[rank].dump.batches, left[rank]
        while later and batches.get(later[-1], later[-1]) > position:
            stuck.append((rank, later.pop()))
    return found


def _collectives_not_joined(owners: Mapping[int, RankDump]) -> Iterator[_Entry]:
    fewest: dict[str, int] = {}
    for owner in owners.values():
        issued = {key: owner.issued(pg_id) for pg_id, key in owner.keys.items()}
        for key in owner.members:
            if (count := issued.get(key) or 0) or owner.dump.whole:
                fewest[key] = min(count, fewest.get(key, count))
    for rank, owner in owners.items():
        for position in owner.dump.unconfirmed:
            call, seq = owner.dump.call(position), owner.dump.seqs[position]
            if not call.is_p2p and seq > fewest.get(owner.keys.get(call.pg_id, ""), seq):
                yield rank, position


def _message_pairs(owners: Mapping[int, RankDump]) -> Iterator[tuple[_Entry, _Entry | None]]:
    """Yield each message that can be counted, with its other end."""
    queues = message_queues(o for o in owners.values() if traits_of(o.dump.backend).ignores_tags)
    is_stuck = any(owner.dump.pending for owner in owners.values())
    for channel, (sends, recvs) in queues.items():
        sender, receiver = owners.get(channel.sender), owners.get(channel.receiver)
        if not sender or not receiver:
            continue
        if not (sender.dump.whole and receiver.dump.whole):
            # A message may be posted before a collective and met after it, so this count can be
            # wrong. It may explain a hang, and must not be the only sign of one.
            start = _last_shared_collective(sender, receiver) if is_stuck else None
            if start is None:
                continue
            at_sender, at_receiver = start
            sends = [position for position in sends if position > at_sender]
            recvs = [position for position in recvs if position > at_receiver]
        ends = [(sender.rank, at) for at in sends], [(receiver.rank, at) for at in recvs]
        for own, other in (ends, ends[::-1]):
            for index, entry in enumerate(own):
                yield entry, other[index] if index < len(other) else None


def _last_shared_collective(one: RankDump, other: RankDump) -> tuple[int, int] | None:
    """Return its position in each dump. It has completed on both."""
    theirs = {key: other.dump.lanes.get(pg_id) for pg_id, key in other.keys.items()}
    found: list[tuple[int, int]] = []
    for pg_id, key in one.keys.items():
        own, peer = one.dump.lanes.get(pg_id), theirs.get(key)
        if own and peer:
            seq = min(own.joint, peer.joint)
            found += zip(positions_of(own, [seq]), positions_of(peer, [seq]), strict=False)
    return max(found, default=None)
