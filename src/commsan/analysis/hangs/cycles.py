"""Hangs in which ranks wait for each other."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise

from commsan.analysis.describe import distinct, group_name, operation
from commsan.analysis.hangs.graph import BlockedOp, WaitGraph
from commsan.analysis.hangs.wording import MESSAGE_FIX, hang
from commsan.model.finding import Certainty, Finding
from commsan.model.ops import CREATIONS, Channel, Op
from commsan.model.ranks import name_ranks

Node = int | BlockedOp

_HISTORY, _RECENT = 256, 4
_ORDER_FIX = (
    "Issue operations on different groups in the same order on every rank, or issue them all "
    "with async_op=True before waiting on any."
)
_EXCHANGE_FIX = (
    "Post the sends and receives together with batch_isend_irecv, or let one side receive first."
)


def knots(graph: WaitGraph, ranks: set[int]) -> list[set[int]]:
    """Return the cycles among `ranks` that do not themselves wait for another cycle."""

    def successors(node: Node) -> Sequence[Node]:
        if isinstance(node, BlockedOp):
            return [rank for rank in node.absent if rank in ranks]
        return graph.waits_in[node]

    # Tarjan's algorithm, without recursion: a pipeline's chain can be thousands of ranks long.
    order: dict[Node, int] = {}
    low: dict[Node, int] = {}
    open_nodes: list[Node] = []
    downstream: set[Node] = set()  # finished nodes that are in a cycle, or lead to one
    found = []
    for start in sorted(ranks):
        path: list[tuple[Node, Iterator[Node]]] = []
        node: Node | None = None if start in order else start
        while node is not None or path:
            if node is not None:
                order[node] = low[node] = len(order)
                open_nodes.append(node)
                path.append((node, iter(successors(node))))
            here, rest = path[-1]
            node = next((each for each in rest if each not in order), None)
            if node is not None:
                continue
            path.pop()
            low[here] = min([low[here], *(low[each] for each in successors(here) if each in low)])
            if low[here] == order[here]:
                component = [open_nodes.pop()]
                while component[-1] != here:
                    component.append(open_nodes.pop())
                follows = any(n in downstream for each in component for n in successors(each))
                if len(component) > 1 and not follows:
                    found.append({each for each in component if isinstance(each, int)})
                if len(component) > 1 or follows:
                    downstream.update(component)
                for each in component:
                    del low[each]
    return found


def deadlock(graph: WaitGraph, cycles: Sequence[set[int]], certain: set[int]) -> list[Finding]:
    """Return one finding for each kind of cycle, however many groups repeat it."""
    kinds: dict[tuple[str, Certainty], tuple[list[BlockedOp], set[int]]] = {}
    for cycle in cycles:
        inside = distinct(m for rank in sorted(cycle) for m in graph.waits_in[rank])
        meetings = [m for m in inside if not cycle.isdisjoint(m.absent)]
        cause, culprits, clear = _blame(graph, cycle, meetings)
        if cause != "group.creation-mismatch" and (strays := _strays(graph, cycle, culprits)):
            cause, culprits = "deadlock.cycle", strays
        elif cause == "p2p.unmatched" and not _are_at_cross_purposes(meetings):
            # Without a history, the other end may as well have skipped the collective.
            clear = clear and all(_has_strayed(graph.world.ranks[rank].ops) for rank in culprits)
        certainty: Certainty = "proven" if clear and cycle <= certain else "likely"
        if graph.world.source != "recording" and (free := _maybe_not_waiting(graph, cycle)):
            certainty, culprits = "possible", culprits | free
        _, blamed = kinds.setdefault((cause, certainty), (meetings, set()))
        blamed |= culprits
    return [
        _finding(graph, cause, certainty, meetings, culprits)
        for (cause, certainty), (meetings, culprits) in kinds.items()
    ]


def _strays(graph: WaitGraph, cycle: set[int], suspects: set[int]) -> set[int]:
    """Return the ranks that have just left their usual path, if the suspects have kept to theirs.

    A skipped send and a skipped collective end in the same waits. Only history tells them apart.
    """
    if graph.world.source != "recording":
        return set()
    strayed = {rank: _has_strayed(graph.world.ranks[rank].ops) for rank in cycle}
    if any(strayed[rank] is not False for rank in suspects):
        return set()
    return {rank for rank in cycle if strayed[rank]}


def _has_strayed(ops: Sequence[Op]) -> bool | None:
    """Return whether a recent call was followed by a new one, or None if all is new."""
    calls = [(op.kind, op.group, op.peer, op.frames) for op in ops[-_HISTORY:]]
    followers: dict[Hashable, set[Hashable]] = defaultdict(set)
    novel = []
    for call, following in pairwise(calls):
        novel.append(following not in followers[call] if followers[call] else None)
        followers[call].add(following)
    if any(novel[-_RECENT:]):
        return True
    return novel[-1] if novel else None


def _maybe_not_waiting(graph: WaitGraph, cycle: set[int]) -> set[int]:
    """Return the ranks whose last call completed: they may have left the earlier one open."""
    states = (graph.world.ranks[rank] for rank in cycle)
    return {state.rank for state in states if state.ops and state.ops[-1].state == "completed"}


def _blame(
    graph: WaitGraph, cycle: set[int], meetings: list[BlockedOp]
) -> tuple[str, set[int], bool]:
    """Return the cause, the culprits, and whether later arrivals could not change them."""
    if _are_at_cross_purposes(meetings):
        return "p2p.unmatched", cycle, True
    collectives = [m for m in meetings if not m.op.is_p2p]
    gathered = {rank for meeting in collectives for rank in meeting.waiters}
    # A rank that waits for others in a collective may be behind its message, rather than past it.
    past = {rank for m in collectives if gathered.isdisjoint(m.absent) for rank in m.waiters}
    owed = [m for m in meetings if m.op.is_p2p and not m.queued]
    if skipped := {rank for m in owed for rank in _debtors(graph, m) if rank in past}:
        plain = len(collectives) == 1 and not any(m.takes_any for m in owed)
        return "p2p.unmatched", skipped, plain
    mixed = 0 < len(collectives) < len(meetings)
    voters = collectives if len(collectives) > 1 else meetings
    parties = sorted((cycle.intersection(m.waiters) for m in voters), key=len)
    fewest = [party for party in parties if len(party) == len(parties[0])]
    lead = len(parties[-1]) - len(parties[0])
    undecided = {r for m in meetings for r in m.blockers if not graph.is_blocked(r)}
    creating = any(m.op.kind in CREATIONS for m in meetings)
    cause = "group.creation-mismatch" if creating else "deadlock.cycle"
    return cause, set().union(*fewest), not mixed and (not undecided or lead > len(undecided))


def _are_at_cross_purposes(meetings: list[BlockedOp]) -> bool:
    """Return whether one rank sends and the other receives, but by another tag or group."""
    channels = [m.op.channel for m in meetings if m.op.channel]
    ends = {(channel.sender, channel.receiver) for channel in channels}
    ways = {(m.op.group, m.op.tag) for m in meetings}
    return len(meetings) == len(channels) == len(ways) == 2 and len(ends) == 1


def _debtors(graph: WaitGraph, meeting: BlockedOp) -> list[int]:
    """Return who owes a message: for a receive from any rank, those that have sent the fewest."""
    op = meeting.op
    if not meeting.takes_any:
        return meeting.absent
    sent = Counter[int]()
    for rank in meeting.absent:
        counts = graph.world.ranks[rank].sent or {}
        sent[rank] = counts.get(Channel(op.group, rank, op.rank, op.tag), 0)
    fewest = min(sent.values())
    return [rank for rank, count in sent.items() if count == fewest]


def _finding(
    graph: WaitGraph,
    cause: str,
    certainty: Certainty,
    meetings: list[BlockedOp],
    culprits: set[int],
) -> Finding:
    meetings = sorted(meetings, key=lambda m: culprits.isdisjoint(m.waiters))
    mine = meetings[0]
    here = culprits.intersection(mine.waiters) or set(mine.waiters)
    theirs = next((m for m in meetings[1:] if not here.isdisjoint(m.absent)), meetings[-1])
    if _are_at_cross_purposes(meetings):
        send, recv = sorted((m.op for m in meetings), key=lambda op: op.kind != "send")
        ways = [f"with tag {op.tag}" for op in (send, recv)]
        if send.group != recv.group:
            ways = [f"in group {group_name(graph.world, op.group)}" for op in (send, recv)]
        summary = f"rank {send.rank} sends {ways[0]}, rank {recv.rank} receives {ways[1]}"
        fix = "Give the send and its receive the same group and tag."
    elif cause == "p2p.unmatched":
        theirs = next((m for m in meetings if m.op.is_p2p and here & {*m.absent}), theirs)
        owed = "sending to" if theirs.op.kind == "recv" else "receiving from"
        summary = f"{name_ranks(here)} went on to {operation(mine.op)} without {owed} "
        summary += f"{name_ranks(theirs.waiters)}"
        fix = MESSAGE_FIX
        meetings = [theirs, *(m for m in meetings if m is not theirs)]
    else:
        summary = f"{_waits(graph, here, mine)} while {_waits(graph, set(theirs.waiters), theirs)}"
        if len(meetings) > 2:
            summary += f", in a cycle of {len(meetings):,} waits"
        fix = _EXCHANGE_FIX if all(m.op.is_p2p for m in meetings) else _ORDER_FIX
        if cause == "group.creation-mismatch":
            fix = "Make the same groups or meshes on every rank, members or not, in the same order."
    return hang(
        graph, meetings, culprits, cause=cause, certainty=certainty, summary=summary, fix=[fix]
    )


def _waits(graph: WaitGraph, ranks: set[int], meeting: BlockedOp) -> str:
    op = meeting.op
    text = f"{name_ranks(ranks, 'waits', 'wait')} in {operation(op)}"
    plain = op.is_p2p or op.kind in CREATIONS
    return text if plain else f"{text} of group {group_name(graph.world, op.group)}"
