"""What every hang's finding shows: the waiters' side, their lines and their records."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

from commsan.analysis import describe
from commsan.analysis.hangs.fallout import chain, fallout
from commsan.analysis.hangs.graph import BlockedOp, WaitGraph
from commsan.model.finding import Certainty, Finding, Side, Site
from commsan.model.lanes import BATCH_TAG
from commsan.model.ops import Op

SHOWN = 4
MESSAGE_FIX = "Give every send one receive, under the same condition on both ranks."
HALF_BATCHED = (
    "Only one end uses batch_isend_irecv. Batch both or neither: without device_id in "
    "init_process_group, batched and plain messages travel in different communicators."
)


def alike(ops: Iterable[Op]) -> list[list[Op]]:
    """Gather ranks that wait in the same call from the same line, as far as can be shown."""
    parties: dict[Hashable, list[Op]] = defaultdict(list)
    for op in ops:
        site = describe.site_of(op)
        parties[op.kind, op.is_p2p or (op.group, op.seq), site and (site.file, site.line)].append(
            op
        )
    return list(parties.values())[:SHOWN]


def waiting_side(graph: WaitGraph, party: Sequence[Op]) -> Side:
    op = party[0]
    action = op.kind if op.is_p2p and len(party) > 1 else describe.operation(op)
    if not op.is_p2p and not op.group.startswith("@"):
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
    meetings: Sequence[BlockedOp],
    culprits: Collection[int],
    *,
    cause: str,
    certainty: Certainty,
    summary: str,
    fix: Sequence[str],
    sides: Sequence[Side] = (),
    sites: Sequence[Site] = (),
    notes: Sequence[str] = (),
) -> Finding:
    """Build a finding about `meetings`. `sides` and `sites` are the culprits', and come first."""
    world = graph.world
    if odd := next((m.op for m in meetings if _is_half_batched(graph, m.op)), None):
        culprits = (odd.rank, odd.peer or 0)
        batching, plain = culprits if odd.tag else culprits[::-1]
        summary = f"rank {batching} puts a message in a batch, and rank {plain} does not"
        cause, fix = "p2p.unmatched", [HALF_BATCHED]
    parties = alike(op for meeting in meetings for op in meeting.ops)
    examples = [party[0] for party in parties]
    waited = describe.sites_for(examples)
    return Finding(
        cause=cause,
        severity="error",
        certainty=certainty,
        summary=summary,
        ranks=tuple(sorted(culprits)),
        hosts=describe.hosts_of(world, culprits),
        sites=describe.distinct_sites([*sites[:2], *waited[:2], *sites[2:], *waited[2:]]),
        evidence=tuple(op.origin for op in examples if op.origin),
        fix=tuple(fix),
        fallout=fallout(graph, culprits),
        attempt=world.attempt,
        context=tuple(
            filter(None, [describe.place(world, meetings[0].op), chain(graph, culprits), *notes])
        ),
        sides=(*sides, *(waiting_side(graph, party) for party in parties)),
    )
