"""Follows the wait-for graph to its roots. Every source's hangs are decided here."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from commsan.analysis.describe import distinct
from commsan.analysis.hangs.cycles import blamed_cycles
from commsan.analysis.hangs.graph import BlockedOp, Root, RootKind, WaitGraph
from commsan.model.backends import LIBNCCL
from commsan.model.finding import Certainty
from commsan.model.lanes import CONNECT
from commsan.model.ops import OVERWRITTEN, SYNCHRONISING


class _Votes(NamedTuple):
    """How many members made a call, finished without it, and may yet do either."""

    callers: int
    finished: int = 0
    undecided: int = 0


def find_roots(graph: WaitGraph, explained: Collection[int] = ()) -> list[Root]:
    """Return the roots of all waiting, leaving out what waits behind the `explained` ranks."""
    if not graph.blocked_ops:
        return []
    search = _Search(graph, explained)
    search.find_exits()
    if graph.world.capabilities.shows_device_progress:
        search.find_stalled_devices()
    search.find_cycles()
    search.find_absences()
    if not graph.world.capabilities.is_live:
        search.find_unexplained()
    return search.roots


def _has_unknown_peer(blocked: BlockedOp) -> bool:
    """NCCL's first message to a peer waits for just that one, but does not say which it is."""
    return blocked.takes_any and blocked.op.backend == LIBNCCL and len(blocked.blockers) > 1


class _Search:
    """Tries the kinds of root from the firmest down, each on what is still unexplained."""

    def __init__(self, graph: WaitGraph, explained: Collection[int]) -> None:
        self.graph, self.world, self.capabilities = graph, graph.world, graph.world.capabilities
        self.roots: list[Root] = []
        self.held = set(graph.behind(explained))  # the ranks whose waits are explained so far
        self.known = frozenset(self.held)
        self.deadlocked, self.certain = graph.deadlocked(), graph.deadlocked(certain=True)

    def _add(self, root: Root) -> None:
        self.roots.append(root)
        self.held.update(self.graph.behind(root.ranks))

    def _awaiting(self, ranks: Iterable[int]) -> list[BlockedOp]:
        return list(distinct(each for rank in ranks for each in self.graph.awaited_in[rank]))

    def _unexplained(self) -> list[BlockedOp]:
        return [each for each in self.graph.blocked_ops if self.held.isdisjoint(each.waiters)]

    def find_exits(self) -> None:
        graph = self.graph
        gone = [r for r in sorted(graph.awaited_in) if graph.is_gone(r) and r not in self.known]
        # Once one rank has died, others leave because of it.
        gone = [rank for rank in gone if self.world.ranks[rank].status == "died"] or gone
        stuck = [
            blocked
            for blocked in self._awaiting(gone)
            if not self.deadlocked.isdisjoint(blocked.waiters)
            # A receive from any rank is the fault of those that left only if no other is to blame.
            if not blocked.takes_any or all(map(graph.is_gone, blocked.blockers))
        ]
        extra = [blocked for blocked in stuck if self._is_extra_call(blocked)]
        if stuck and len(extra) == len(stuck):
            callers = {rank for blocked in extra for rank in blocked.waiters}
            self._add(Root("extra-call", callers, extra, self._certainty(extra)))
        elif stuck := [blocked for blocked in stuck if blocked not in extra]:
            culprits = set(gone).intersection(rank for each in stuck for rank in each.absent)
            self._add(Root("exited", culprits, stuck, self._certainty(stuck)))

    def _votes(self, blocked: BlockedOp) -> _Votes:
        op, ranks = blocked.op, self.world.ranks
        gone = [rank for rank in blocked.absent if self.graph.is_gone(rank)]
        is_vote = not op.is_p2p and op.kind not in (CONNECT, "init_process_group", "new_comm")
        if not is_vote or not all(ranks[rank].has_finished for rank in gone):
            return _Votes(callers=1)
        callers = len(self.graph.partners(op)) - len(blocked.blockers)
        return _Votes(max(callers, len(blocked.ops)), len(gone), len(blocked.blockers) - len(gone))

    def _is_extra_call(self, blocked: BlockedOp) -> bool:
        callers, finished, undecided = self._votes(blocked)
        if finished > callers or callers >= finished + undecided:
            return finished > callers
        # The launcher may end the others before they show their side. A rank that has made this
        # call before is more likely to be in a loop that somebody has left early.
        op = blocked.op
        earlier = (each for each in self.world.ranks[op.rank].ops if each.turn < op.turn)
        return all(each.frames != op.frames for each in earlier)

    def _certainty(self, blocked_ops: list[BlockedOp]) -> Certainty:
        def is_proven(blocked: BlockedOp) -> bool:
            callers, finished, undecided = self._votes(blocked)
            is_decided = callers >= finished + undecided or finished > callers + undecided
            is_one_sender = not blocked.takes_any or len(blocked.absent) == 1
            return is_decided and is_one_sender and not self.certain.isdisjoint(blocked.waiters)

        if all(map(_has_unknown_peer, blocked_ops)):
            return "possible"
        return "proven" if all(map(is_proven, blocked_ops)) else "likely"

    def find_stalled_devices(self) -> None:
        stalled, culprits = [], set[int]()
        for blocked in self.graph.blocked_ops:
            if ranks := set(self._devices_behind(blocked)) - self.held:
                stalled.append(blocked)
                culprits |= ranks
        if stalled:
            holds_others = len(self.graph.behind(culprits)) > len(culprits)
            self._add(Root("device", culprits, stalled, "likely" if holds_others else "possible"))

    def _devices_behind(self, blocked: BlockedOp) -> list[int]:
        """Return the ranks whose devices are behind the others in an operation that all issued."""
        graph = self.graph
        if blocked.absent:
            return []
        if blocked.passed:
            behind = blocked.waiters if len(blocked.ops) <= len(blocked.passed) else []
            if blocked.op.kind in SYNCHRONISING:
                return behind
        else:
            ops = [*blocked.ops, *(op for other in graph.opposite(blocked) for op in other.ops)]
            begun = any(op.state == "started" for op in ops)
            behind = [op.rank for op in blocked.ops if begun and op.state == "issued"]
        # A device that waits for someone in an earlier operation is late for a reason.
        return [r for r in behind if not any(b.absent or b.unknown for b in graph.waits_in[r])]

    def find_cycles(self) -> None:
        suspects = self.deadlocked - self.held
        if not self.capabilities.shows_blocking_op:
            # Which unfinished operation really holds a rank is a guess, so a cycle that also
            # waits for an idle rank is better explained by that rank.
            suspects -= set(self.graph.behind(self._idle()))
            overwritten = (each for each in self.graph.blocked_ops if each.op.kind == OVERWRITTEN)
            suspects -= {rank for each in overwritten for rank in each.waiters}
        for cycle in blamed_cycles(self.graph, suspects, self.certain):
            self._add(cycle)

    def _idle(self) -> list[int]:
        graph = self.graph
        return [
            rank
            for rank, blocked_ops in sorted(graph.awaited_in.items())
            if blocked_ops and rank in self.world.ranks and rank not in self.held
            if not graph.is_blocked(rank) and not graph.is_gone(rank)
        ]

    def find_absences(self) -> None:
        idle = self._idle()
        if self.capabilities.is_live:  # a rank may still be on its way to another hang
            wanted = {rank for blocked in self._unexplained() for rank in blocked.absent}
            idle = [rank for rank in idle if rank in wanted]
        self.held.update(self.graph.behind(idle))
        silent = self._silent() if self.capabilities.silence_is_evidence else []
        if culprits := [*idle, *silent]:
            weak = not idle and (len(silent) > 1 or not self.world.unreadable.isdisjoint(silent))
            weak |= all(map(_has_unknown_peer, self._awaiting(culprits)))
            kind: RootKind = "absent" if idle else "silent"
            certainty: Certainty = "possible" if weak else "likely"
            self._add(Root(kind, set(culprits), self._awaiting(culprits), certainty))

    def _silent(self) -> list[int]:
        """Return the fewest ranks without a record that explain the rest of the waiting."""
        graph, world = self.graph, self.world
        if not self.capabilities.covers_every_rank:
            if 2 * len(world.ranks) < (world.size or 0):
                return []  # most records are missing, so they were simply not gathered
            # Where there are messages, a silent rank may be waiting for a known culprit unseen.
            if self.held and any(each.op.is_p2p for each in graph.blocked_ops):
                return []
        blamed: list[int] = []
        for alone in (True, False):
            leaves = [each for each in self._unexplained() if not each.absent]
            suspects = [[r for r in each.unknown if r not in world.unreadable] for each in leaves]
            ranks = {rank for each in suspects if len(each) == 1 or not alone for rank in each}
            blamed += sorted(ranks)
            self.held.update(graph.behind(ranks))
        if self.held:
            return blamed
        # A rank that began to write its record was alive, so it is the last to be suspected.
        damaged = {rank for each in graph.blocked_ops if not each.absent for rank in each.unknown}
        missing = {rank for each in graph.blocked_ops for rank in each.unknown} - world.unreadable
        return sorted(missing if damaged and missing else damaged)

    def find_unexplained(self) -> None:
        rest = [b for b in self._unexplained() if not b.absent or b.op.kind == OVERWRITTEN]
        paired = [blocked for blocked in rest if blocked.op.seq is not None]
        if paired or (rest and not self.held):
            self.roots.append(Root("unexplained", set(), paired or rest, "possible"))
