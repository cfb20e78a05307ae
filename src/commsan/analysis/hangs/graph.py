"""The wait-for graph: ranks wait in meetings, and meetings wait for ranks.

Going through meetings keeps the graph linear, where n ranks that wait for m would need n * m edges.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from commsan.analysis.describe import backend_of, members_of
from commsan.model.backends import traits_of
from commsan.model.lanes import CONNECT
from commsan.model.ops import ANY_SOURCE, CREATIONS, ROOTED, SYNCHRONISING, Op, RankState, World

Progress = Literal["absent", "queued", "present", "passed"]

_OPEN = ("issued", "started")


@dataclass(slots=True, eq=False)
class BlockedOp:
    """One unfinished operation, and how far each rank that it needs has come."""

    ops: list[Op]  # the parts of the ranks that wait in it
    absent: list[int] = field(default_factory=list)
    queued: list[int] = field(default_factory=list)  # of the absent: issued, behind another
    unknown: list[int] = field(default_factory=list)  # left no record
    passed: list[int] = field(default_factory=list)

    @property
    def op(self) -> Op:
        return self.ops[0]

    @property
    def waiters(self) -> list[int]:
        return [op.rank for op in self.ops]

    @property
    def blockers(self) -> list[int]:
        return self.absent + self.unknown

    @property
    def takes_any(self) -> bool:
        return self.op.kind == "recv" and self.op.peer == ANY_SOURCE


def _slot(op: Op) -> Hashable:
    """Return what a rank's part has in common with its partners' parts."""
    return (op.channel, op.seq, op.tag) if op.is_p2p else (op.group, op.seq)


class WaitGraph:
    def __init__(self, world: World) -> None:
        self.world = world
        self.waits_in: dict[int, list[BlockedOp]] = defaultdict(list)
        self.awaited_in: dict[int, list[BlockedOp]] = defaultdict(list)
        self._backlogs: dict[int, dict[Hashable, Op]] = {}
        by_slot: dict[Hashable, BlockedOp] = {}
        for rank, state in sorted(world.ranks.items()):
            if state.status in ("exited", "died"):
                continue
            for op in state.blocked_in:
                own = rank if op.is_p2p or op.seq is None else _outline(op.members or ())
                meeting = by_slot.setdefault((_slot(op), op.is_p2p and op.kind, own), BlockedOp([]))
                if not meeting.ops or meeting.ops[-1].rank != rank:
                    meeting.ops.append(op)
                    self.waits_in[rank].append(meeting)
        self.meetings = list(by_slot.values())
        for meeting in self.meetings:
            self._call_roll(meeting)
            for rank in meeting.blockers:
                self.awaited_in[rank].append(meeting)

    def is_gone(self, rank: int) -> bool:
        return rank in self.world.ranks and self.world.ranks[rank].status in ("exited", "died")

    def is_blocked(self, rank: int) -> bool:
        return bool(self.waits_in.get(rank))

    def is_settled(self, rank: int) -> bool:
        return rank in self.world.ranks and self.world.ranks[rank].settled

    def backlog(self, rank: int) -> dict[Hashable, Op]:
        """Return what a host has issued that its device cannot begin before `blocked_in` ends."""
        if rank not in self._backlogs:
            state = self.world.ranks[rank]
            heads = {op.index for op in state.blocked_in}
            batches = {op.batch for op in state.blocked_in} - {None}
            first = min(heads, default=None)
            self._backlogs[rank] = {
                _slot(op): op
                for op in reversed(state.ops)
                if first is not None and op.index > first and op.state == "issued"
                if op.index not in heads and op.batch not in batches
                if all(traits_of(name).runs_ahead for name in backend_of(self.world, op).split("/"))
            }
        return self._backlogs[rank]

    def is_queued(self, op: Op) -> bool:
        return _slot(op) in self.backlog(op.rank)

    def _call_roll(self, meeting: BlockedOp) -> None:
        op, here = meeting.op, set(meeting.waiters)
        for rank in self.partners(op):
            state = self.world.ranks.get(rank)
            if rank in here:
                continue
            if state is None:
                meeting.unknown.append(rank)
                continue
            progress = (self._at_message if op.is_p2p else self._at_collective)(state, op)
            if progress in ("absent", "queued"):
                meeting.absent.append(rank)
            if progress == "queued":
                meeting.queued.append(rank)
            elif progress == "passed":
                meeting.passed.append(rank)
        someone_sent = meeting.takes_any and self._has_message(op, meeting.absent)
        if someone_sent or (meeting.passed and op.kind in SYNCHRONISING):
            meeting.absent, meeting.queued, meeting.unknown = [], [], []

    def partners(self, op: Op) -> Sequence[int]:
        if op.is_p2p and op.peer != ANY_SOURCE:
            return () if op.peer is None else (op.peer,)
        if op.members is not None and not op.awaits_all and op.kind in (*CREATIONS, CONNECT):
            return op.members
        return members_of(self.world, op.group) if op.is_p2p or op.seq is not None else ()

    def _at_collective(self, state: RankState, op: Op) -> Progress:
        seq = op.seq or 0
        if state.completed.get(op.group, 0) >= seq:
            return "passed"
        if state.issued.get(op.group, 0) < seq:
            return "absent"
        if state.status == "died" or state.is_frozen:
            return "absent"
        return "queued" if _slot(op) in self.backlog(state.rank) else "present"

    def _at_message(self, state: RankState, op: Op) -> Progress:
        channel = op.channel
        if channel is None or state.status == "died" or state.is_frozen:
            return "absent"
        if any(_slot(each) == _slot(op) for each in state.blocked_in):
            return "present"
        if _slot(op) in self.backlog(state.rank):
            return "queued"
        if op.kind == "send" and self._listens_to_all(state, op):
            return "present"
        counts = state.received if op.kind == "send" else state.sent
        if counts is not None and op.seq is not None and counts.get(channel, 0) < op.seq:
            return "absent"
        theirs = [each for each in state.ops if each.channel == channel]
        if op.shares_lane and theirs and all(each.tag != op.tag for each in theirs):
            return "absent" if any(each.seq == op.seq for each in theirs) else "present"
        if op.seq and any(each.seq == op.seq and each.state == "completed" for each in theirs):
            return "passed"
        if counts is not None and op.seq is not None:
            return "present"
        if op.seq is None:
            return "present" if any(each.state in _OPEN for each in theirs) else "absent"
        return "present" if any((each.seq or 0) >= op.seq for each in theirs) else "absent"

    def _listens_to_all(self, state: RankState, send: Op) -> bool:
        return any(
            op.peer == ANY_SOURCE and (op.group, op.tag) == (send.group, send.tag)
            for op in (*state.blocked_in, *(op for op in state.ops if op.state in _OPEN))
        )

    def _has_message(self, recv: Op, senders: Iterable[int]) -> bool:
        wanted = ("send", recv.group, recv.rank, recv.tag)
        return any(
            (op.kind, op.group, op.peer, op.tag) == wanted
            for state in (self.world.ranks[rank] for rank in senders)
            for op in (*state.blocked_in, *(op for op in state.ops if op.state in _OPEN))
        )

    def doomed(self, *, certain: bool = False) -> set[int]:
        """Return the ranks that stay blocked even if every rank that can move does its part.

        With `certain`, doubt frees a rank: an unsettled record, or an operation that may not
        need the member that is absent.
        """
        needs: dict[tuple[BlockedOp, bool], int] = {}
        watchers: dict[int, list[tuple[BlockedOp, bool]]] = defaultdict(list)
        holds: dict[tuple[BlockedOp, bool], list[int]] = defaultdict(list)
        for meeting in self.meetings:
            for op in meeting.ops:
                holds[meeting, op.peer == op.rank].append(op.rank)
        for gate in holds:
            blockers = self._needed(*gate) if certain else gate[0].blockers
            needs[gate] = min(len(blockers), 1) if gate[0].takes_any else len(blockers)
            for rank in blockers:
                watchers[rank].append(gate)
        left = {rank: len(meetings) for rank, meetings in self.waits_in.items() if meetings}
        if certain:
            left = {rank: count for rank, count in left.items() if self.is_settled(rank)}
        free = deque(rank for rank in watchers if rank not in left and not self.is_gone(rank))
        opened = deque(gate for gate, count in needs.items() if not count)
        while free or opened:
            for gate in watchers[free.popleft()] if free else ():
                needs[gate] -= 1
                if not needs[gate]:
                    opened.append(gate)
            for rank in holds[opened.popleft()] if opened else ():
                if rank in left:
                    left[rank] -= 1
                    if not left[rank]:
                        del left[rank]
                        free.append(rank)
        return set(left)

    def _needed(self, meeting: BlockedOp, is_root: bool) -> list[int]:
        """Return the blockers without which a waiter cannot finish, whatever the algorithm."""
        op = meeting.op
        blockers = [rank for rank in meeting.blockers if not self._may_overtake(rank, meeting)]
        if meeting.takes_any and len(blockers) < len(meeting.blockers):
            return []
        if op.kind not in ROOTED or len(blockers) + 1 == len(members_of(self.world, op.group)) == 2:
            return blockers
        if is_root:
            return [] if op.kind == "broadcast" else blockers
        return [op.peer] if op.peer is not None and op.peer in blockers else []

    def _may_overtake(self, rank: int, meeting: BlockedOp) -> bool:
        """Tell whether a host could still make a call that its blocked device need not hold up."""
        state, op = self.world.ranks.get(rank), meeting.op
        if state is None or not state.host_is_free or rank in meeting.queued:
            return False
        # One communicator runs its operations in order, whichever streams they are on.
        peer = op.rank if op.is_p2p else None
        return not any(
            (each.group, each.peer if each.is_p2p else None, each.tag) == (op.group, peer, op.tag)
            for each in state.blocked_in
        )

    def behind(self, culprits: Iterable[int]) -> dict[int, tuple[int, BlockedOp | None]]:
        """Return the ranks that culprits hold up: how many waits away, and in which meeting.

        A rank with no record is taken to wait in a held meeting that it belongs to.
        """
        found: dict[int, tuple[int, BlockedOp | None]] = dict.fromkeys(sorted(culprits), (0, None))
        queue, visited = deque(found), set()
        while queue:
            rank = queue.popleft()
            distance = found[rank][0] + 1
            shared = [m for m in self.waits_in.get(rank, ()) if distance == 1 or not m.absent]
            shared += [other for m in shared for other in self.opposite(m)]
            for meeting in (*self.awaited_in.get(rank, ()), *shared):
                if meeting not in visited:
                    visited.add(meeting)
                    for waiter in (*meeting.waiters, *meeting.unknown):
                        if waiter not in found:
                            found[waiter] = (distance, meeting)
                            queue.append(waiter)
        return found

    def opposite(self, meeting: BlockedOp) -> list[BlockedOp]:
        """Return the other end of a message, where it waits for the message too."""
        op = meeting.op
        if op.channel is None or op.peer is None:
            return []
        return [m for m in self.waits_in.get(op.peer, ()) if _slot(m.op) == _slot(op)]


def _outline(members: Sequence[int]) -> Hashable:
    """Tell lists of ranks apart, without hashing thousands of them once for each."""
    return len(members), *members[:32], *members[-1:]
