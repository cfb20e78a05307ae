"""Pairs the ranks' timed calls."""

from collections import defaultdict
from collections.abc import Hashable

from commsan.model.ops import ANY_SOURCE
from commsan.model.pace_log import LONG_WAIT_NS
from commsan.model.tracks import TimedCall, Timeline

Parties = list[tuple[int, TimedCall]]  # by rank

_HELD_NS = 200_000  # a wait for something that has already ended returns sooner


def key_of(rank: int, call: TimedCall) -> Hashable:
    """Return what all parties to one operation have in common."""
    op = call.op
    if op.kind == "send":
        return op.group, rank, op.peer, op.lane_tag, call.seq
    if op.kind == "recv":
        unmatched = op.peer == ANY_SOURCE
        return op.group, op.peer, rank, op.lane_tag, call.issued if unmatched else call.seq
    return op.group, call.seq


def operations(timeline: Timeline) -> list[Parties]:
    found: dict[Hashable, Parties] = defaultdict(list)
    for rank, track in timeline.tracks.items():
        for call in track.calls:
            found[key_of(rank, call)].append((rank, call))
    return list(found.values())


def was_held(call: TimedCall, is_buffered: bool = False) -> bool:
    """Tell whether a call's wait ended as the transfer did, and not some time later.

    What `is_buffered` may have arrived before the call was made.
    """
    if is_buffered:  # copying it out takes a while too
        return waited_long(call)
    return call.wait_began == call.issued or call.ended - call.wait_began > _HELD_NS


def waited_long(call: TimedCall) -> bool:
    return call.ended - call.wait_began > LONG_WAIT_NS
