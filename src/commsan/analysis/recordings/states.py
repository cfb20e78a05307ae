"""Turns the ranks' summaries into the `World` that the wait-for graph reads."""

from msgspec.structs import replace

from commsan.analysis.describe import is_setup
from commsan.analysis.recordings.blocking import Blocked, blocked
from commsan.analysis.recordings.device import stuck_on_device
from commsan.analysis.recordings.worlds import (
    RecordedWorld,
    has_failed,
    is_victim,
    main_stack,
    unfinished_last,
)
from commsan.model.backends import traits_of
from commsan.model.ops import Channel, RankState, Status, World
from commsan.model.recording import ANY_TAG, RankSummary

_DETAIL_AFTER_S = 5.0  # a rank that has been quiet this long gets a word on its state


def world_of(recorded: RecordedWorld) -> World:
    states = {
        rank: _state(recorded, summary)
        for rank, summary in sorted(recorded.ranks.items())
        if not summary.broken
    }
    return recorded.world(states)


def _state(recorded: RecordedWorld, summary: RankSummary) -> RankState:
    rank, status, stack = summary.rank, _status(recorded, summary), main_stack(summary)
    is_stale = recorded.nodes[rank].node in recorded.stale
    held = blocked(recorded, summary) if status == "running" else Blocked((), is_settled=True)
    is_frozen = status == "running" and _is_frozen(recorded, summary, held)
    if is_frozen:
        held = Blocked()
        stack = stack or next((op.frames for op in summary.recent[-1:]), ())
    if status == "exited":
        stack = summary.exit_frames if summary.exit_code is not None else ()
    elif summary.failure:
        stack = summary.failure.frames
    front = min((op.turn for op in held.ops), default=None)
    is_cleaning_up = summary.position + 1 in summary.handling
    collectives = [lane for lane in summary.lanes if not lane.key.direction]
    messages = [lane for lane in summary.lanes if lane.key.direction and lane.key.tag != ANY_TAG]
    return RankState(
        rank=rank,
        host=summary.host,
        ops=tuple(
            # On NCCL a wait only orders a stream, so what follows a stuck operation is queued.
            replace(op, state="issued")
            if front is not None and op.turn >= front and traits_of(op.backend).runs_ahead
            else op
            for op in summary.recent
        ),
        issued={lane.key.group: lane.count for lane in collectives},
        completed={
            c.key.group: c.finished for c in collectives if not traits_of(c.backend).runs_ahead
        },
        sent={
            Channel(m.key.group, rank, m.key.peer, m.key.tag): m.count
            for m in messages
            if m.key.direction == "send"
        },
        received={
            Channel(m.key.group, m.key.peer, rank, m.key.tag): m.count
            for m in messages
            if m.key.direction == "recv"
        },
        blocked_in=held.ops,
        status=status,
        settled=held.is_settled and not is_stale and not summary.unseen,
        host_is_free=held.host_is_free,
        is_frozen=is_frozen,
        has_finished=status == "exited" and not summary.exit_code and not is_cleaning_up,
        stack=stack,
        detail="is on a node that has gone silent" if is_stale else _detail(summary),
    )


def _status(recorded: RecordedWorld, summary: RankSummary) -> Status:
    if has_failed(summary):
        return "died"
    if summary.is_leaving and summary.ending is None and stuck_on_device(recorded, summary).ops:
        return "running"  # destroying a group waits for its work
    is_over = summary.has_left or summary.ending is not None
    return "exited" if is_over and not is_victim(summary) else "running"


def _detail(summary: RankSummary) -> str:
    if summary.ending and summary.ending.how == "terminated" and not summary.ending.in_teardown:
        return "was ended by SIGTERM"
    if summary.is_stopped:
        return f"(pid {summary.pid}) is stopped, by a signal or a debugger"
    if summary.ending is None and not summary.is_fresh and summary.quiet_s > _DETAIL_AFTER_S:
        return "does not answer: it is suspended, or native code holds the GIL"
    sizes = (("host", summary.host_bytes), ("device", summary.device_bytes))
    uses = [f"{size / 2**30:.1f} GiB of {kind} memory" for kind, size in sizes if size]
    return f"uses {' and '.join(uses)}" if uses and summary.quiet_s > _DETAIL_AFTER_S else ""


def _is_frozen(recorded: RecordedWorld, summary: RankSummary, held: Blocked) -> bool:
    """A rank that holds the GIL while it waits for another looks frozen too, and is a victim."""
    if summary.has_left or summary.is_stopped or not summary.frozen_s:
        return summary.is_stopped and not summary.has_left
    is_unmet = any(lane.last and recorded.is_unmet(summary.rank, lane) for lane in summary.lanes)
    is_creating = any(is_setup(op.group) for op in (*held.ops, *unfinished_last(summary)))
    return bool(held.ops or unfinished_last(summary)) and not is_unmet and not is_creating
