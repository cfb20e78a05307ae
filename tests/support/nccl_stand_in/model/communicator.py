"""How one communicator matches its members' primitives: by order alone."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from . import arithmetic
from .operations import Primitive

_EAGER_SLOTS = 8


@dataclass
class Posted:
    """A primitive that has started, and what to call with its result."""

    primitive: Primitive
    on_done: Callable[[bytes], None]
    is_eager: bool = False  # a send that fits in the receiver's buffer
    is_done: bool = False

    def finish(self, result: bytes = b"") -> None:
        if not self.is_done:
            self.is_done = True
            self.on_done(result)


class Communicator:
    def __init__(self, size: int) -> None:
        self._collectives: list[deque[Posted]] = [deque() for _ in range(size)]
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
            self._collectives[rank].append(posted)
            self._match_collectives()

    def withdraw(self, rank: int) -> None:
        """Forget a member's unfinished primitives. Its peers are not told, and go on waiting."""
        self._collectives[rank].clear()
        for (sender, _), sends in self._sends.items():
            while sender == rank and sends and not sends[-1].is_done:
                sends.pop()
        for (_, receiver), receives in self._receives.items():
            if receiver == rank:
                receives.clear()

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

    def _match_collectives(self) -> None:
        while all(self._collectives):
            calls = [queue[0].primitive for queue in self._collectives]
            if len({(call.kind, call.size, call.peer) for call in calls}) > 1:
                return  # NCCL checks nothing, so the members wait for each other for ever
            for queue, result in zip(self._collectives, _results(calls), strict=True):
                queue.popleft().finish(result)


def _results(calls: Sequence[Primitive]) -> list[bytes]:
    """Members that differ only in dtype or reduction each get what their own call makes of it."""
    inputs, first = [call.read() for call in calls], calls[0]
    if first.kind == "all_gather":
        return [b"".join(inputs)] * len(calls)
    if first.kind == "broadcast":
        return [inputs[first.peer or 0]] * len(calls)
    reductions = {call.reduction for call in calls}
    reduced = {how: arithmetic.reduce(inputs, how) for how in reductions if how}
    results = [reduced[call.reduction] for call in calls if call.reduction]
    if first.kind == "reduce_scatter":
        share = first.size // len(calls)
        return [whole[rank * share : (rank + 1) * share] for rank, whole in enumerate(results)]
    return results
