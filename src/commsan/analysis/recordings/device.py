"""What holds a rank's device, on NCCL, where the host has long since moved on."""

import re
from itertools import dropwhile
from typing import NamedTuple

from commsan.analysis.recordings.queued_calls import stuck_by_order
from commsan.analysis.recordings.worlds import RecordedWorld, is_victim, main_stack
from commsan.model.backends import traits_of
from commsan.model.frames import user_frames
from commsan.model.lanes import BATCH_TAG
from commsan.model.ops import SYNCHRONISING, Op
from commsan.model.recording import Lane, RankSummary, lane_of

_QUIET_S = 1.0  # a rank that recorded a call more recently is taken to be running
_CONFIRMED_AFTER_S = 2.0  # by now the watchdog's counters show what holds the device
_READS = re.compile(r"\.(item|tolist|cpu|numpy)\(")
_SYNCHRONISES = re.compile(r"\b(synchronize|cu\w+Synchronize|block_until_ready)\(")


class OnDevice(NamedTuple):
    """The operations that hold a rank's device."""

    ops: tuple[Op, ...] = ()
    is_sure: bool = False  # the device confirms it, and all later work must wait for it
    host_is_blocked: bool = False


def stuck_on_device(recorded: RecordedWorld, summary: RankSummary) -> OnDevice:
    """Return the earliest operation that cannot finish.

    NCCL's counters say only which groups have unfinished work. Where every party has issued all
    of it, the last operation stands for it, and Flight Recorder's dumps must tell more. Where the
    counters show nothing, an operation is still stuck if a rank that it needs has not issued it.
    """
    lanes = [lane for lane in summary.lanes if lane.last and traits_of(lane.backend).runs_ahead]
    if not lanes or (summary.quiet_s < _QUIET_S and not summary.device_busy):
        return OnDevice()
    awaited = [op for thread in summary.threads for op in thread.waiting]
    host_is_in_call = any(traits_of(op.backend).runs_ahead for op in awaited)
    host_is_blocked = host_is_in_call or summary.is_leaving or _is_synchronising(summary)
    busy = {g for g in summary.device_busy if host_is_blocked or _counters_are_exact(summary, g)}
    crossed = [
        op for op in summary.recent if op.group in busy and _is_crossed(op, summary, recorded)
    ]
    ops = [op for op in crossed if op.kind == "recv"]
    for lane in lanes:
        ops += _first_unmet(recorded, summary, lane, lane.key.group in busy)
    # Sends that cross finish if they are small, so they are suspects only if nothing else is.
    ops = ops or crossed[-1:]
    if not ops and host_is_blocked and not host_is_in_call:
        # Nothing else holds the device, so a send that might have finished unreceived has not.
        ops = [op for lane in lanes for op in _unreceived(recorded, lane)]
    if not ops and (first := stuck_by_order(recorded).get(summary.rank)):
        # Never sure, since calls on different streams need not keep their order.
        return OnDevice((first,), host_is_blocked=host_is_blocked)
    if not ops:
        lasts = [lane.last for lane in lanes if lane.last and lane.key.group in busy]
        return OnDevice(tuple(sorted(lasts, key=lambda op: op.turn)[-1:]))
    front = min(ops, key=lambda op: op.turn)
    # A wait makes the stream, and so all later work, wait too.
    holds_the_rest = front.state == "completed" or any(op.index == front.index for op in awaited)
    is_confirmed = front.group in busy or host_is_in_call
    # A small send can finish unreceived, so only a last one is surely what holds the device.
    is_last = front.index == summary.recent[-1].index if summary.recent else False
    is_sure = holds_the_rest and is_confirmed and (front.kind != "send" or is_last)
    together = [op for op in ops if op is front or (op.batch or -1) == front.batch]
    return OnDevice(
        tuple(together), is_sure and summary.quiet_s >= _CONFIRMED_AFTER_S, host_is_blocked
    )


def left_unmet(recorded: RecordedWorld, summary: RankSummary) -> tuple[Op, ...]:
    """Return the earliest call of a rank that lost its peers, for which a party did not stay.

    Between hosts NCCL fails as soon as that party has left, before any counter shows a wait.
    """

    def has_left_before(op: Op) -> bool:
        lanes, group = recorded.lanes[lane_of(op)], recorded.groups.get(op.group)
        parties = (op.peer,) if op.is_p2p else group.ranks if group else ()
        return any(
            (party.has_left or party.ending) and not is_victim(party)
            for rank in parties
            if rank is not None and (party := recorded.ranks.get(rank))
            if op.is_p2p or rank not in lanes or lanes[rank].count < (op.seq or 0)
        )

    lanes = [lane for lane in summary.lanes if traits_of(lane.backend).runs_ahead]
    unmet = (op for lane in lanes for op in _first_unmet(recorded, summary, lane, is_busy=True))
    left = [op for op in unmet if _lacks_a_partner(recorded, op) and has_left_before(op)]
    return tuple(sorted(left, key=lambda op: op.turn)[:1])


def may_yet_show_on_device(summary: RankSummary) -> bool:
    """Tell whether it is too soon to say that no earlier operation holds the device."""
    return summary.quiet_s < _CONFIRMED_AFTER_S and any(
        traits_of(lane.backend).runs_ahead for lane in summary.lanes
    )


def _is_synchronising(summary: RankSummary) -> bool:
    """A line that only reads a tensor may go on to do anything, so it must be innermost."""
    stack = tuple(dropwhile(lambda frame: frame.file.startswith("<"), main_stack(summary)))
    if not stack:
        return False
    is_reading = stack[0].file.endswith("/torch/_tensor_str.py") or _READS.search(stack[0].code)
    lines = [stack[0].function + "(", *(frame.code for frame in user_frames(stack))]
    return bool(is_reading) or any(map(_SYNCHRONISES.search, lines))


def _counters_are_exact(summary: RankSummary, group: str) -> bool:
    """The watchdog keeps the number of whichever work it saw end last.

    Messages between two ranks have a stream of their own, so if they overlap with other work it
    may end out of order, and the counters then differ for good although nothing is left to do.
    """
    return group not in summary.overlapping or not any(
        lane.key.group == group and lane.key.direction and lane.key.tag != BATCH_TAG
        for lane in summary.lanes
        if traits_of(lane.backend).flight_recorder == "watchdog"
    )


def _first_unmet(
    recorded: RecordedWorld, summary: RankSummary, lane: Lane, is_busy: bool
) -> list[Op]:
    met = recorded.met_up_to(summary.rank, lane.key)
    if lane.last is None or met >= lane.count:
        return []
    in_lane = [op for op in summary.recent if lane_of(op) == lane.key and (op.seq or 0) > met]
    unmet = in_lane or [lane.last]
    if is_busy:
        return unmet[:1]
    waited = (op for op in unmet if (op.seq or 0) <= lane.finished)
    return [op for op in waited if _lacks_a_partner(recorded, op)][:1]


def _unreceived(recorded: RecordedWorld, lane: Lane) -> list[Op]:
    send = lane.last
    if send is None or send.kind != "send" or lane.finished < lane.count:
        return []
    is_seen = recorded.is_counted(send.group) and recorded.is_heard(send.peer)
    return [send] if is_seen and recorded.is_unmet(send.rank, lane) else []


def _lacks_a_partner(recorded: RecordedWorld, op: Op) -> bool:
    """Tell whether the records alone show that an unmet operation cannot finish."""
    if not traits_of(op.backend).is_known or not recorded.is_counted(op.group):
        return False
    if op.kind == "recv" or (op.kind in ("broadcast", "scatter") and op.peer != op.rank):
        root = recorded.lanes[lane_of(op)].get(-1 if op.peer is None else op.peer)
        has_sent = op.kind != "recv" and root is not None and root.count >= (op.seq or 0)
        return not has_sent and recorded.is_heard(op.peer)
    is_root = op.kind in ("gather", "reduce") and op.peer == op.rank
    return (op.kind in SYNCHRONISING or is_root) and recorded.is_group_heard(op.group)


def _is_crossed(first: Op, summary: RankSummary, recorded: RecordedWorld) -> bool:
    """Tell whether both ends receive first, or send first. Unbatched, they share one stream."""
    peer = recorded.ranks.get(-1 if first.peer is None else first.peer)
    if peer is None or not first.is_p2p or first.group not in peer.device_busy:
        return False
    opposite = "send" if first.kind == "recv" else "recv"

    def unbatched(ops: tuple[Op, ...], kind: str, other: int) -> list[Op]:
        wanted = (first.group, kind, other, None)
        return [op for op in ops if (op.group, op.kind, op.peer, op.batch) == wanted]

    own = unbatched(summary.recent, opposite, peer.rank)
    later = {op.seq for op in own if op.index > first.index and first.batch is None}
    return any(
        answer.seq == first.seq and blocker.seq in later and blocker.index < answer.index
        for answer in unbatched(peer.recent, opposite, summary.rank)
        for blocker in unbatched(peer.recent, first.kind, summary.rank)
    )
