"""Calls that never met their partners, in a job that ended well as NCCL had only queued them."""

from msgspec.structs import replace

from commsan.analysis.describe import hosts_of, location, sites_for
from commsan.analysis.findings import at_most_likely, at_most_warning, with_note
from commsan.analysis.hangs.search import find_hangs
from commsan.analysis.hangs.wording import MESSAGE_FIX
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.backends import LIBNCCL, traits_of
from commsan.model.finding import Finding
from commsan.model.ops import CREATIONS, Op, World
from commsan.model.recording import RankSummary, lane_of

_NEVER_WAITED = "The job ended all the same, as no rank waited for its device to finish the call."
_CLOSED = "The communicator was destroyed or aborted with the call unfinished."


def unmet_at_end(recorded: RecordedWorld, world: World) -> list[Finding]:
    return [*_never_joined(recorded, world), *_never_received(recorded, world)]


def _never_joined(recorded: RecordedWorld, world: World) -> list[Finding]:
    """Say of a direct call what would have been said if its rank had stayed to wait for it."""
    left = {
        rank: op for rank, each in recorded.ranks.items() if (op := _first_unmet(recorded, each))
    }
    if not left:
        return []
    states = {
        rank: replace(world.ranks[rank], status="running", blocked_in=(op,), has_finished=False)
        for rank, op in left.items()
    }
    hangs = find_hangs(replace(world, ranks=world.ranks | states))
    # A job that tolerates faults aborts its communicator on purpose.
    if all(_is_closed(recorded.ranks[rank], op) for rank, op in left.items()):
        return [with_note(at_most_warning(at_most_likely(hang)), _CLOSED) for hang in hangs]
    found = [with_note(at_most_likely(hang), _NEVER_WAITED) for hang in hangs]
    # A server's worker may have posted the receive for a request that never came.
    is_idle = all(op.awaits_work for op in left.values())
    return [at_most_warning(each) if is_idle else each for each in found]


def _first_unmet(recorded: RecordedWorld, summary: RankSummary) -> Op | None:
    lasts = (lane.last for lane in summary.lanes if lane.last)
    unmet = (
        op
        for op in (*summary.recent, *lasts)
        if _may_be_left_queued(recorded, summary, op) and recorded.is_counted(op.group)
        if (op.seq or 0) > recorded.met_up_to(summary.rank, lane_of(op))
    )
    return min(unmet, key=lambda op: op.turn, default=None)


def _may_be_left_queued(recorded: RecordedWorld, summary: RankSummary, op: Op) -> bool:
    """A simulated process ends at once, whatever its device has yet to do."""
    if op.backend == LIBNCCL:
        return op.kind != "send"
    is_collective = op.kind not in ("send", "recv", *CREATIONS) and op.state != "failed"
    is_on_device = traits_of(op.backend).connects_lazily
    return recorded.is_dry_run and is_collective and is_on_device and not summary.has_left


def _is_closed(summary: RankSummary, op: Op) -> bool:
    return any(each.key == op.group and each.is_closed for each in summary.communicators)


def _never_received(recorded: RecordedWorld, world: World) -> list[Finding]:
    """On NCCL a small send finishes without its receive, so the job can still end well."""
    sends = [
        lane.last
        for summary in recorded.ranks.values()
        for lane in summary.lanes
        if lane.last and lane.last.kind == "send" and traits_of(lane.backend).connects_lazily
        if recorded.is_counted(lane.key.group) and recorded.is_heard(lane.last.peer)
        if recorded.is_unmet(summary.rank, lane)
    ]
    if not sends:
        return []
    first, ranks = sends[0], sorted({rank for op in sends for rank in (op.rank, op.peer or 0)})
    finding = Finding(
        cause="p2p.unmatched",
        severity="warning",
        certainty="likely",
        summary=f"rank {first.peer} finished without receiving all that rank {first.rank} sent",
        ranks=tuple(ranks),
        hosts=hosts_of(world, ranks),
        context=(location(world, first), "A larger message would have made the job hang."),
        sites=sites_for([first]),
        fix=(MESSAGE_FIX,),
        attempt=world.attempt,
    )
    return [finding]
