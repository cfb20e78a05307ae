"""Pair finished messages too, in rings that begin at different calls, to compare their times."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import mode

from commsan.model.ops import SYNCHRONISING
from commsan.readers.dumps.messages import message_queues
from commsan.readers.dumps.ranks import RankDump
from commsan.readers.dumps.windows import positions_of

_ANCHORS = 16  # in each group


def number_messages(owners: Mapping[int, RankDump]) -> dict[int, dict[int, int]] | None:
    """Return by rank and position a number that both ends share, or None if one cannot be had."""
    numbers: dict[int, dict[int, int]] = defaultdict(dict)
    for channel, (sends, recvs) in message_queues(owners.values()).items():
        lead: int | None = 0
        if sends and recvs:
            lead = _lead(owners[channel.sender], sends, owners[channel.receiver], recvs)
        if lead is None:
            return None
        numbers[channel.sender] |= {at: n for n, at in enumerate(sends, 1 + max(-lead, 0))}
        numbers[channel.receiver] |= {at: n for n, at in enumerate(recvs, 1 + max(lead, 0))}
    return numbers


def _lead(
    sender: RankDump, sends: Sequence[int], receiver: RankDump, recvs: Sequence[int]
) -> int | None:
    """Return how many more of a channel's early messages the sender's ring holds.

    Both ends have usually posted the same messages when they meet in a collective.
    """
    if sender.dump.whole and receiver.dump.whole:
        return 0
    theirs = {key: receiver.dump.lanes.get(pg_id) for pg_id, key in receiver.keys.items()}
    leads = []
    for pg_id, key in sender.keys.items():
        own, peer = sender.dump.lanes.get(pg_id), theirs.get(key)
        if not own or not peer:
            continue
        last = min(own.joint, peer.joint)
        for seq in range(last - _ANCHORS + 1, last + 1):
            for one, other in zip(
                positions_of(own, [seq]), positions_of(peer, [seq]), strict=False
            ):
                if sender.dump.call(one).kind in SYNCHRONISING:
                    leads.append(bisect_left(sends, one) - bisect_left(recvs, other))
    return mode(leads) if leads else None
