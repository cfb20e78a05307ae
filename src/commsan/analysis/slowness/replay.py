"""Some steps of a job as a graph of dependencies, which can be run again with other durations.

A rank alternates between its own work and waits. A wait ends a fixed time after the last party has
issued the operation. With the recorded durations, a replay gives back the recorded times.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from math import inf
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct

from commsan.analysis.slowness.matching import Parties, waited_long, was_held
from commsan.model.ops import SYNCHRONISING, Op
from commsan.model.tracks import TimedCall, Timeline

ISSUE, _BEGIN, END, STEP = range(4)
_NOTHING = 0  # the operation of an event that depends on none, and on which none depends
_ONE_WAY = ("send", "recv", "broadcast", "scatter")
_TOGETHER_S = 0.0002
_CLOCK_ERROR_S, _ROUNDING_NS = 0.001, 100_000


class Operation(Struct, gc=False):
    """Times are in seconds, by the common clock."""

    op: Op
    parties: Parties
    is_whole: bool  # every party has a track
    ready: float  # when the last rank that it depends on issued it
    root: int | None  # that rank, if there is only one
    transfer: float | None  # from then until it ended, if anybody saw that


class Event(Struct, gc=False):
    """An issue, the end of a wait or the end of a step, with the work that came before it."""

    kind: int
    rank: int
    step: int
    place: int  # the same for the like event of another step or rank
    call: TimedCall | None
    operation: int
    work: float
    fixed: float = 0.0  # blocked, for no reason that is in the graph
    lag: float = 0.0  # for END: since its operation was ready
    waiting: float = 0.0
    transfer: float = 0.0
    time: float = 0.0


class _Point(NamedTuple):
    time: int
    kind: int
    call: TimedCall | None


class Replay:
    """`steps` are consecutive, and every track has their ends and that of the one before."""

    def __init__(
        self, timeline: Timeline, matched: Sequence[Parties], offsets: dict[int, int], steps: range
    ) -> None:
        self._timeline, self.steps = timeline, steps
        first = min(timeline.tracks)
        zero = timeline.tracks[first].step_ends[steps[0] - 1] - offsets[first]
        self._zeros = {rank: zero + offsets[rank] for rank in timeline.tracks}
        self._slack = _CLOCK_ERROR_S if any(offsets.values()) else 0.0
        self._buffered = {
            self._kind_of(each[0][1].op) for each in matched if self._left_early(each)
        }
        self.operations = [self._operation(parties) for parties in matched]
        self._numbers = {
            id(call): number for number, parties in enumerate(matched, 1) for _, call in parties
        }
        self._usual = self._usual_transfers()
        self._places: dict[Hashable, int] = {}
        self._starts = {
            rank: self._seconds(rank, track.step_ends[steps[0] - 1])
            for rank, track in timeline.tracks.items()
        }
        self.events = _in_causal_order({rank: list(self._events(rank)) for rank in self._starts})

    def step_times(
        self, work: Sequence[float] | None = None, lags: Sequence[float] | None = None
    ) -> dict[int, float]:
        """Return how long each step takes with these durations, one for each event."""
        events = self.events
        now, ready = dict(self._starts), [-inf] * (len(self.operations) + 1)
        ends = dict.fromkeys(self.steps, 0.0)
        work = [event.work for event in events] if work is None else work
        lags = [event.lag for event in events] if lags is None else lags
        for event, own, lag in zip(events, work, lags, strict=True):
            time, number = now[event.rank] + own + event.fixed, event.operation
            if event.kind == END:
                if ready[number] + lag > time:
                    time = ready[number] + lag
            elif number and time > ready[number]:
                ready[number] = time
            elif event.kind == STEP:
                ends[event.step] += time
            now[event.rank] = time
        ends[self.steps[0] - 1] = sum(self._starts.values())
        return {step: (ends[step] - ends[step - 1]) / len(now) for step in self.steps}

    def operation_of(self, event: Event) -> Operation | None:
        return self.operations[event.operation - 1] if event.operation else None

    def _seconds(self, rank: int, time: int) -> float:
        return (time - self._zeros[rank]) / 1e9

    def _size_of(self, op: Op) -> int:
        return 2 if op.is_p2p else len(self._timeline.groups.get(op.group, ()))

    def _left_early(self, parties: Parties) -> bool:
        """Tell whether a sender or a root was done before the last receiver had come."""
        if parties[0][1].op.kind not in _ONE_WAY:
            return False
        ready = max(self._seconds(rank, call.issued) for rank, call in parties) - _CLOCK_ERROR_S
        return any(self._seconds(rank, c.ended) < ready for rank, c in parties if c.ended)

    def _operation(self, parties: Parties) -> Operation:
        (first, call), zeros = parties[0], self._zeros
        op, root = call.op, None
        source = first if op.kind == "send" else op.peer
        ready = max([call.issued - zeros[rank] for rank, call in parties]) / 1e9
        if op.kind in _ONE_WAY and self._kind_of(op) in self._buffered:
            for rank, call in parties:
                was_kept = (
                    waited_long(call) and self._seconds(rank, call.ended) >= ready - self._slack
                )
                if rank == source and not was_kept:
                    root, ready = rank, self._seconds(rank, call.issued)
        ends = [
            (call.ended - zeros[rank]) / 1e9
            for rank, call in parties
            if call.ended
            and was_held(call, root is not None)
            and (rank != source or op.kind not in _ONE_WAY)
        ]
        after = [end - ready for end in ends if end >= ready - self._slack]
        transfer = max(min(after), 0.0) if after else None
        return Operation(op, parties, len(parties) >= self._size_of(op), ready, root, transfer)

    def _kind_of(self, op: Op) -> Hashable:
        return op.is_p2p or op.kind, self._size_of(op), op.inputs or op.outputs

    def _usual_transfers(self) -> dict[Hashable, float]:
        """A wait for a rank without a track would pass for transfer, and outlast every remedy."""
        seen = defaultdict(list)
        for each in self.operations:
            if not each.is_whole and each.transfer is not None:
                seen[self._kind_of(each.op)].append(each.transfer)
        return {kind: sorted(times)[len(times) // 4] for kind, times in seen.items()}

    def _points(self, rank: int) -> list[_Point]:
        track = self._timeline.tracks[rank]
        since, until = track.step_ends[self.steps[0] - 1], track.step_ends[self.steps[-1]]
        points = [_Point(track.step_ends[step], STEP, None) for step in self.steps]
        for call in track.calls:
            if since <= call.issued < until:
                points.append(_Point(call.issued, ISSUE, call))
            if since < call.ended <= until:
                points.append(_Point(max(call.wait_began, since), _BEGIN, call))
                points.append(_Point(call.ended, END, call))
        return sorted(points, key=_turn)

    def _events(self, rank: int) -> Iterator[Event]:
        step, before = self.steps[0], self._starts[rank]
        counts: Counter[Hashable] = Counter()
        work = held = 0.0
        open_waits = 0
        ending: list[Event] = []  # waits that ended together
        for moment, kind, call in self._points(rank):
            time = max(self._seconds(rank, moment), before)
            if open_waits:
                held += time - before
            else:
                work += time - before
            before = time
            open_waits += (kind == _BEGIN) - (kind == END)
            if kind == _BEGIN:
                continue
            if ending and (kind != END or work or held > _TOGETHER_S):
                yield from self._tied(ending)
                ending = []
            sort = (kind, call.op.kind, self._size_of(call.op)) if call else ()
            counts[sort] += 1
            place = self._places.setdefault((sort, counts[sort]), len(self._places))
            number = self._numbers.get(id(call), _NOTHING)
            event = Event(kind, rank, step, place, call, number, work, held, time=time)
            work = held = 0.0
            if kind == END:
                ending.append(event)
                continue
            if (operation := self.operation_of(event)) and operation.root not in (None, rank):
                event.operation = _NOTHING
            yield event
            if kind == STEP:
                step += 1
                counts.clear()

    def _tied(self, ending: list[Event]) -> list[Event]:
        """Tie waits to their operations. Of several that end together, the latest counts."""
        tied = []
        for event in ending:
            operation = self.operation_of(event)
            if operation and event.call and self._depends(event, event.call.op, operation):
                tied.append((event, event.call, operation))
            else:
                event.operation = _NOTHING
        first = ending[0]
        ready = max((operation.ready for _, _, operation in tied), default=-inf)
        first.transfer = max(min(first.time - ready, first.fixed), 0.0)
        first.waiting = first.fixed - first.transfer
        for event, call, operation in tied:
            event.lag = event.time - ready
            if not was_held(call, operation.root is not None):
                event.lag = min(event.lag, operation.transfer or 0.0)
                continue
            first.fixed = 0.0
            if not operation.is_whole:
                event.lag = min(event.lag, self._usual.get(self._kind_of(operation.op), 0.0))
        if any(not operation.is_whole for _, _, operation in tied):
            unexplained = max(first.transfer - max(event.lag for event, _, _ in tied), 0.0)
            first.transfer, first.waiting = (
                first.transfer - unexplained,
                first.waiting + unexplained,
            )
        return ending

    def _depends(self, event: Event, op: Op, operation: Operation) -> bool:
        """A sender or a root may be done before the other ranks have come."""
        if operation.root == event.rank:
            return False
        must = op.kind in SYNCHRONISING or op.kind == "recv"
        return must or event.time >= operation.ready - self._slack


def _turn(point: _Point) -> tuple[int, int]:
    """What comes just as a wait ends comes after it, even if inexact times say otherwise."""
    if point.call and point.kind == END:
        length = point.call.ended - point.call.wait_began
        return point.time - min(length // 2, _ROUNDING_NS), END
    return point.time, -1 if point.kind == STEP else point.kind


def _in_causal_order(by_rank: dict[int, list[Event]]) -> list[Event]:
    """Put each wait after the issues that it depends on."""
    missing = Counter(e.operation for each in by_rank.values() for e in each if e.kind == ISSUE)
    missing[_NOTHING] = -1
    left = {rank: deque(events) for rank, events in by_rank.items()}
    blocked: dict[int, list[int]] = defaultdict(list)
    free, ordered = list(left), []
    while free:
        rank = free.pop()
        events = left[rank]
        while events:
            event = events[0]
            if event.kind == END and missing[event.operation] > 0:
                blocked[event.operation].append(rank)
                break
            if event.kind == ISSUE:
                missing[event.operation] -= 1
                if not missing[event.operation]:
                    free += blocked.pop(event.operation, ())
            ordered.append(events.popleft())
        if not free and any(left.values()):
            # Clocks that are a little off can make a wait seem to depend on what followed it.
            waits = ((each[0].time, rank) for rank, each in left.items() if each)
            rank = min(waits, key=itemgetter(0))[1]
            event = left[rank][0]
            blocked[event.operation].remove(rank)
            event.operation, event.fixed = _NOTHING, event.waiting + event.transfer
            free.append(rank)
    return ordered
