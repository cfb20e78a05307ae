"""Walks one rank's two recordings side by side, as far as the first difference.

Operations are paired by lane and sequence number, so the order between lanes may differ.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Literal, NamedTuple

from commsan.analysis.compare.curves.first_difference import Tolerance
from commsan.analysis.compare.recordings.runs import RunWorld, has_finished
from commsan.analysis.compare.recordings.values import agree, is_incidental, is_small, same_call
from commsan.model.fingerprints import Fingerprint, FingerprintedOp
from commsan.model.frames import Frame, user_frames
from commsan.model.lanes import LaneKey
from commsan.model.ops import Op
from commsan.model.recording import lane_of

Kind = Literal["input", "output", "sequence"]
Source = tuple[LaneKey, int | None]  # a lane, and the one rank that it is heard from, if only one

_AHEAD_LIMIT = 8192  # how far the runs may differ in the order between lanes
_SITES_KEPT = 16384


class Frontier(NamedTuple):
    """How far a rank had got: enough to tell what came before it on other ranks."""

    issued: dict[LaneKey, int]
    heard: dict[Source, int]


@dataclass
class Difference:
    """The first operation of one rank that differs between the runs."""

    rank: int
    kind: Kind
    a: FingerprintedOp | None
    b: FingerprintedOp | None
    frontier: Frontier
    nth: int  # among the calls from its line

    @property
    def op(self) -> Op:
        either = self.b or self.a
        assert either
        return either.op

    def value(self, call: FingerprintedOp) -> Fingerprint | None:
        """Return the fingerprint that is compared, of either run's call."""
        return call.output if self.kind == "output" else call.input


@dataclass
class WalkResult:
    """What came of one rank's walk."""

    frontier: Frontier  # where it ended
    difference: Difference | None = None
    compared: int = 0
    last: Op | None = None
    before_hole: int | None = None  # how many were compared before the first lost record
    unread: set[LaneKey] = field(default_factory=set)  # lanes with an input of unknown values
    has_unread_result: bool = False
    incidental: Op | None = None
    small_differences: int = 0
    has_large: bool = False


class _Call(NamedTuple):
    record: FingerprintedOp
    lane: LaneKey
    seq: int
    site: int
    line: int


class _RankCalls:
    """One rank's calls in one run, read one at a time."""

    def __init__(self, run_world: RunWorld, rank: int) -> None:
        self.counts = run_world.counts(rank)
        self.has_finished = has_finished(run_world.recorded.ranks[rank])
        self.reached: dict[LaneKey, int] = {}
        self.known: set[int] = set()  # the sites of the calls that have been paired
        self.has_hole = False
        self.calls = self._calls(run_world, rank)

    def _calls(self, run_world: RunWorld, rank: int) -> Iterator[_Call]:
        stacks: dict[int, tuple[tuple[Frame, ...], int, int]] = {}
        for record in run_world.ops(rank):
            op = record.op
            lane, seq = run_world.lane(lane_of(op)), op.seq or 0
            if id(op.frames) not in stacks:
                if len(stacks) >= _SITES_KEPT:
                    stacks.clear()
                shown = user_frames(op.frames)[:1]
                line = hash(tuple((f.file.rpartition("/")[2], f.line) for f in shown))
                stacks[id(op.frames)] = op.frames, hash(op.frames), line
            _, site, line = stacks[id(op.frames)]
            self.has_hole |= seq != self.reached.get(lane, 0) + 1
            self.reached[lane] = seq
            yield _Call(record, lane, seq, hash((lane, site)), hash((lane, op.kind, line)))


class _Extra(NamedTuple):
    """A call that only one run has."""

    difference: Difference
    longer: _RankCalls


class _Wait(NamedTuple):
    """A pair of calls whose results are compared once the walk reaches their wait."""

    end: float
    order: int
    ours: _Call
    theirs: _Call
    nth: int


class Walk:
    """Pairs one rank's calls in two runs, and compares each pair."""

    def __init__(
        self, a: RunWorld, b: RunWorld, rank: int, tolerance: Tolerance, small: bool
    ) -> None:
        """With `small` false, the values in small tensors are passed over."""
        self._rank, self._tolerance, self._small = rank, tolerance, small
        self._a, self._b = _RankCalls(a, rank), _RankCalls(b, rank)
        self._now = Frontier({}, {})
        self._result = WalkResult(self._now)
        self._ahead: OrderedDict[tuple[LaneKey, int], _Call] = OrderedDict()  # of the first run
        self._waits: list[_Wait] = []
        self._lines: Counter[int] = Counter()
        self._extra: _Extra | None = None  # the first that one run lacks
        self._has_same_code = True  # every pair so far came from the same line in both runs
        self._goes_on = False  # one run repeats its calls where the other has no more of them

    def run(self) -> WalkResult:
        self._result.difference = self._first_difference()
        if self._result.difference:
            self._result.frontier = self._result.difference.frontier
        return self._result

    def _first_difference(self) -> Difference | None:
        for theirs in self._b.calls:
            if found := self._finish_waits(theirs.record.op.index):
                return found
            if theirs.seq > self._a.counts.get(theirs.lane, 0):
                self._note_extra(theirs, self._b)
            elif ours := self._partner(theirs):
                if found := self._compare(ours, theirs):
                    is_end = found.kind != "output" and self._has_left_loop(ours, theirs)
                    return self._finish_waits(float("inf")) if is_end else found
            else:
                self._skip()
        if found := self._finish_waits(float("inf")):
            return found
        for ours in chain(self._ahead.values(), self._a.calls):
            if ours.seq > self._b.counts.get(ours.lane, 0):
                self._note_extra(ours, self._a)
            else:
                self._skip()
        if self._extra and not self._goes_on and self._other(self._extra.longer).has_finished:
            return self._extra.difference
        return None

    def _partner(self, theirs: _Call) -> _Call | None:
        while self._a.reached.get(theirs.lane, 0) < theirs.seq:
            ours = next(self._a.calls, None)
            if ours is None:
                break
            if ours.seq > self._b.counts.get(ours.lane, 0):
                self._note_extra(ours, self._a)
                continue
            self._ahead[ours.lane, ours.seq] = ours
            if len(self._ahead) > _AHEAD_LIMIT:
                self._ahead.popitem(last=False)
                self._skip()
        return self._ahead.pop((theirs.lane, theirs.seq), None)

    def _compare(self, ours: _Call, theirs: _Call) -> Difference | None:
        result, a, b = self._result, ours.record, theirs.record
        if self._extra and self._confirms_extra(theirs, self._extra.longer):
            return self._extra.difference
        if not same_call(a, b):
            return self._difference("sequence", ours, theirs)
        if not agree(a.input, b.input, self._tolerance) and self._matters(a, b, is_input=True):
            kind: Kind = "sequence" if self._is_displaced(ours, theirs) else "input"
            return self._difference(kind, ours, theirs)
        has_values = (a.input or a.output) and (b.input or b.output)
        if not has_values and self._has_same_code and self._is_displaced(ours, theirs, sure=True):
            return self._difference("sequence", ours, theirs)
        self._has_same_code &= ours.line == theirs.line
        is_next = theirs.seq == self._now.issued.get(theirs.lane, 0) + 1
        if (self._a.has_hole or self._b.has_hole) and not is_next:
            self._skip()
        if not (a.input and b.input) and b.op.kind not in ("recv", "barrier", "broadcast"):
            result.unread.add(theirs.lane)
        result.compared, result.last = result.compared + 1, b.op
        result.has_large = result.has_large or not (b.is_pickled or is_small(b.op))
        self._now.issued[theirs.lane] = theirs.seq
        if len(self._lines) < _SITES_KEPT or theirs.line in self._lines:
            self._lines[theirs.line] += 1
        if len(self._b.known) < _SITES_KEPT:
            self._a.known.add(ours.site)
            self._b.known.add(theirs.site)
        # A wait that is not seen may have been at once.
        end = b.finished or b.op.index + 0.5
        heapq.heappush(self._waits, _Wait(end, b.op.index, ours, theirs, self._lines[theirs.line]))
        return None

    def _is_displaced(self, ours: _Call, theirs: _Call, sure: bool = False) -> bool:
        """Tell whether two calls of one shape are different calls, allowing for edited code."""
        known = ours.site in self._a.known, theirs.site in self._b.known
        is_longer = self._a.counts[ours.lane] != self._b.counts.get(ours.lane)
        if sure:
            return ours.line != theirs.line and (all(known) or (is_longer and any(known)))
        if ours.line == theirs.line:
            return is_longer and any(known) and not all(known)
        return (self._has_same_code and any(known)) or (is_longer and not all(known))

    def _finish_waits(self, before: float) -> Difference | None:
        while self._waits and self._waits[0].end < before:
            _, _, ours, theirs, nth = heapq.heappop(self._waits)
            a, b = ours.record, theirs.record
            if source := _source(b.op, theirs.lane):
                self._now.heard[source] = max(self._now.heard.get(source, 0), theirs.seq)
            is_same = agree(a.output, b.output, self._tolerance)
            if not (a.output and b.output) or (
                not is_same and (a.may_be_overwritten or b.may_be_overwritten)
            ):
                self._result.has_unread_result |= bool(source) and b.op.kind != "barrier"
            elif not is_same and self._matters(a, b, is_input=False):
                return Difference(self._rank, "output", a, b, self._frontier(), nth)
        return None

    def _matters(self, a: FingerprintedOp, b: FingerprintedOp, is_input: bool) -> bool:
        if is_incidental(a) and is_incidental(b):
            self._result.incidental = self._result.incidental or (b.op if is_input else None)
            return False
        if not self._small and is_small(b.op):
            self._result.small_differences += is_input
            return False
        return True

    def _note_extra(self, call: _Call, calls: _RankCalls) -> None:
        self._goes_on |= call.site in calls.known
        if self._extra is None:
            sides = (call, None) if calls is self._a else (None, call)
            self._extra = _Extra(self._difference("sequence", *sides), calls)

    def _confirms_extra(self, theirs: _Call, longer: _RankCalls) -> bool:
        """A run that is only shorter has nothing left to pair but its closing calls."""
        if not self._goes_on:
            return self._other(longer).has_finished or theirs.site in self._b.known
        shorter = self._other(longer)
        has_more = longer.counts.get(theirs.lane, 0) > shorter.counts.get(theirs.lane, 0)
        is_repeated = theirs.site in self._b.known and not has_more
        return is_repeated and shorter.has_finished

    def _has_left_loop(self, ours: _Call, theirs: _Call) -> bool:
        """Tell whether one run has left its loop for good, while the other goes round again."""
        a, b = self._a, self._b
        if sum(a.counts.values()) < sum(b.counts.values()):
            shorter, rest = a, chain([ours], self._ahead.values(), a.calls)
            repeats = theirs.site in b.known
        else:
            shorter, rest = b, chain([theirs], b.calls)
            repeats = any(call.site in a.known for call in (ours, *self._ahead.values()))
        if not (repeats or self._goes_on) or not shorter.has_finished or a.counts == b.counts:
            return False
        return all(call.site not in shorter.known for call in islice(rest, _AHEAD_LIMIT))

    def _skip(self) -> None:
        if self._result.before_hole is None:
            self._result.before_hole = self._result.compared

    def _other(self, calls: _RankCalls) -> _RankCalls:
        return self._b if calls is self._a else self._a

    def _frontier(self) -> Frontier:
        return Frontier(dict(self._now.issued), dict(self._now.heard))

    def _difference(self, kind: Kind, ours: _Call | None, theirs: _Call | None) -> Difference:
        nth = self._lines[theirs.line] + 1 if theirs else 1
        a, b = (call.record if call else None for call in (ours, theirs))
        return Difference(self._rank, kind, a, b, self._frontier(), nth)


def _source(op: Op, lane: LaneKey) -> Source | None:
    """Return whom a rank has surely heard from once it has waited for an operation."""
    is_root = op.peer == op.rank
    if op.kind == "recv":
        return LaneKey(lane.group, "send", op.rank, lane.tag), op.peer
    if op.kind in ("broadcast", "scatter"):
        return None if is_root else (lane, op.peer)
    if op.kind == "send" or (op.kind in ("reduce", "gather") and not is_root):
        return None
    return lane, None
