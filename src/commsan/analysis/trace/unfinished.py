"""Which calls never finished. A call whose end is merely not recorded is not among them."""

from collections.abc import Iterator, Sequence

from commsan.analysis.recordings.worlds import unfinished_last
from commsan.analysis.trace.excerpt import Excerpt
from commsan.model.backends import traits_of
from commsan.model.lanes import LaneKey
from commsan.model.ops import Op
from commsan.model.recording import lane_of
from commsan.model.tracks import TimedCall

_SLACK_NS = 1_000_000  # a state and the plugin's records convert the same time a little differently


def mark_unfinished(excerpt: Excerpt, blocked_in: Sequence[Op]) -> None:
    """`blocked_in` is what holds the rank, by its node's state."""
    if not excerpt.end or not excerpt.calls:
        return
    summary = excerpt.summary
    ops = [*blocked_in, *(op for thread in summary.threads for op in thread.waiting)]
    if summary.ending and summary.ending.how not in ("exited", "moved-on"):
        # It may have ended before a sample saw it wait. DDP's calls never show as finished.
        met = {
            lane.key
            for lane in summary.lanes
            if lane.last_is_unwatched and not excerpt.world.is_unmet(summary.rank, lane)
        }
        ops += [op for op in unfinished_last(summary) if lane_of(op) not in met]
    ops = [op for op in ops if op.state != "failed"]
    for call in list(_held_calls(excerpt, ops)) if ops else ():
        excerpt.unfinished.add(id(call))
        if not traits_of(call.op.backend).runs_ahead:
            call.wait_began = call.ended = call.failed = 0  # only the job's end released it


def _held_calls(excerpt: Excerpt, ops: Sequence[Op]) -> Iterator[TimedCall]:
    summary, world = excerpt.summary, excerpt.world
    held = {(lane_of(op), op.seq or 0) for op in ops}
    # A live rank's records may be newer than its state.
    is_live = not (summary.ending or summary.stopped_for)
    known_up_to = max(op.time_ns or 0 for op in (*summary.recent, *ops))
    has_gone_on = is_live and excerpt.calls[-1].issued > known_up_to + _SLACK_NS
    last: dict[LaneKey, TimedCall] = {}
    for call in reversed(excerpt.calls):
        lane, runs_ahead = lane_of(call.op), traits_of(call.op.backend).runs_ahead
        if (lane, call.seq) in held:
            held.remove((lane, call.seq))
            if not is_live or not (has_gone_on if runs_ahead else call.ended or call.failed):
                last[lane] = call
                yield call
        elif lane in last and not runs_ahead and world.is_counted(lane.group):
            # DDP waits for all its buckets, of which the state has only the last.
            is_in_same_wait = call.ended == last[lane].ended and not call.failed
            if is_in_same_wait and call.seq > world.met_up_to(summary.rank, lane):
                yield call
