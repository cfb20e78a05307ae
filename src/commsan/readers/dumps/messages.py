"""Number a job's sends and receives by channel, which torch's own counter does not."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from commsan.model.backends import traits_of
from commsan.model.ops import ANY_SOURCE, Channel
from commsan.readers.dumps.ranks import RankDump

_DISPUTES = 4  # in each channel


class MessageNumber(NamedTuple):
    """A message's place in its channel, from 1."""

    channel: Channel
    seq: int


class Messages:
    """Counts from the first message if both rings go back to it, else from the first pending.

    Dumps hold no tags, so where tags pair messages, order says nothing of those that finished.
    """

    def __init__(
        self, owners: Mapping[int, RankDump], pending: Mapping[int, Collection[int]]
    ) -> None:
        self._owners = owners
        self.numbers: dict[int, dict[int, MessageNumber]] = defaultdict(dict)  # by rank, position
        self._queues: dict[tuple[Channel, str], list[int]] = defaultdict(list)
        self._counts: dict[tuple[int, str], dict[Channel, int]] = defaultdict(dict)
        for owner in owners.values():
            self._number(owner, set(pending[owner.rank]))

    def is_relative(self, channel: Channel) -> bool:
        ends = (self._owners.get(rank) for rank in (channel.sender, channel.receiver))
        return not all(
            end and end.dump.whole and traits_of(end.dump.backend).ignores_tags for end in ends
        )

    def counts(self, rank: int, kind: str) -> dict[Channel, int]:
        return self._counts[rank, kind]

    def wanted(self, heads: Mapping[int, Collection[int]]) -> dict[int, set[int]]:
        """Return by rank the positions of both ends of what is awaited, and of what differs."""
        slots = {self.numbers[r][at] for r in heads for at in heads[r] if at in self.numbers[r]}
        for channel in {channel for channel, _ in self._queues}:
            slots.update(self._differing(channel)[:_DISPUTES])
        positions: dict[int, set[int]] = defaultdict(set)
        for channel, seq in slots:
            for rank, kind in ((channel.sender, "send"), (channel.receiver, "recv")):
                positions[rank].update(self._queues.get((channel, kind), ())[seq - 1 : seq])
        return positions

    def _number(self, owner: RankDump, pending: set[int]) -> None:
        dump = owner.dump
        for position in dump.messages if dump.whole else sorted(pending & {*dump.messages}):
            channel = channel_of(owner, position)
            if channel and (position in pending or not self.is_relative(channel)):
                kind = dump.call(position).kind
                queue = self._queues[channel, kind]
                queue.append(position)
                self._counts[owner.rank, kind][channel] = len(queue)
                self.numbers[owner.rank][position] = MessageNumber(channel, len(queue))

    def _differing(self, channel: Channel) -> list[MessageNumber]:
        sends, recvs = (self._queues.get((channel, kind), ()) for kind in ("send", "recv"))
        if not sends or not recvs:
            return []
        sender, receiver = (self._owners[rank].dump for rank in (channel.sender, channel.receiver))
        firsts: dict[object, int] = {}
        for seq, (send, recv) in enumerate(zip(sends, recvs, strict=False), 1):
            sent, expected = sender.call(send).inputs, receiver.call(recv).outputs
            if sent != expected:
                firsts.setdefault((sent, expected), seq)
        return [MessageNumber(channel, seq) for seq in firsts.values()]


def message_queues(owners: Iterable[RankDump]) -> dict[Channel, tuple[list[int], list[int]]]:
    """Return the positions of each channel's sends and of its receives."""
    queues: dict[Channel, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for owner in owners:
        for position in owner.dump.messages:
            if channel := channel_of(owner, position):
                queues[channel][owner.dump.call(position).kind == "recv"].append(position)
    return queues


def channel_of(owner: RankDump, position: int) -> Channel | None:
    call = owner.dump.call(position)
    key = owner.keys.get(call.pg_id)
    members = owner.members[key] if key else ()
    if not key or not call.ends:
        return None
    group_rank = call.ends.peer
    if group_rank == ANY_SOURCE or (members and group_rank >= len(members)):
        return None
    if not members and owner.labels[key].name != "0":
        return None
    peer = members[group_rank] if members else group_rank
    return Channel(key, *((owner.rank, peer) if call.kind == "send" else (peer, owner.rank)))
