"""Hangs in which every rank made the call: a device that does not finish, or the fabric."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.describe import backend_of, distinct, operation
from commsan.analysis.hangs.fallout import fallout
from commsan.analysis.hangs.graph import BlockedOp, WaitGraph
from commsan.analysis.hangs.wording import HALF_BATCHED, hang
from commsan.model.backends import traits_of
from commsan.model.finding import Finding, Side
from commsan.model.ops import OVERWRITTEN, SYNCHRONISING
from commsan.model.ranks import name_ranks

_UNRECORDED = {
    "all_to_all": "splits",
    "broadcast": "root",
    "reduce": "root",
    "gather": "root",
    "scatter": "root",
}


def laggards(graph: WaitGraph, meeting: BlockedOp) -> list[int]:
    """Return the ranks whose devices are behind the others in an operation that all issued."""
    if meeting.absent:
        return []
    if meeting.passed:
        behind = meeting.waiters if len(meeting.ops) <= len(meeting.passed) else []
        if meeting.op.kind in SYNCHRONISING:
            return behind
    else:
        ops = [*meeting.ops, *(op for other in graph.opposite(meeting) for op in other.ops)]
        begun = any(op.state == "started" for op in ops)
        behind = [op.rank for op in meeting.ops if begun and op.state == "issued"]
    # A device that waits for someone in an earlier operation is late for a reason.
    return [rank for rank in behind if not any(m.absent or m.unknown for m in graph.waits_in[rank])]


def stalled_device(graph: WaitGraph, stalls: dict[BlockedOp, list[int]]) -> Finding:
    culprits = sorted({rank for ranks in stalls.values() for rank in ranks})
    first = next(iter(stalls))
    device = "the device of" if len(culprits) == 1 else "the devices of"
    peers = [rank for meeting in stalls for rank in meeting.passed]
    if first.passed:
        outcome = f"never finished {operation(first.op)}, which {name_ranks(peers)} completed"
    else:
        outcome = f"never began {operation(first.op)}, which the other ranks' devices wait in"
    held = len(graph.behind(culprits)) > len(culprits)
    finding = hang(
        graph,
        list(stalls),
        culprits,
        cause="device.stalled",
        certainty="likely" if held else "possible",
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


def unexplained(graph: WaitGraph, meetings: Sequence[BlockedOp]) -> Finding:
    """Report operations that hang although no rank is known to be absent, blaming none."""
    meetings = sorted(meetings, key=lambda m: max(op.time_ns or 0 for op in m.ops))
    first, source = meetings[0], graph.world.source
    name = operation(first.op)
    if unknown := distinct(rank for meeting in meetings for rank in meeting.unknown):
        summary = f"{name_ranks(first.waiters, 'waits', 'wait')} in {name}, and too many ranks "
        summary += f"left no {source} to say for whom"
        fix = [f"Collect the {source} of {name_ranks(unknown)} too: each host keeps its own."]
    elif first.op.kind == OVERWRITTEN:
        summary = f"{name_ranks(first.waiters, 'waits', 'wait')} in {name}, whose entry later "
        summary += "calls have overwritten"
        fix = ["Raise TORCH_FR_BUFFER_SIZE, to at least 2000."]
    elif first.op.seq is None:
        summary = f"{name_ranks(first.waiters, 'waits', 'wait')} in {name}, which the {source}s "
        summary += "cannot pair with the other ranks' calls"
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
    finding = hang(
        graph, meetings, (), cause="timeout.unexplained", certainty="possible", summary=summary,
        fix=fix,
    )  # fmt: skip
    inside = {rank for meeting in meetings for rank in meeting.waiters}
    return replace(finding, fallout=fallout(graph, inside))
