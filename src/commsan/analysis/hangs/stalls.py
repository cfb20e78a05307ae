"""The findings for a call that every rank made: a device does not finish it, or the fabric."""

from msgspec.structs import replace

from commsan.analysis.describe import backend_of, distinct, operation
from commsan.analysis.hangs.fallout import fallout
from commsan.analysis.hangs.graph import Root, WaitGraph
from commsan.analysis.hangs.wording import HALF_BATCHED, hang
from commsan.model.backends import traits_of
from commsan.model.finding import Finding, Side
from commsan.model.ops import OVERWRITTEN, ROOTED
from commsan.model.ranks import name_ranks

_UNRECORDED = {"all_to_all": "splits", **dict.fromkeys(ROOTED, "root")}


def explain_stalled_device(graph: WaitGraph, root: Root) -> Finding:
    culprits, first = root.ranks, root.blocked_ops[0]
    device = "the device of" if len(culprits) == 1 else "the devices of"
    peers = [rank for blocked in root.blocked_ops for rank in blocked.passed]
    if first.passed:
        outcome = f"never finished {operation(first.op)}, which {name_ranks(peers)} completed"
    else:
        outcome = f"never began {operation(first.op)}, which the other ranks' devices wait in"
    finding = hang(
        graph,
        root,
        root.blocked_ops,
        cause="device.stalled",
        summary=f"{device} {name_ranks(culprits)} {outcome}",
        fix=[
            f"Check the GPU of {name_ranks(culprits)}: Xid lines in dmesg, nvidia-smi -q, and "
            "CUDA errors in that rank's log. If it is at fault, restart without its host.",
            "If the stall moves between hosts, look for a kernel that never ends just before the "
            "call, with CUDA_LAUNCH_BLOCKING=1.",
        ],
    )
    done = [Side(ranks=tuple(sorted(set(peers))), action="completed it")] if peers else []
    return replace(finding, sides=(*finding.sides, *done))


def explain_unexplained(graph: WaitGraph, root: Root) -> Finding:
    """Report operations that hang although no rank is known to be absent, blaming none."""
    blocked_ops = sorted(root.blocked_ops, key=lambda b: max(op.time_ns or 0 for op in b.ops))
    first, source = blocked_ops[0], graph.world.source
    name = operation(first.op)
    waiting = f"{name_ranks(first.waiters, 'waits', 'wait')} in {name}"
    if unknown := distinct(rank for blocked in blocked_ops for rank in blocked.unknown):
        summary = f"{waiting}, and too many ranks left no {source} to say for whom"
        fix = [f"Collect the {source} of {name_ranks(unknown)} too: each host keeps its own."]
    elif first.op.kind == OVERWRITTEN:
        summary = f"{waiting}, whose entry later calls have overwritten"
        fix = ["Raise TORCH_FR_BUFFER_SIZE, to at least 2000."]
    elif first.op.seq is None:
        summary = f"{waiting}, which the {source}s cannot pair with the other ranks' calls"
        fix = ["Run the job under commsan run, which numbers every call itself."]
    else:
        who = "both ends entered" if first.op.is_p2p else "every rank entered"
        outcome = "most never finished" if first.passed else "none finished"
        summary = f"{who} {name} and {outcome}: the fabric is suspect"
        fix = [
            "Look for NCCL WARN lines in the logs and for link errors on these hosts, and test "
            "them with commsan probe."
        ]
        traits = traits_of(backend_of(graph.world, first.op))
        if traits.flight_recorder != "hook" and not any(op.state == "started" for op in first.ops):
            fix.append(
                "A GPU stuck in an earlier kernel looks the same. With TORCH_NCCL_ENABLE_TIMING=1 "
                "the next dumps show which device never began."
            )
        ends = [first.op, *(other.op for other in graph.opposite(first))]
        if traits.pair_communicators != "never" and len({op.batch is None for op in ends}) > 1:
            fix.insert(0, HALF_BATCHED)
        if argument := _UNRECORDED.get(first.op.kind):
            fix.append(f"A {source} does not show the {argument}: compare it with commsan run.")
    finding = hang(graph, root, blocked_ops, cause="timeout.unexplained", summary=summary, fix=fix)
    inside = {rank for blocked in blocked_ops for rank in blocked.waiters}
    return replace(finding, fallout=fallout(graph, inside))
