"""What holds a recorded rank, and whether anything but its partners could release it.

A hang is proven only among settled ranks, and a rank is settled only if no other thread, timeout
or callback could move it. Whatever is not recognised leaves it unsettled.
"""

from collections.abc import Sequence
from typing import NamedTuple

from commsan.analysis.recordings.comparison import keeps_tag_order
from commsan.analysis.recordings.device import left_unmet, may_yet_show_on_device, stuck_on_device
from commsan.analysis.recordings.worlds import (
    RecordedWorld,
    has_caught_its_error,
    lost_its_peers,
    main_stack,
    unfinished_last,
)
from commsan.model.backends import traits_of
from commsan.model.frames import Frame
from commsan.model.lanes import CONNECT
from commsan.model.ops import Op
from commsan.model.recording import RankSummary, RecordedThread, lane_of

# Where torch waits for collectives in C++, out of our sight, and for nothing else.
_BACKWARD = "_engine_run_backward"
_NATIVE_WAITS = (
    "/torch/futures/__init__.py",
    "/torch/distributed/utils.py",
    "/torch/distributed/_functional_collectives.py",
    "/torch/nn/parallel/distributed.py",
)
_MAYBE_NATIVE_WAITS = ("/torch/autograd/", "/torch/distributed/", "/torch/nn/parallel")
_SHORTEST_DEFAULT_TIMEOUT_S = 600.0
# With these, a timeout aborts NCCL's kernel and lets the process live.
_SURVIVES_TIMEOUT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": ("2",),
    "NCCL_ASYNC_ERROR_HANDLING": ("2",),
    "TORCH_NCCL_TEARDOWN_ON_TIMEOUT": ("0", "n", "no", "f", "false"),
}


class Blocked(NamedTuple):
    """The operations that hold a rank. The flags are those of `RankState`."""

    ops: tuple[Op, ...] = ()
    is_settled: bool = False
    host_is_free: bool = False


def blocked(recorded: RecordedWorld, summary: RankSummary) -> Blocked:
    failed = [op for op in summary.recent if op.state == "failed"]
    if failed and lost_its_peers(summary):
        goes_on = recorded.may_succeed and has_caught_its_error(summary)
        ops = _past_connecting(recorded, failed[:2] if failed[0].kind == CONNECT else failed[:1])
        return Blocked(ops, not goes_on and _are_counted(recorded, ops))
    held = _held(recorded, summary)
    if not held.is_settled:
        return held
    is_closed = _are_counted(recorded, held.ops) and (
        lost_its_peers(summary) or not _has_a_way_out(recorded, summary, held.ops)
    )
    return held._replace(is_settled=is_closed)


def has_short_timeout(recorded: RecordedWorld, op: Op) -> bool:
    """Tell whether the job may have set the timeout of an operation in order to meet it."""
    group = recorded.groups.get(op.group)
    return group is None or (group.timeout_s or 0) < _SHORTEST_DEFAULT_TIMEOUT_S


def _held(recorded: RecordedWorld, summary: RankSummary) -> Blocked:
    """Here, settled means that the rank is surely blocked, and has no other thread at work."""
    is_still = summary.is_sampled and (summary.is_fresh or summary.ending is not None)
    others = [thread for thread in summary.threads if not thread.is_main]
    waiting = [thread for thread in summary.threads if thread.waiting]
    innermost = next(iter(main_stack(summary)), Frame("", 0))
    is_alone = not others or _is_in_backward(others, innermost)
    host_waits = any(not traits_of(t.waiting[0].backend).runs_ahead for t in waiting if t.is_main)
    if not host_waits and (on_device := stuck_on_device(recorded, summary)).ops:
        is_sure = is_still and on_device.is_sure and is_alone
        return Blocked(on_device.ops, is_sure, host_is_free=not on_device.host_is_blocked)
    if waiting:
        ops = tuple(op for thread in waiting for op in _past_connecting(recorded, thread.waiting))
        is_earliest = host_waits or not may_yet_show_on_device(summary)
        return Blocked(ops, is_still and is_alone and is_earliest)
    unwatched = tuple(
        lane.last
        for lane in summary.lanes
        if lane.last and lane.last_is_unwatched and not traits_of(lane.backend).runs_ahead
        if recorded.is_unmet(summary.rank, lane)
    )
    if lost_its_peers(summary):
        ops = unwatched or unfinished_last(summary) or left_unmet(recorded, summary)
        return Blocked(ops, is_settled=True)
    is_sure = innermost.function == _BACKWARD or innermost.file.endswith(_NATIVE_WAITS)
    may_wait = "wait" in innermost.code or any(p in innermost.file for p in _MAYBE_NATIVE_WAITS)
    if summary.is_idle and (is_sure or may_wait):
        return Blocked(unwatched, is_still and is_sure and not others and bool(unwatched))
    return Blocked()


def _is_in_backward(others: Sequence[RecordedThread], innermost: Frame) -> bool:
    """On a device, autograd's own thread makes the calls, and the main one waits for it."""
    is_autograds = len(others) == 1 and others[0].is_native and bool(others[0].waiting)
    return is_autograds and innermost.function == _BACKWARD


def _past_connecting(recorded: RecordedWorld, ops: Sequence[Op]) -> tuple[Op, ...]:
    """Of a connection and the message that makes it, return the one that explains the wait."""
    if len(ops) != 2 or ops[0].kind != CONNECT:
        return tuple(ops)
    connection, message = ops
    arrived = recorded.lanes.get(lane_of(connection), {})
    members = connection.members or range(recorded.size)
    lacks_only_peer = len(members) - len(arrived) == 1 and message.peer not in arrived
    return (message if lacks_only_peer else connection,)


def _are_counted(recorded: RecordedWorld, ops: Sequence[Op]) -> bool:
    """Tell whether the ranks' counts show for certain who has made these calls."""
    return all(
        traits_of(op.backend).is_known
        and recorded.is_counted(op.group)
        and (not op.is_p2p or keeps_tag_order(recorded, op.rank, lane_of(op), but_for_last=True))
        for op in ops
    )


def _has_a_way_out(recorded: RecordedWorld, summary: RankSummary, ops: Sequence[Op]) -> bool:
    if any(thread.may_time_out for thread in summary.threads):
        return True
    # An operation that can still finish may run a future's callback, which can do anything.
    for lane in summary.lanes:
        is_on_host = lane.with_future and not traits_of(lane.backend).runs_ahead
        if is_on_host and lane.with_future <= recorded.met_up_to(summary.rank, lane.key):
            return True
    on_device = [op for op in ops if traits_of(op.backend).runs_ahead]
    variables = summary.variables
    if on_device and any(variables.get(n, "").lower() in v for n, v in _SURVIVES_TIMEOUT.items()):
        return True
    if len(on_device) == len(ops) and not any(thread.waiting for thread in summary.threads):
        return False  # no call is open that could raise, so the watchdog would end the process
    handlers = {thread.handler for thread in summary.threads}
    is_short = any(has_short_timeout(recorded, op) for op in ops)
    return "present" in handlers or ("possible" in handlers and is_short)
