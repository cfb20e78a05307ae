"""Finds the cycles in the wait-for graph, and decides which of their ranks are at fault."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise

from commsan.analysis.describe import distinct
from commsan.analysis.hangs.graph import BlockedOp, Root, WaitGraph
from commsan.model.finding import Certainty
from commsan.model.ops import CREATIONS, Channel, Op

_HISTORY_CALLS = 256  # how many of a rank's calls show its usual order
_RECENT_CALLS = 4  # a change of order among this many last calls counts as the cause


def blamed_cycles(graph: WaitGraph, suspects: set[int], certain: set[int]) -> list[Root]:
    """Return each kind of cycle among `suspects` once, however many groups repeat it.

    A root has the operations of the first instance, and the culprits of them all. Nothing can
    release the ranks in `certain`.
    """
    capabilities = graph.world.capabilities
    kinds: dict[Hashable, Root] = {}
    for cycle in _sink_cycles(graph, suspects) if suspects else ():
        inside = distinct(b for rank in sorted(cycle) for b in graph.waits_in[rank])
        blocked_ops = [b for b in inside if not cycle.isdisjoint(b.absent)]
        cause, culprits, clear = _blame(graph, cycle, blocked_ops)
        has_history = capabilities.shows_history and cause != "group.creation-mismatch"
        if has_history and (changed := _changed_order(graph, cycle, culprits)):
            cause, culprits = "deadlock.cycle", changed
        elif cause == "p2p.unmatched" and not differ_in_tag_or_group(blocked_ops):
            # Without a history, the other end may as well have skipped the collective.
            clear = clear and all(_has_new_order(graph.world.ranks[r].ops) for r in culprits)
        certainty: Certainty = "proven" if clear and cycle <= certain else "likely"
        if not capabilities.shows_blocking_op and (free := _maybe_not_waiting(graph, cycle)):
            certainty, culprits = "possible", culprits | free
        root = Root("cycle", set(), blocked_ops, certainty, cause)
        kinds.setdefault((cause, certainty), root).ranks.update(culprits)
    return list(kinds.values())


def _sink_cycles(graph: WaitGraph, ranks: set[int]) -> list[set[int]]:
    """Return the ranks of each cycle among `ranks` that does not itself wait for another cycle."""
    import networkx  # slow to import, and needed only once ranks are deadlocked

    waits: networkx.DiGraph[int | BlockedOp] = networkx.DiGraph()
    waits.add_edges_from((rank, b) for rank in sorted(ranks) for b in graph.waits_in[rank])
    waits.add_edges_from((b, r) for b in graph.blocked_ops for r in b.absent if r in ranks)
    components = list(networkx.strongly_connected_components(waits))
    between = networkx.condensation(waits, components)
    cycles = {number for number, nodes in enumerate(components) if len(nodes) > 1}
    upstream = set()
    for number in networkx.dfs_postorder_nodes(between):
        if any(each in cycles or each in upstream for each in between.successors(number)):
            upstream.add(number)
    sinks = (components[number] for number in sorted(cycles - upstream))
    return [{node for node in nodes if isinstance(node, int)} for nodes in sinks]


def _changed_order(graph: WaitGraph, cycle: set[int], suspects: set[int]) -> set[int]:
    """Return the ranks that have just changed their order of calls, if no suspect has.

    A skipped send and a skipped collective end in the same waits. Only history tells them apart.
    """
    changed = {rank: _has_new_order(graph.world.ranks[rank].ops) for rank in cycle}
    if any(changed[rank] is not False for rank in suspects):
        return set()
    return {rank for rank in cycle if changed[rank]}


def _has_new_order(ops: Sequence[Op]) -> bool | None:
    """Return whether a recent call had another successor than before, or None if it is new."""
    calls = [(op.kind, op.group, op.peer, op.frames) for op in ops[-_HISTORY_CALLS:]]
    followers: dict[Hashable, set[Hashable]] = defaultdict(set)
    novel = []
    for call, following in pairwise(calls):
        novel.append(following not in followers[call] if followers[call] else None)
        followers[call].add(following)
    if any(novel[-_RECENT_CALLS:]):
        return True
    return novel[-1] if novel else None


def _maybe_not_waiting(graph: WaitGraph, cycle: set[int]) -> set[int]:
    """Return the ranks whose last call completed: they may have left the earlier one open."""
    states = (graph.world.ranks[rank] for rank in cycle)
    return {state.rank for state in states if state.ops and state.ops[-1].state == "completed"}


def _blame(
    graph: WaitGraph, cycle: set[int], blocked_ops: list[BlockedOp]
) -> tuple[str, set[int], bool]:
    """Return the cause, the culprits, and whether later arrivals could not change them."""
    if differ_in_tag_or_group(blocked_ops):
        return "p2p.unmatched", cycle, True
    collectives = [b for b in blocked_ops if not b.op.is_p2p]
    gathered = {rank for blocked in collectives for rank in blocked.waiters}
    # A rank that waits for others in a collective may be behind its message, rather than past it.
    past = {rank for b in collectives if gathered.isdisjoint(b.absent) for rank in b.waiters}
    owed = [b for b in blocked_ops if b.op.is_p2p and not b.queued]
    if skipped := {rank for b in owed for rank in _late_partners(graph, b) if rank in past}:
        plain = len(collectives) == 1 and not any(b.takes_any for b in owed)
        return "p2p.unmatched", skipped, plain
    mixed = 0 < len(collectives) < len(blocked_ops)
    voters = collectives if len(collectives) > 1 else blocked_ops
    parties = sorted((cycle.intersection(b.waiters) for b in voters), key=len)
    fewest = [party for party in parties if len(party) == len(parties[0])]
    lead = len(parties[-1]) - len(parties[0])
    undecided = {r for b in blocked_ops for r in b.blockers if not graph.is_blocked(r)}
    creating = any(b.op.kind in CREATIONS for b in blocked_ops)
    cause = "group.creation-mismatch" if creating else "deadlock.cycle"
    return cause, set().union(*fewest), not mixed and (not undecided or lead > len(undecided))


def differ_in_tag_or_group(blocked_ops: list[BlockedOp]) -> bool:
    """Return whether one rank sends and the other receives, but by another tag or group."""
    channels = [b.op.channel for b in blocked_ops if b.op.channel]
    ends = {(channel.sender, channel.receiver) for channel in channels}
    ways = {(b.op.group, b.op.tag) for b in blocked_ops}
    return len(blocked_ops) == len(channels) == len(ways) == 2 and len(ends) == 1


def _late_partners(graph: WaitGraph, blocked: BlockedOp) -> list[int]:
    """Return whom a message waits for. Of many possible senders, those that have sent least."""
    op = blocked.op
    if not blocked.takes_any:
        return blocked.absent
    sent = {}
    for rank in blocked.absent:
        counts = graph.world.ranks[rank].sent or {}
        sent[rank] = counts.get(Channel(op.group, rank, op.rank, op.tag), 0)
    fewest = min(sent.values())
    return [rank for rank, count in sent.items() if count == fewest]
