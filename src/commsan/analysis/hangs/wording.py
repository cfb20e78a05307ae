"""What every hang's finding shows: the waiters' side, their lines and their records."""

from collections.abc import Hashable, Sequence

from commsan.analysis import describe
from commsan.analysis.grouping import grouped_by
from commsan.analysis.hangs.fallout import chain, fallout
from commsan.analysis.hangs.graph import BlockedOp, Root, WaitGraph
from commsan.model.finding import Finding, Side, Site
from commsan.model.lanes import BATCH_TAG
from commsan.model.ops import Op

SHOWN_SIDES = 4
MESSAGE_FIX = "Give every send one receive, under the same condition on both ranks."
HALF_BATCHED = (
    "Only one end uses batch_isend_irecv. Batch both or neither: without device_id in "
    "init_process_group, batched and plain messages travel in different communicators."
)


def _call_and_line(op: Op) -> Hashable:
    """Return what the ranks that share a row of the finding have in common."""
    site = describe.site_of(op)
    return op.kind, op.is_p2p or (op.group, op.seq), site and (site.file, site.line)


def _waiting_side(graph: WaitGraph, party: Sequence[Op]) -> Side:
    op = party[0]
    action = op.kind if op.is_p2p and len(party) > 1 else describe.operation(op)
    if not op.is_p2p and not describe.is_setup(op.group):
        action += f" in group {describe.group_name(graph.world, op.group)}"
    return Side(
        ranks=tuple(sorted({each.rank for each in party})),
        action=action,
        payload=describe.payload(op),
        site=describe.site_of(op),
    )


def _is_half_batched(graph: WaitGraph, op: Op) -> bool:
    """Tell whether both ends have issued a message, but only one of them in a batch."""
    channel, ranks = op.channel, graph.world.ranks
    if channel is None or op.tag not in (0, BATCH_TAG) or op.peer not in ranks:
        return False
    other = channel._replace(tag=0 if op.tag else BATCH_TAG)
    sent = (ranks[channel.sender].sent or {}).get(other, 0)
    received = (ranks[channel.receiver].received or {}).get(other, 0)
    return received > sent if op.kind == "send" else sent > received


def hang(
    graph: WaitGraph,
    root: Root,
    blocked_ops: Sequence[BlockedOp],
    *,
    cause: str,
    summary: str,
    fix: Sequence[str],
    sides: Sequence[Side] = (),
    sites: Sequence[Site] = (),
    notes: Sequence[str] = (),
) -> Finding:
    """Build a root's finding, which shows `blocked_ops` after the culprits' `sides` and `sites`."""
    world, culprits = graph.world, root.ranks
    if odd := next((b.op for b in blocked_ops if _is_half_batched(graph, b.op)), None):
        ends = (odd.rank, odd.peer or 0)
        batching, plain = ends if odd.tag else ends[::-1]
        culprits = set(ends)
        summary = f"rank {batching} puts a message in a batch, and rank {plain} does not"
        cause, fix = "p2p.unmatched", [HALF_BATCHED]
    ops = (op for blocked in blocked_ops for op in blocked.ops)
    parties = list(grouped_by(ops, _call_and_line).values())[:SHOWN_SIDES]
    examples = [party[0] for party in parties]
    waited = describe.sites_for(examples)
    context = [describe.location(world, blocked_ops[0].op), chain(graph, culprits), *notes]
    return Finding(
        cause=cause,
        severity="error",
        certainty=root.certainty,
        summary=summary,
        ranks=tuple(sorted(culprits)),
        hosts=describe.hosts_of(world, culprits),
        sites=describe.distinct_sites([*sites[:2], *waited[:2], *sites[2:], *waited[2:]]),
        evidence=tuple(op.origin for op in examples if op.origin),
        fix=tuple(fix),
        fallout=fallout(graph, culprits),
        attempt=world.attempt,
        context=tuple(filter(None, context)),
        sides=(*sides, *(_waiting_side(graph, party) for party in parties)),
        step=describe.step_of(blocked_ops[0].ops),
    )
