"""The findings for ranks that wait for each other."""

from commsan.analysis.describe import group_name, operation
from commsan.analysis.hangs.cycles import differ_in_tag_or_group
from commsan.analysis.hangs.graph import BlockedOp, Root, WaitGraph
from commsan.analysis.hangs.wording import MESSAGE_FIX, hang
from commsan.model.finding import Finding
from commsan.model.ops import CREATIONS
from commsan.model.ranks import name_ranks

ORDER_FIX = (
    "Issue operations on different groups in the same order on every rank, or issue them all "
    "with async_op=True before waiting on any."
)
_EXCHANGE_FIX = (
    "Post the sends and receives together with batch_isend_irecv, or let one side receive first."
)


def explain_cycle(graph: WaitGraph, root: Root) -> Finding:
    cause, culprits = root.cause, root.ranks
    blocked_ops = sorted(root.blocked_ops, key=lambda b: culprits.isdisjoint(b.waiters))
    mine = blocked_ops[0]
    here = culprits.intersection(mine.waiters) or set(mine.waiters)
    theirs = next((b for b in blocked_ops[1:] if not here.isdisjoint(b.absent)), blocked_ops[-1])
    if differ_in_tag_or_group(blocked_ops):
        send, recv = sorted((b.op for b in blocked_ops), key=lambda op: op.kind != "send")
        ways = [f"with tag {op.tag}" for op in (send, recv)]
        if send.group != recv.group:
            ways = [f"in group {group_name(graph.world, op.group)}" for op in (send, recv)]
        summary = f"rank {send.rank} sends {ways[0]}, rank {recv.rank} receives {ways[1]}"
        fix = "Give the send and its receive the same group and tag."
    elif cause == "p2p.unmatched":
        theirs = next((b for b in blocked_ops if b.op.is_p2p and here & {*b.absent}), theirs)
        owed = "sending to" if theirs.op.kind == "recv" else "receiving from"
        summary = f"{name_ranks(here)} went on to {operation(mine.op)} without {owed} "
        summary += f"{name_ranks(theirs.waiters)}"
        fix = MESSAGE_FIX
        blocked_ops = [theirs, *(b for b in blocked_ops if b is not theirs)]
    else:
        summary = f"{_waits(graph, here, mine)} while {_waits(graph, set(theirs.waiters), theirs)}"
        if len(blocked_ops) > 2:
            summary += f", in a cycle of {len(blocked_ops):,} waits"
        fix = _EXCHANGE_FIX if all(b.op.is_p2p for b in blocked_ops) else ORDER_FIX
        if cause == "group.creation-mismatch":
            fix = "Make the same groups or meshes on every rank, members or not, in the same order."
    return hang(graph, root, blocked_ops, cause=cause, summary=summary, fix=[fix])


def _waits(graph: WaitGraph, ranks: set[int], blocked: BlockedOp) -> str:
    op = blocked.op
    text = f"{name_ranks(ranks, 'waits', 'wait')} in {operation(op)}"
    plain = op.is_p2p or op.kind in CREATIONS
    return text if plain else f"{text} of group {group_name(graph.world, op.group)}"
