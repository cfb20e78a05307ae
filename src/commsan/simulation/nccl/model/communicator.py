"""How one communicator matches its members' primitives: by order alone."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from . import arithmetic
from .operations import UNKNOWN, Payload, Primitive

_EAGER_SLOTS = 8
_NOTHING = Payload()


@dataclass
class Posted:
    """A primitive that has started, and what to call with its result."""

    primitive: Primitive
    on_done: Callable[[Payload], None]
    is_eager: bool = False  # a send that fits in the receiver's buffer
    is_done: bool = False

    def finish(self, result: Payload = _NOTHING) -> None:
        if not self.is_done:
            self.is_done = True
            self.on_done(result)


class Communicator:
    def __init__(self, size: int) -> None:
        self._collectives: list[deque[Posted]] = [deque() for _ in range(size)]
        self._absent = size  # how many members have no collective queued
        self._sends: dict[tuple[int, int], deque[Posted]] = defaultdict(deque)
        self._receives: dict[tuple[int, int], deque[Posted]] = defaultdict(deque)

    def post(self, rank: int, posted: Posted) -> None:
        kind, peer = posted.primitive.kind, posted.primitive.peer or 0
        if kind == "send":
            self._sends[rank, peer].append(posted)
            self._match_messages((rank, peer))
        elif kind == "recv":
            self._receives[peer, rank].append(posted)
            self._match_messages((peer, rank))
        else:
            self._absent -= not self._collectives[rank]
            self._collectives[rank].append(posted)
            self._match_collectives()

    def withdraw(self, rank: int) -> None:
        """Forget a member's unfinished primitives. Its peers are not told, and go on waiting."""
        self._absent += bool(self._collectives[rank])
        self._collectives[rank].clear()
        for peer in range(len(self._collectives)):
            self._receives.pop((peer, rank), None)
            sends = self._sends.get((rank, peer))
            while sends and not sends[-1].is_done:
                sends.pop()

    def _match_messages(self, pair: tuple[int, int]) -> None:
        sends, receives = self._sends[pair], self._receives[pair]
        while sends and receives:
            send = sends.popleft()
            receives.popleft().finish(send.primitive.read())
            send.finish()
        for send in islice(sends, _EAGER_SLOTS):
            if not send.is_eager:
                break
            send.finish()
        for queues in (self._sends, self._receives):  # there can be a million pairs
            if not queues[pair]:
                del queues[pair]

    def _match_collectives(self) -> None:
        while not self._absent:
            calls = [queue[0].primitive for queue in self._collectives]
            if len({(call.kind, call.size, call.peer) for call in calls}) > 1:
                return  # NCCL checks nothing, so the members wait for each other for ever
            for queue, result in zip(self._collectives, _results(calls), strict=True):
                queue.popleft().finish(result)
                self._absent += not queue


def _results(calls: Sequence[Primitive]) -> list[Payload]:
    """Members that differ only in dtype or reduction each get what their own call makes of it."""
    first = calls[0]
    if first.kind == "broadcast":
        return [calls[first.peer or 0].read()] * len(calls)
    inputs = [call.read() for call in calls]
    if first.kind == "all_gather":
        return [Payload.joining(inputs)] * len(calls)
    reductions = {call.reduction for call in calls}
    known = [each.data for each in inputs if each.data is not None]
    if len(known) < len(calls) or any(how and how.factor is None for how in reductions):
        return [UNKNOWN] * len(calls)
    reduced = {how: arithmetic.reduce(known, how) for how in reductions if how}
    results = [reduced[call.reduction] for call in calls if call.reduction]
    if first.kind == "reduce_scatter":
        share = first.size // len(calls)
        results = [whole[rank * share : (rank + 1) * share] for rank, whole in enumerate(results)]
    is_made_up = any(each.is_made_up for each in inputs)
    return [Payload(result, is_made_up) for result in results]
