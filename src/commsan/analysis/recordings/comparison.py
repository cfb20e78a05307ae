"""Finds where a world's digests differ, and gathers just those operations for the matcher."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.backends import traits_of
from commsan.model.digest import MODULUS, balance, signature_hash
from commsan.model.finding import Gap
from commsan.model.lanes import SHARED_TAG, LaneKey, owning_group
from commsan.model.ops import Op, RankState, World
from commsan.model.recording import ANY_TAG, Lane, NodeState, RankSummary, lane_of

# A rank's operations after the given sequence numbers, and the slot at which each finished.
Fetch = Callable[[NodeState, RankSummary, Mapping[LaneKey, int]], tuple[list[Op], dict[int, int]]]

_RANKS_READ = 64
_CONTEXT_OPS, _DIFFERENCES_KEPT = 32, 32
_LONGEST_BACKOFF_S = 30.0
_STUCK_S = 1.0

SHARE_OUT = "Give every node the same --out, so that a difference is seen as it occurs."
_MOVES_NO_DATA = "made calls on {backend}, a backend that moves no data, so they were not compared"
_ANY_SOURCE_RACE = "overlapped receives from any source, so those messages were not compared"
_TO_ITSELF = "sent messages to itself, which were not compared"
_TOO_MANY_TAGS = (
    "used too many tags out of order, so only messages with the first few were compared"
)

Parties = dict[int, Lane]


class SequenceKey(NamedTuple):
    """Names what its parties must agree on: a group's collectives, or one sender's messages."""

    lane: LaneKey  # for messages, the sender's
    sender: int | None = None


class _Suspect(NamedTuple):
    name: SequenceKey
    parties: Parties  # those whose records are to be read
    is_whole: bool  # every party has a recording


@dataclass
class Progress:
    """How far a sequence has been compared, and when its records may next be read."""

    checked: int = 0  # up to this sequence number all ranks agree, or have been examined
    examined: tuple[int, ...] = ()  # the parties' counts at the last examination
    backoff_s: float = 0.5
    due: float = 0.0

    def note_examination(self, counts: tuple[int, ...], now: float) -> None:
        self.examined, self.due = counts, now + self.backoff_s
        self.backoff_s = min(2 * self.backoff_s, _LONGEST_BACKOFF_S)


@dataclass
class _Progress(Progress):
    is_unread: bool = False  # the digests differ in records that are gone


class Comparison:
    """Compares the ranks of one world as they run, reading records only where digests differ.

    It keeps the few operations that differ, so they outlive the segments that they came from.
    """

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._progress: dict[SequenceKey, _Progress] = defaultdict(_Progress)
        # The sequence number of the first instance of each distinct difference.
        self._differences: dict[SequenceKey, dict[object, int]] = defaultdict(dict)
        self._kept: dict[int, dict[int, Op]] = defaultdict(dict)
        self._doubtful: dict[int, dict[int, Op]] = defaultdict(dict)

    def update(self, recorded: RecordedWorld, now: float, final: bool) -> World:
        """Return a world that holds each operation on which ranks differ, and what led up to it."""
        suspects = []
        for name, parties in sequences(recorded):
            progress = self._progress[name]
            counts = tuple(lane.count for lane in parties.values())
            if min(counts) <= progress.checked and sorted(counts)[-2] <= progress.checked:
                continue
            is_quiet = final or any(recorded.ranks[rank].quiet_s > _STUCK_S for rank in parties)
            whole = name.sender is not None or len(parties) == _size(recorded, name.lane)
            odd, agreed = _odd_ranks(parties, progress.checked, is_quiet, whole)
            if not odd:
                progress.checked = max(progress.checked, agreed if whole else 0)
            elif counts != progress.examined and (is_quiet or now >= progress.due):
                progress.note_examination(counts, now)
                suspects.append(_Suspect(name, _sample(parties, odd), whole))
        if suspects:
            self._examine(recorded, suspects)
        for name in [name for name in self._progress if name.lane not in recorded.lanes]:
            del self._progress[name]  # its group is long gone
        return _world(recorded, self._kept)

    def doubtful(self, recorded: RecordedWorld) -> World:
        """Return the differences that calls missing from the counts may explain."""
        return _world(recorded, self._doubtful)

    def mismatched_at(self, recorded: RecordedWorld) -> dict[LaneKey, int]:
        """Return, by lane, the number of an operation that differs and that a rank is still in."""
        lanes: dict[LaneKey, int] = {}
        for name, parties in sequences(recorded) if self._kept else ():
            for seq in self._differences[name].values() if name in self._differences else ():
                for rank, lane in parties.items():
                    summary = recorded.ranks[rank]
                    waiting = (op for thread in summary.threads for op in thread.waiting)
                    is_inside = any((lane_of(op), op.seq) == (lane.key, seq) for op in waiting)
                    on_device = (
                        lane.key.group in summary.device_busy and lane.count - seq < _CONTEXT_OPS
                    )
                    in_cpp = lane.last_is_unwatched and lane.finished < seq == lane.count
                    if is_inside or on_device or (in_cpp and summary.is_idle):
                        lanes.update({each.key: seq for each in parties.values()})
        return lanes

    def gaps(self, recorded: RecordedWorld) -> list[Gap]:
        groups = {key.group for (key, _), progress in self._progress.items() if progress.is_unread}
        skipped: dict[str, set[int]] = defaultdict(set)
        for rank, reason in _not_compared(recorded):
            skipped[reason].add(rank)
        return [Gap(summary=why, ranks=tuple(sorted(ranks))) for why, ranks in skipped.items()] + [
            Gap(
                summary=f"may differ in group {group.description or group.name}, in operations "
                "whose records are gone",
                ranks=group.ranks,
                remedy=SHARE_OUT,
            )
            for key, group in recorded.groups.items()
            if key in groups
        ]

    def _examine(self, recorded: RecordedWorld, suspects: list[_Suspect]) -> None:
        wanted: dict[int, dict[LaneKey, int]] = defaultdict(dict)
        for name, parties, _ in suspects:
            for rank, lane in parties.items():
                wanted[rank][lane.key] = max(self._progress[name].checked - _CONTEXT_OPS, 0)
        fetched: dict[tuple[int, LaneKey], dict[int, Op]] = defaultdict(dict)
        for rank, after in wanted.items():
            ops, _ = self._fetch(recorded.nodes[rank], recorded.ranks[rank], after)
            for op in ops:
                # In a group that spans worlds, a rank is known by its group rank.
                own = op if op.rank == rank else replace(op, rank=rank)
                fetched[rank, lane_of(op)][op.seq or 0] = own
        for name, parties, whole in suspects:
            histories = [fetched[rank, lane.key] for rank, lane in parties.items()]
            progress = self._progress[name]
            first, last_seq = progress.checked + 1, min(lane.count for lane in parties.values())
            self._keep_differences(recorded, name, histories, first)
            odd, _ = _odd_ranks(parties, progress.checked, is_quiet=False, whole=whole)
            if odd:
                progress.is_unread = not self._differences[name]
            if whole:
                read = min(max(each, default=0) for each in histories)
                progress.checked = max(progress.checked, min(last_seq, read))

    def _keep_differences(
        self,
        recorded: RecordedWorld,
        name: SequenceKey,
        histories: list[dict[int, Op]],
        first: int,
    ) -> None:
        """Keep the first instance of each distinct difference, as a harmless one may come first."""
        differences = self._differences[name]
        hashes: dict[object, int] = {}

        def hash_of(op: Op) -> int:
            key = op.kind, op.inputs, op.outputs, op.peer, op.reduce_op, op.members, op.order
            if key not in hashes:
                hashes[key] = signature_hash(op)
            return hashes[key]

        for seq in sorted({seq for each in histories for seq in each if seq >= first}):
            ops = [each[seq] for each in histories if seq in each]
            kind = frozenset(map(hash_of, ops))
            if len(kind) == 1 and not _splits_clash(recorded, ops):
                continue
            if differences.get(kind, seq) != seq or len(differences) >= _DIFFERENCES_KEPT:
                continue
            differences[kind] = seq
            kept = self._kept if all(map(recorded.has_exact_place, ops)) else self._doubtful
            for each in histories:
                for op in filter(None, map(each.get, range(seq - _CONTEXT_OPS, seq + 1))):
                    kept[op.rank][op.index] = op


def _world(recorded: RecordedWorld, kept: dict[int, dict[int, Op]]) -> World:
    states = {
        rank: RankState(
            rank=rank, host=recorded.ranks[rank].host, ops=tuple(ops[i] for i in sorted(ops))
        )
        for rank, ops in kept.items()
    }
    return recorded.world(states)


def sequences(recorded: RecordedWorld) -> Iterator[tuple[SequenceKey, Parties]]:
    """Yield each group's collectives and each channel, with the lanes of those who take part."""
    for key, lanes in recorded.lanes.items():
        if key.tag == ANY_TAG or owning_group(key.group) != key.group:
            continue
        if not all(traits_of(lane.backend).communicates for lane in lanes.values()):
            continue
        if not key.direction and len(lanes) > 1:
            yield SequenceKey(key), lanes
        for rank, lane in lanes.items() if key.direction == "send" else ():
            partner = recorded.partner_lane(rank, key)
            is_paired = key.tag != SHARED_TAG or keeps_tag_order(recorded, rank, key)
            if partner and is_paired and not partner.is_unordered and rank != key.peer:
                yield SequenceKey(key, rank), {rank: lane, key.peer: partner}


def _not_compared(recorded: RecordedWorld) -> Iterator[tuple[int, str]]:
    """Yield each rank whose calls `sequences` leaves out, with the reason."""
    for key, lanes in recorded.lanes.items():
        group, direction, peer, tag = key
        if tag == ANY_TAG or owning_group(group) != group:
            continue
        for rank, lane in lanes.items():
            if not traits_of(lane.backend).communicates:
                if direction or _size(recorded, key) > 1:
                    yield rank, _MOVES_NO_DATA.format(backend=lane.backend)
            elif not direction:
                continue
            elif lane.is_unordered:
                yield rank, _ANY_SOURCE_RACE
            elif rank == peer:
                yield rank, _TO_ITSELF
            elif tag == SHARED_TAG and not keeps_tag_order(recorded, rank, key, but_for_last=True):
                yield rank, _TOO_MANY_TAGS


def keeps_tag_order(
    recorded: RecordedWorld, rank: int, key: LaneKey, but_for_last: bool = False
) -> bool:
    """Tell whether two ends number their messages alike, although many tags share one lane."""
    shared, order = (key._replace(tag=tag) for tag in (SHARED_TAG, ANY_TAG))
    if rank not in recorded.lanes.get(shared, ()) and not recorded.partner_lane(rank, shared):
        return True
    mine, theirs = recorded.lanes.get(order, {}).get(rank), recorded.partner_lane(rank, order)
    if mine is None or theirs is None:
        return True
    if mine.is_unordered or theirs.is_unordered:
        return False
    if but_for_last:
        last = min(mine.count, theirs.count)
        mine = replace(mine, digests={at: each for at, each in mine.digests.items() if at < last})
    return not digests_differ(mine, theirs)


def digests_differ(one: Lane, other: Lane) -> bool:
    differs, _ = _compare_digests(one, other, after=0)
    return differs


def _compare_digests(one: Lane, other: Lane, after: int) -> tuple[bool, int]:
    """Return whether two lanes differ past `after`, and the end of their last shared digest."""
    common = one.digests.keys() & other.digests.keys()
    if not common:
        return False, 0
    end = max(common)
    start = max((seq for seq in common if seq <= after), default=min(common))
    spans = {(lane.digests[end] - lane.digests[start]) % MODULUS for lane in (one, other)}
    return len(spans) > 1, end


def _size(recorded: RecordedWorld, key: LaneKey) -> int:
    group = recorded.groups.get(key.group)
    return len(group.ranks) if group else recorded.size


def _odd_ranks(parties: Parties, checked: int, is_quiet: bool, whole: bool) -> tuple[set[int], int]:
    """Return who needs a closer look, and up to which sequence number the rest agree."""
    furthest = max(parties.values(), key=lambda lane: lane.count)
    odd: set[int] = set()
    agreed = furthest.count
    for rank, lane in parties.items():
        if lane.digests != furthest.digests:
            differs, end = _compare_digests(furthest, lane, checked)
            agreed = min(agreed, end)
            if differs or (is_quiet and max(end, checked) < lane.count):
                odd.add(rank)
    if whole and not odd and any(lane.balances for lane in parties.values()):
        common = set.intersection(*(set(lane.digests) for lane in parties.values()))
        agreed = max(common, default=0)
        start = max((seq for seq in common if seq <= checked), default=min(common, default=0))
        total = sum(p.balances.get(agreed, 0) - p.balances.get(start, 0) for p in parties.values())
        if total % MODULUS:
            odd = set(parties)
    return odd, agreed


def _sample(parties: Parties, odd: set[int]) -> Parties:
    """Read everybody in a small group; else the minority, and enough others to outvote it."""
    if len(parties) <= _RANKS_READ or len(odd) == len(parties):
        return dict(list(parties.items())[: 8 * _RANKS_READ])
    rest = [rank for rank in parties if rank not in odd]
    few, many = sorted((sorted(odd), rest), key=len)
    few = few[: _RANKS_READ // 4]
    return {rank: parties[rank] for rank in (*few, *many[: _RANKS_READ - len(few)])}


def _splits_clash(recorded: RecordedWorld, ops: list[Op]) -> bool:
    group = recorded.groups.get(ops[0].group)
    if ops[0].kind != "all_to_all" or group is None or len(ops) < len(group.ranks):
        return False
    return sum(balance(op, group.ranks.index(op.rank)) for op in ops) != 0
