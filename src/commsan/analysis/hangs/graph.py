"""The wait-for graph: ranks wait in operations, and operations wait for ranks."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from commsan.analysis.describe import backend_of, members_of
from commsan.model.backends import traits_of
from commsan.model.finding import Certainty
from commsan.model.lanes import CONNECT
from commsan.model.ops import ANY_SOURCE, CREATIONS, ROOTED, SYNCHRONISING, Op, RankState, World

Progress = Literal["absent", "queued", "present", "passed"]
RootKind = Literal[
    "exited",  # they exited or died without making the call
    "extra-call",  # they make a call after most ranks have finished
    "device",  # every rank made the call, and their devices are behind
    "cycle",  # they wait for ranks that wait for them
    "absent",  # they wait for no one, and have not made the call
    "silent",  # they left no record
    "unexplained",  # no rank is known to be absent
]

_OPEN = ("issued", "started")
_COMPARED_MEMBERS = 32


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
        """Any one rank may release it. That goes too for a message whose peer is not known."""
        return self.op.is_p2p and self.op.peer == ANY_SOURCE


class Root(NamedTuple):
    """The ranks at the bottom of a chain of waits, and the operations that they hold up."""

    kind: RootKind
    ranks: set[int]
    blocked_ops: list[BlockedOp]
    certainty: Certainty
    cause: str = ""  # of a cycle, which can come about in several ways


class Hop(NamedTuple):
    """How many waits lie between a rank and a culprit, and the operation that the rank is in."""

    distance: int
    blocked: BlockedOp | None  # None for a culprit


class _Wait(NamedTuple):
    """The waiters of an operation that need the same ranks: its root, or all the others."""

    blocked: BlockedOp
    is_root: bool


def _slot(op: Op) -> Hashable:
    """Return what a rank's part has in common with its partners' parts."""
    return (op.channel, op.seq, op.tag) if op.is_p2p else (op.group, op.seq)


class WaitGraph:
    """Who waits for whom in one world, whichever source the world was read from.

    `waits_in` leads from a rank to the operations that block it, and `BlockedOp.blockers` from an
    operation to the ranks that it still needs. `awaited_in` is the reverse of the latter. Going
    through operations keeps the graph linear, where n ranks that wait for m would need n * m edges.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.waits_in: dict[int, list[BlockedOp]] = defaultdict(list)
        self.awaited_in: dict[int, list[BlockedOp]] = defaultdict(list)
        self._backlogs: dict[int, dict[Hashable, Op]] = {}
        by_slot: dict[Hashable, BlockedOp] = defaultdict(lambda: BlockedOp([]))
        for rank, state in sorted(world.ranks.items()):
            if self.is_gone(rank):
                continue
            for op in state.blocked_in:
                own = rank if op.is_p2p or op.seq is None else _outline(op.members or ())
                blocked = by_slot[_slot(op), op.is_p2p and op.kind, own]
                if not blocked.ops or blocked.ops[-1].rank != rank:
                    blocked.ops.append(op)
                    self.waits_in[rank].append(blocked)
        self.blocked_ops = list(by_slot.values())
        for blocked in self.blocked_ops:
            self._classify_peers(blocked)
            for rank in blocked.blockers:
                self.awaited_in[rank].append(blocked)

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
            first = min((op.turn for op in state.blocked_in), default=None)
            self._backlogs[rank] = {
                _slot(op): op
                for op in reversed(state.ops)
                if first is not None and op.turn > first and op.state == "issued"
                if op.index not in heads and op.batch not in batches
                if all(traits_of(name).runs_ahead for name in backend_of(self.world, op).split("/"))
            }
        return self._backlogs[rank]

    def is_queued(self, op: Op) -> bool:
        return _slot(op) in self.backlog(op.rank)

    def _classify_peers(self, blocked: BlockedOp) -> None:
        """Sort the partners that do not wait in an operation by how far they have come."""
        op, here = blocked.op, set(blocked.waiters)
        for rank in self.partners(op):
            state = self.world.ranks.get(rank)
            if rank in here:
                continue
            if state is None:
                blocked.unknown.append(rank)
                continue
            progress = (self._at_message if op.is_p2p else self._at_collective)(state, op)
            if progress in ("absent", "queued"):
                blocked.absent.append(rank)
            if progress == "queued":
                blocked.queued.append(rank)
            elif progress == "passed":
                blocked.passed.append(rank)
        is_met = blocked.takes_any and self._has_partner(op, blocked.absent)
        if is_met or (blocked.passed and op.kind in SYNCHRONISING):
            blocked.absent, blocked.queued, blocked.unknown = [], [], []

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
        if state.issued.get(op.group, 0) < seq or state.status == "died" or state.is_frozen:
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
            (op.kind, op.peer, op.group, op.tag) == ("recv", ANY_SOURCE, send.group, send.tag)
            for op in _unfinished(state)
        )

    def _has_partner(self, end: Op, ranks: Iterable[int]) -> bool:
        wanted = ("send" if end.kind == "recv" else "recv", end.group, end.tag)
        return any(
            (op.kind, op.group, op.tag) == wanted and op.peer in (end.rank, ANY_SOURCE)
            for rank in ranks
            for op in _unfinished(self.world.ranks[rank])
        )

    def deadlocked(self, *, certain: bool = False) -> set[int]:
        """Return the ranks that stay blocked even if every rank that can move does its part.

        With `certain`, a rank counts as free where there is doubt: its record is not settled, or
        its operation may finish without the member that is absent.
        """
        waiters: dict[_Wait, list[int]] = defaultdict(list)
        for blocked in self.blocked_ops:
            as_root, as_member = _Wait(blocked, True), _Wait(blocked, False)
            for op in blocked.ops:
                waiters[as_root if op.peer == op.rank else as_member].append(op.rank)
        ranks_needed: dict[_Wait, int] = {}
        needed_by: dict[int, list[_Wait]] = defaultdict(list)
        for wait in waiters:
            blockers = self._needed(wait) if certain else wait.blocked.blockers
            ranks_needed[wait] = min(len(blockers), 1) if wait.blocked.takes_any else len(blockers)
            for rank in blockers:
                needed_by[rank].append(wait)
        waits_left = {rank: len(waits) for rank, waits in self.waits_in.items() if waits}
        if certain:
            waits_left = {rank: n for rank, n in waits_left.items() if self.is_settled(rank)}
        # A free rank does its part in each wait that needs it, and a wait that ends frees ranks.
        free = deque(r for r in needed_by if r not in waits_left and not self.is_gone(r))
        ended = deque(wait for wait, count in ranks_needed.items() if not count)
        while free or ended:
            for wait in needed_by[free.popleft()] if free else ():
                ranks_needed[wait] -= 1
                if not ranks_needed[wait]:
                    ended.append(wait)
            for rank in waiters[ended.popleft()] if ended else ():
                if rank in waits_left:
                    waits_left[rank] -= 1
                    if not waits_left[rank]:
                        del waits_left[rank]
                        free.append(rank)
        return set(waits_left)

    def _needed(self, wait: _Wait) -> list[int]:
        """Return the blockers without which a waiter cannot finish, whatever the algorithm."""
        blocked, op = wait.blocked, wait.blocked.op
        blockers = [rank for rank in blocked.blockers if not self._may_overtake(rank, blocked)]
        if blocked.takes_any and len(blockers) < len(blocked.blockers):
            return []
        if op.kind not in ROOTED or len(blockers) + 1 == len(members_of(self.world, op.group)) == 2:
            return blockers
        if wait.is_root:
            return [] if op.kind == "broadcast" else blockers
        return [op.peer] if op.peer is not None and op.peer in blockers else []

    def _may_overtake(self, rank: int, blocked: BlockedOp) -> bool:
        """Tell whether a host could still make a call that its blocked device need not hold up."""
        state, op = self.world.ranks.get(rank), blocked.op
        if state is None or not state.host_is_free or rank in blocked.queued:
            return False
        # One communicator runs its operations in order, whichever streams they are on.
        peer = op.rank if op.is_p2p else None
        return not any(
            (each.group, each.peer if each.is_p2p else None, each.tag) == (op.group, peer, op.tag)
            for each in state.blocked_in
        )

    def behind(self, culprits: Iterable[int]) -> dict[int, Hop]:
        """Return the ranks that culprits hold up, with the culprits themselves.

        A rank with no record is taken to wait in any held-up operation that needs it.
        """
        found = dict.fromkeys(sorted(culprits), Hop(0, None))
        queue, visited = deque(found), set()
        while queue:
            rank = queue.popleft()
            distance = found[rank].distance + 1
            shared = [b for b in self.waits_in.get(rank, ()) if distance == 1 or not b.absent]
            shared += [other for b in shared for other in self.opposite(b)]
            for blocked in (*self.awaited_in.get(rank, ()), *shared):
                if blocked not in visited:
                    visited.add(blocked)
                    hop = Hop(distance, blocked)
                    for waiter in (*blocked.waiters, *blocked.unknown):
                        if waiter not in found:
                            found[waiter] = hop
                            queue.append(waiter)
        return found

    def opposite(self, blocked: BlockedOp) -> list[BlockedOp]:
        """Return the other end of a message, where it waits for the message too."""
        op = blocked.op
        if op.channel is None or op.peer is None:
            return []
        return [b for b in self.waits_in.get(op.peer, ()) if _slot(b.op) == _slot(op)]


def _unfinished(state: RankState) -> tuple[Op, ...]:
    return *state.blocked_in, *(op for op in state.ops if op.state in _OPEN)


def _outline(members: Sequence[int]) -> Hashable:
    """Tell lists of ranks apart, without hashing thousands of them once for each."""
    return len(members), *members[:_COMPARED_MEMBERS], *members[-1:]
