"""When a dump's calls ended and how long they took, where its entries tell.

`time_created_ns` is when the host made the call. On a device, `duration_ms` is exact and runs from
the moment that the kernel's stream reached it, so it includes the wait for other ranks. Both of the
discovered times are only when a watchdog noticed the end. On the host, torch's generic hook
notes the end at once. Gloo's own recorder notes neither.
"""

from array import array
from collections.abc import Sequence
from itertools import islice
from operator import itemgetter, methodcaller, sub
from typing import NamedTuple

from commsan.readers.dumps.batches import Entry

_PROBED = 64
_duration = methodcaller("get", "duration_ms")
_end = methodcaller("get", "time_discovered_completed_ns")


class Timings(NamedTuple):
    """Columns for an unbroken run of finished entries, from the position `first` on."""

    first: int
    noticed: "array[int]"
    took_ms: "array[float]"

    @property
    def positions(self) -> range:
        return range(self.first, self.first + len(self.noticed))


def kernel_timings(entries: Sequence[Entry], pending: Sequence[int]) -> Timings | None:
    retired = filter(itemgetter("retired"), reversed(entries))
    if not any(map(_duration, islice(retired, _PROBED))):
        return None
    took = list(map(_duration, entries[: pending[0]] if pending else entries))
    first = next((at for at, each in enumerate(took) if each is not None), len(took))
    last = [*took, None].index(None, first)
    return _checked(first, list(map(_end, entries[first:last])), took[first:last])


def host_timings(entries: Sequence[Entry], pending: Sequence[int]) -> Timings | None:
    ends = list(map(_end, entries[: pending[0]] if pending else entries))
    if not all(type(each) is int for each in ends):
        return None
    took_ns = map(sub, ends, map(itemgetter("time_created_ns"), entries))
    return _checked(0, ends, [each / 1e6 for each in took_ns])


def _checked(first: int, ends: list[int], took_ms: list[float]) -> Timings | None:
    """Times that make no sense must not cost the dump, which may still explain a hang."""
    try:
        timings = Timings(first, array("q", ends), array("f", took_ms))
    except (TypeError, OverflowError):
        return None
    is_sane = ends and min(ends) > 0 and min(took_ms) >= 0 and sum(timings.took_ms) < 1e12
    return timings if is_sane else None
