"""When kernels ran, from their exact lengths and from when a watchdog noticed their ends.

A poll is longer than most kernels, so the watchdog only bounds each end. Parties that waited for
one another end together, which makes the differences between them exact. Within its bounds, an
end is put where the work before it is as long as it usually is: noise must not look like a pause.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from statistics import fmean, median, median_low

from commsan.analysis.slowness.clocks import clock_offsets
from commsan.analysis.slowness.matching import key_of
from commsan.model.ops import SYNCHRONISING
from commsan.model.tracks import TimedCall, Timeline, Track

_ROUNDS, _ALIGNMENTS = 5, 3
_BUFFERED_NS = 10**6  # a kernel that took no longer may have ended without its peer
_LATE_POLL = 1.2
_CLOCK_ERROR = 0.5  # of a poll: tighter bounds would pass the clocks' errors on to the work
_PLAIN_OVERLAP = 0.4  # of a poll: less, on average, may be the watchdog's doing


@dataclass(slots=True, eq=False)
class _Kernel:
    """One call, or a batch of messages. Its times are by its rank's clock."""

    rank: int
    calls: list[TimedCall]
    length: int
    soonest: int  # its end, had it started as it was queued
    noticed: int
    site: int  # equal for the same call, after the same call
    previous: "_Kernel | None"
    follows: "_Kernel | None"  # the one before it that cannot have run beside it
    meeting: "_Meeting" = field(init=False)


@dataclass(slots=True, eq=False)
class _Meeting:
    """Kernels that ended together. Its times are by a common clock."""

    kernels: Sequence[_Kernel]
    earliest: int
    latest: int
    end: int
    site: int


def place_kernels(timeline: Timeline, poll_ns: int) -> None:
    """Replace each call's times, as `DumpTimes.read` gives them, with those of its kernel."""
    parties: dict[Hashable, list[_Kernel]] = defaultdict(list)
    for _, track in sorted(timeline.tracks.items()):
        for kernel in _kernels(track):
            parties[_key(kernel)].append(kernel)
    # One watchdog is as late as another on average, so the clocks are compared as for true ends.
    clocks = clock_offsets(timeline)
    offsets = {rank: clocks.get(track.clock, 0) for rank, track in timeline.tracks.items()}
    together = [
        met for each in parties.values() for met in _ending_together(each, offsets, poll_ns)
    ]
    for _ in range(_ALIGNMENTS):
        _align(together, offsets)
    meetings = _in_order([_meet(kernels, offsets, poll_ns) for kernels in together])
    usual = _first_guess(meetings, poll_ns)
    _leave_room(meetings, poll_ns)
    for _ in range(_ROUNDS):
        usual = _place(meetings, usual, poll_ns)
    for meeting in meetings:
        for kernel in meeting.kernels:
            ended = meeting.end + offsets[kernel.rank]
            for call in kernel.calls:
                call.issued = call.wait_began = ended - kernel.length
                call.ended = ended


def _kernels(track: Track) -> Iterator[_Kernel]:
    """Streams are not recorded, but like calls of one group share one."""
    previous, previous_call = None, 0
    streams: dict[Hashable, _Kernel] = {}
    for (began, ended, _), batch in groupby(track.calls, _batch_of):
        calls, length = list(batch), ended - began
        last = calls[-1]
        call = hash((last.op.kind, last.op.inputs, id(last.frames), len(calls)))
        stream, site = (last.op.group, last.op.kind, last.op.peer), hash((call, previous_call))
        soonest = last.issued + length
        kernel = _Kernel(
            track.rank, calls, length, soonest, ended, site, previous, streams.get(stream)
        )
        for each in calls:
            each.issued = began
        yield kernel
        streams[stream], previous, previous_call = kernel, kernel, call


def _batch_of(call: TimedCall) -> tuple[int, int, int]:
    return call.wait_began, call.ended, 0 if call.op.is_p2p else id(call)


def _key(kernel: _Kernel) -> Hashable:
    """A batch is one party to another only if each holds the other ends of the same messages."""
    keys = [key_of(kernel.rank, call) for call in kernel.calls]
    return keys[0] if len(keys) == 1 else frozenset(keys)


def _ending_together(
    kernels: Sequence[_Kernel], offsets: dict[int, int], poll_ns: int
) -> list[Sequence[_Kernel]]:
    if kernels[0].calls[0].op.kind in SYNCHRONISING:
        return [kernels]
    noticed = [each.noticed - offsets[each.rank] for each in kernels]
    has_waited = max(each.length for each in kernels) > _BUFFERED_NS
    if has_waited and max(noticed) - min(noticed) <= _LATE_POLL * poll_ns:
        return [kernels]
    return [[each] for each in kernels]


def _align(together: Sequence[Sequence[_Kernel]], offsets: dict[int, int]) -> None:
    """Use all of a rank's groups, as one group's watchdog may keep time with the steps."""
    leads: dict[int, list[int]] = defaultdict(list)
    for kernels in together:
        if len(kernels) > 1:
            times = [each.noticed - offsets[each.rank] for each in kernels]
            mean = sum(times) // len(times)
            for each, time in zip(kernels, times, strict=True):
                leads[each.rank].append(time - mean)
    for rank, own in leads.items():
        offsets[rank] += median_low(own)


def _meet(kernels: Sequence[_Kernel], offsets: dict[int, int], poll_ns: int) -> _Meeting:
    """It had not ended one poll before it was noticed, except where a watchdog was held up."""
    times = [each.noticed - offsets[each.rank] for each in kernels]
    noticed = min(times)
    unseen = max(each for each in times if each <= noticed + poll_ns) - poll_ns
    earliest = max(unseen, *(each.soonest - offsets[each.rank] for each in kernels))
    middle = (unseen + noticed) // 2
    site = hash(tuple(each.site for each in kernels))
    doubt = round(_CLOCK_ERROR * poll_ns)
    meeting = _Meeting(kernels, earliest - doubt, max(earliest, noticed) + doubt, middle, site)
    for each in kernels:
        each.meeting = meeting
    return meeting


def _in_order(meetings: list[_Meeting]) -> list[_Meeting]:
    """Put each after those that its ranks issued before it, unless they did so in a cycle."""
    ordered: list[_Meeting] = []
    begun: set[_Meeting] = set()
    waiting = [(each, False) for each in sorted(meetings, key=attrgetter("latest"), reverse=True)]
    while waiting:
        meeting, is_ready = waiting.pop()
        if is_ready:
            ordered.append(meeting)
        elif meeting not in begun:
            begun.add(meeting)
            waiting.append((meeting, True))
            before = {each.previous.meeting: None for each in meeting.kernels if each.previous}
            waiting += [(each, False) for each in before if each not in begun]
    return ordered


def _first_guess(meetings: Sequence[_Meeting], poll_ns: int) -> dict[int, int]:
    """Return each site's usual work, and make kernels follow one another unless that cannot be."""
    alike: dict[tuple[int, int], list[_Kernel]] = defaultdict(list)
    for meeting in meetings:
        for party, kernel in enumerate(meeting.kernels):
            alike[meeting.site, party].append(kernel)
    usual: dict[int, int] = {}
    for (site, _), kernels in alike.items():
        works = [k.meeting.end - k.length - k.previous.meeting.end for k in kernels if k.previous]
        work = _usual(works or [0], poll_ns)
        if work > -(_PLAIN_OVERLAP if len(works) > 1 else 1) * poll_ns:
            work = max(work, 0)
            for kernel in kernels:
                kernel.follows = kernel.previous
        usual[site] = min(work, usual.get(site, work))
    return usual


def _leave_room(meetings: Sequence[_Meeting], poll_ns: int) -> None:
    """A kernel ends in time for those that follow it. Clocks that are a little off may disagree."""
    for meeting in reversed(meetings):
        for kernel in meeting.kernels:
            if kernel.follows:
                before = kernel.follows.meeting
                room = max(meeting.latest - kernel.length, before.earliest - poll_ns // 2)
                before.latest = min(before.latest, room)


def _place(meetings: Sequence[_Meeting], usual: dict[int, int], poll_ns: int) -> dict[int, int]:
    """Set the ends, and return for each site the usual work of the party that has least before it.

    That is negative where kernels overlap.
    """
    works: dict[int, list[int]] = defaultdict(list)
    for meeting in meetings:
        kernels = meeting.kernels
        ready = max([k.previous.meeting.end + k.length for k in kernels if k.previous], default=0)
        free = max([k.follows.meeting.end + k.length for k in kernels if k.follows], default=0)
        expected = ready + usual[meeting.site] if ready else meeting.end
        meeting.end = min(max(expected, free, meeting.earliest), meeting.latest)
        if ready:
            works[meeting.site].append(meeting.end - ready)
    return usual | {site: _usual(each, poll_ns) for site, each in works.items()}


def _usual(works: Sequence[int], poll_ns: int) -> int:
    """Take the mean, as polls leave work in lumps, but without pauses, which no poll explains."""
    limit = median(works) + 2 * poll_ns
    return round(fmean([each for each in works if each <= limit]))
