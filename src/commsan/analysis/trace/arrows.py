"""Pairs each send with its receive."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from commsan.analysis.slowness.matching import key_of
from commsan.analysis.trace.excerpt import Excerpt
from commsan.model.ops import ANY_SOURCE
from commsan.model.tracks import TimedCall


class Arrow(NamedTuple):
    number: int
    sent: int  # nanoseconds by the common clock


def find_arrows(excerpts: Iterable[Excerpt]) -> dict[int, Arrow]:
    """Return the messages of which both ends are shown, by the `id` of either call."""
    sends: dict[Hashable, tuple[TimedCall, int]] = {}
    receives: dict[Hashable, TimedCall] = {}
    for excerpt in excerpts:
        for call in excerpt.calls:
            if not call.op.is_p2p or call.op.peer == ANY_SOURCE or not call.seq:
                continue
            if call.op.kind == "send":
                sends[_message(excerpt, call)] = call, call.issued - (excerpt.offset or 0)
            else:
                receives[_message(excerpt, call)] = call
    arrows = {}
    for number, (message, (send, time)) in enumerate(sends.items(), 1):
        receive = receives.get(message)
        # Where many tags share a lane, equal numbers need not be one message.
        if receive and not receive.failed and receive.op.tag == send.op.tag:
            arrows[id(send)] = arrows[id(receive)] = Arrow(number, time)
    return arrows


def _message(excerpt: Excerpt, call: TimedCall) -> Hashable:
    if (place := excerpt.place_in(call.op)) is None:
        return excerpt.world.name, key_of(excerpt.summary.rank, call)
    return excerpt.summary.restart, key_of(place, call)
