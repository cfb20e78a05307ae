"""When a host waited for its calls, of which dumps show only the issue and the end."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from commsan.model.tracks import TimedCall

_LATE_SHARE = 0.05


def place_waits(calls: Sequence[TimedCall]) -> None:
    """A host that made its next call before this one ended was not yet waiting for it.

    But another thread notes the end, sometimes after the host has gone on. So a call counts as
    asynchronous only where it usually lasts well beyond the next.
    """
    pairs = list(pairwise(calls))
    sites = [(id(one.op), id(one.frames), id(two.op), id(two.frames)) for one, two in pairs]
    outlasts = [
        one.ended - two.issued > _LATE_SHARE * (two.issued - one.issued) for one, two in pairs
    ]
    votes: Counter[object] = Counter()
    for site, is_later in zip(sites, outlasts, strict=True):
        votes[site] += 1 if is_later else -1
    in_flight: list[TimedCall] = []
    for at, call in enumerate(calls):
        in_flight.append(call)
        is_last = at == len(pairs)
        if is_last or not (outlasts[at] and votes[sites[at]] > 0):
            ended = max(each.ended for each in in_flight)
            ended = ended if is_last else min(ended, calls[at + 1].issued)
            for each in in_flight:
                each.wait_began, each.ended = call.issued, max(ended, call.issued)
            in_flight = []
