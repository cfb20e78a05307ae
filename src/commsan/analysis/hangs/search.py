"""Follow the wait-for graph to its roots."""

from collections.abc import Collection, Iterable

from commsan.analysis.describe import distinct
from commsan.analysis.hangs.absences import absence, extra_call
from commsan.analysis.hangs.cycles import deadlock, knots
from commsan.analysis.hangs.fallout import fallout
from commsan.analysis.hangs.graph import BlockedOp, WaitGraph
from commsan.analysis.hangs.stalls import laggards, stalled_device, unexplained
from commsan.model.finding import Certainty, Fallout, Finding
from commsan.model.lanes import CONNECT
from commsan.model.ops import OVERWRITTEN, World


def hang_fallout(world: World, culprits: Iterable[int]) -> tuple[Fallout, ...]:
    """Return the ranks that wait for `culprits`, or in an operation with them, near ones first."""
    return fallout(WaitGraph(world), set(culprits))


def stuck_for_good(world: World) -> set[int]:
    """Return the ranks that nothing can release, whoever is to blame for it."""
    return WaitGraph(world).doomed(certain=True)


def find_hangs(world: World, explained: Collection[int] = ()) -> list[Finding]:
    """Return the roots of all waiting, the most certain first.

    What waits behind the `explained` ranks, whose fault is already known, is left out.
    """
    search = _Search(WaitGraph(world), explained)
    if not search.graph.meetings:
        return []
    search.departures()
    search.stalls()
    search.cycles()
    search.absences()
    if world.source != "recording":
        search.leftovers()
    return sorted(search.findings, key=lambda finding: finding.certainty != "proven")


class _Search:
    """Tries the kinds of root from the firmest down, each on what is still unexplained."""

    def __init__(self, graph: WaitGraph, explained: Collection[int]) -> None:
        self.graph, self.world = graph, graph.world
        self.findings: list[Finding] = []
        self.held = set(graph.behind(explained))
        self.known = frozenset(self.held)
        self.doomed, self.certain = graph.doomed(), graph.doomed(certain=True)

    def _add(self, finding: Finding) -> None:
        self.findings.append(finding)
        self.held.update(self.graph.behind(finding.ranks))

    def _awaiting(self, ranks: Iterable[int]) -> list[BlockedOp]:
        return list(distinct(m for rank in ranks for m in self.graph.awaited_in[rank]))

    def _unexplained(self) -> list[BlockedOp]:
        return [m for m in self.graph.meetings if self.held.isdisjoint(m.waiters)]

    def departures(self) -> None:
        graph = self.graph
        gone = [r for r in sorted(graph.awaited_in) if graph.is_gone(r) and r not in self.known]
        # Once one rank has died, others leave because of it.
        gone = [rank for rank in gone if self.world.ranks[rank].status == "died"] or gone
        meetings = [m for m in self._awaiting(gone) if not self.doomed.isdisjoint(m.waiters)]
        # A receive from any rank is the fault of those that left only if no other is to blame.
        meetings = [m for m in meetings if not m.takes_any or all(map(graph.is_gone, m.blockers))]
        extra = [meeting for meeting in meetings if self._is_extra_call(meeting)]
        if meetings and len(extra) == len(meetings):
            self._add(extra_call(graph, extra, self._certainty(extra)))
        elif meetings := [meeting for meeting in meetings if meeting not in extra]:
            culprits = set(gone).intersection(rank for m in meetings for rank in m.absent)
            self._add(absence(graph, culprits, meetings, self._certainty(meetings)))

    def _votes(self, meeting: BlockedOp) -> tuple[int, int, int]:
        """Return how many members made a call, finished without it, and may yet do either."""
        op, ranks = meeting.op, self.world.ranks
        gone = [rank for rank in meeting.absent if self.graph.is_gone(rank)]
        is_vote = not op.is_p2p and op.kind not in (CONNECT, "init_process_group")
        if not is_vote or not all(ranks[rank].has_finished for rank in gone):
            return 1, 0, 0
        callers = len(self.graph.partners(op)) - len(meeting.blockers)
        return max(callers, len(meeting.ops)), len(gone), len(meeting.blockers) - len(gone)

    def _is_extra_call(self, meeting: BlockedOp) -> bool:
        callers, finished, undecided = self._votes(meeting)
        if finished > callers or callers >= finished + undecided:
            return finished > callers
        # The launcher may end the others before they show their side. A rank that has made this
        # call before is more likely to be in a loop that somebody has left early.
        op = meeting.op
        earlier = (each for each in self.world.ranks[op.rank].ops if each.index < op.index)
        return all(each.frames != op.frames for each in earlier)

    def _certainty(self, meetings: list[BlockedOp]) -> Certainty:
        def is_proven(meeting: BlockedOp) -> bool:
            callers, finished, undecided = self._votes(meeting)
            is_decided = callers >= finished + undecided or finished > callers + undecided
            is_one_sender = not meeting.takes_any or len(meeting.absent) == 1
            return is_decided and is_one_sender and not self.certain.isdisjoint(meeting.waiters)

        return "proven" if all(map(is_proven, meetings)) else "likely"

    def stalls(self) -> None:
        stalls = {}
        for meeting in self.graph.meetings:
            ranks = [rank for rank in laggards(self.graph, meeting) if rank not in self.held]
            if ranks and self.world.source != "recording":
                stalls[meeting] = ranks
        if stalls:
            self._add(stalled_device(self.graph, stalls))

    def cycles(self) -> None:
        suspects = self.doomed - self.held
        if self.world.source != "recording":
            # Which unfinished operation really holds a rank is a guess there, so a cycle that
            # also waits for an idle rank is better explained by that rank.
            suspects -= set(self.graph.behind(self._idle()))
            meetings = self.graph.meetings
            suspects -= {op.rank for m in meetings if m.op.kind == OVERWRITTEN for op in m.ops}
        for finding in deadlock(self.graph, knots(self.graph, suspects), self.certain):
            self._add(finding)

    def _idle(self) -> list[int]:
        graph = self.graph
        return [
            rank
            for rank, meetings in sorted(graph.awaited_in.items())
            if meetings and rank in self.world.ranks and rank not in self.held
            if not graph.is_blocked(rank) and not graph.is_gone(rank)
        ]

    def absences(self) -> None:
        idle = self._idle()
        if self.world.source == "recording":  # a rank may still be on its way to another hang
            wanted = {rank for meeting in self._unexplained() for rank in meeting.absent}
            idle = [rank for rank in idle if rank in wanted]
        self.held.update(self.graph.behind(idle))
        silent = self._silent()
        if idle or silent:
            weak = not idle and (len(silent) > 1 or not self.world.unreadable.isdisjoint(silent))
            culprits = [*idle, *silent]
            meetings = self._awaiting(culprits)
            self._add(absence(self.graph, culprits, meetings, "possible" if weak else "likely"))

    def _silent(self) -> list[int]:
        """Return the fewest ranks without a record that explain the rest of the waiting."""
        graph, world = self.graph, self.world
        if world.source != "recording" and 2 * len(world.ranks) < (world.size or 0):
            return []
        # Where there are messages, a silent rank may be waiting for a known culprit unseen.
        if self.held and world.source != "recording" and any(m.op.is_p2p for m in graph.meetings):
            return []
        blamed: list[int] = []
        for alone in (True, False):
            leaves = [m for m in self._unexplained() if not m.absent]
            suspects = [[r for r in m.unknown if r not in world.unreadable] for m in leaves]
            ranks = {rank for each in suspects if len(each) == 1 or not alone for rank in each}
            blamed += sorted(ranks)
            self.held.update(graph.behind(ranks))
        if self.held:
            return blamed
        # A rank that began to write its record was alive, so it is the last to be suspected.
        damaged = {rank for m in graph.meetings if not m.absent for rank in m.unknown}
        missing = {rank for m in graph.meetings for rank in m.unknown} - world.unreadable
        return sorted(missing if damaged and missing else damaged)

    def leftovers(self) -> None:
        meetings = [m for m in self._unexplained() if not m.absent or m.op.kind == OVERWRITTEN]
        if paired := [meeting for meeting in meetings if meeting.op.seq is not None]:
            meetings = paired
        if paired or (meetings and not self.held):
            self.findings.append(unexplained(self.graph, meetings))
