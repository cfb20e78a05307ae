"""The replayed steps of a job, with each rank's work in them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from statistics import fmean, median_low

from commsan.analysis.slowness.overlap import cautious_work
from commsan.analysis.slowness.replay import END, ISSUE, Event, Replay
from commsan.analysis.slowness.stages import by_stage, stage_numbers
from commsan.model.hot_lines import Stack
from commsan.model.tracks import Sample, Timeline

Average = Callable[[list[float]], float]

_OUTLIERS, _FEW_STEPS = 2, 8
_AT_ONCE = 0.1  # of a step's work


class Window:
    """`pauses` are the lengths of the known pauses. Steps that have one are not ordinary."""

    def __init__(
        self, timeline: Timeline, replay: Replay, pauses: Sequence[float], is_inferred: bool
    ) -> None:
        self._is_inferred = is_inferred
        self.timeline, self.replay, self.events = timeline, replay, replay.events
        self.recorded = replay.step_times()
        # A replay begins with the ranks as far apart as they were, which only its first step shows.
        steps = replay.steps[1:]
        usual = median_low(self.recorded[step] for step in steps)
        self.paused = [s for s in steps if pauses and self.recorded[s] > usual + min(pauses) / 2]
        rest = sorted(set(steps) - set(self.paused), key=self.recorded.__getitem__)
        longest = rest[-_OUTLIERS:] if len(rest) >= _FEW_STEPS else []
        self.steps = sorted(set(rest) - {s for s in longest if self.recorded[s] > 2 * usual})
        self.step_s = fmean(self.recorded[step] for step in self.steps)

    @cached_property
    def stage_of(self) -> dict[int, int]:
        """It has the ranks without a track too."""
        timeline = self.timeline
        ranks = {*timeline.hosts, *timeline.tracks}
        is_pipeline = timeline.messages and not self._is_exchange()
        return stage_numbers(ranks, timeline.messages if is_pipeline else ())

    def _is_exchange(self) -> bool:
        """Tell whether the messages pass among equals, as round a ring or between neighbours."""
        places = defaultdict(set)
        for event in self.events:
            places[event.rank].add(event.place)
        # A pipeline's ends differ from its middle. Ranks that pass messages round a ring do not.
        if len(set(map(frozenset, places.values()))) == 1:
            return self._all_send_first() or self._one_answers_at_once()
        # An inferred step may begin anywhere in a schedule.
        return not self._is_inferred and self._all_send_first()

    def _one_answers_at_once(self) -> bool:
        """A stage works on what it has received before it sends anything."""
        holding: set[int] = set()
        held: dict[int, float] = defaultdict(float)
        for event in self.ordinary_events:
            kind = event.call.op.kind if event.call else ""
            if event.rank in holding:
                held[event.rank] += event.work / len(self.steps)
            if (kind, event.kind) == ("recv", END):
                holding.add(event.rank)
            elif (kind, event.kind) == ("send", ISSUE):
                holding.discard(event.rank)
        least_work = min(map(self.mean_work, self.timeline.tracks))
        return min(held.values(), default=least_work) < _AT_ONCE * least_work

    def _all_send_first(self) -> bool:
        """A pipeline's later stages have nothing to send until they have received."""
        first: dict[int, str] = {}
        for event in self.events:
            kind = event.call.op.kind if event.call else ""
            if kind == "send" or (kind == "recv" and event.kind == END):
                first.setdefault(event.rank, kind)
        return set(first.values()) == {"send"}

    @cached_property
    def may_overlap(self) -> bool:
        return any(event.call.may_overlap for event in self.events if event.call)

    @cached_property
    def stages(self) -> dict[int, list[int]]:
        return by_stage(self.stage_of, self.timeline.tracks)

    @cached_property
    def work(self) -> dict[int, dict[int, float]]:
        """By rank and step."""
        work = {rank: dict.fromkeys(self.replay.steps, 0.0) for rank in self.timeline.tracks}
        for event in self.events:
            work[event.rank][event.step] += event.work
        return work

    def mean_work(self, rank: int) -> float:
        return fmean(map(self.work[rank].__getitem__, self.steps))

    @cached_property
    def ordinary_events(self) -> list[Event]:
        steps = set(self.steps)
        return [event for event in self.events if event.step in steps]

    def mean_by_place(
        self, sets: dict[int, int], average: Average = fmean
    ) -> dict[tuple[int, int], float]:
        """Return the mean work before each place, for each numbered set of ranks."""
        seen = defaultdict(list)
        for event in self.ordinary_events:
            if event.rank in sets:
                seen[sets[event.rank], event.place].append(event.work)
        return {key: average(works) for key, works in seen.items()}

    def saved(
        self, work: Sequence[float] | None = None, lags: Sequence[float] | None = None
    ) -> tuple[float, float]:
        """Return how much shorter an ordinary step would be, and one with a pause."""
        if work and self.may_overlap:
            work = cautious_work(self.events, work)
        times = self.replay.step_times(work, lags)
        ordinary = fmean(self.recorded[step] - times[step] for step in self.steps)
        paused = [self.recorded[step] - times[step] for step in self.paused]
        return ordinary, fmean(paused or [ordinary])

    def taken_s(self, work: Sequence[float]) -> float:
        """Return how much work it is certain that one rank is spared in an ordinary step."""
        taken: dict[int, float] = defaultdict(float)
        steps = set(self.steps)
        for event, less in zip(self.events, cautious_work(self.events, work), strict=True):
            taken[event.rank] += (event.work - less) * (event.step in steps)
        return max(taken.values()) / len(steps)

    def samples(self, rank: int, steps: Collection[int] = ()) -> list[Sample]:
        """A device's clock is not its host's, so there all samples count."""
        track = self.timeline.tracks[rank]
        if self.timeline.source == "device":
            return [] if steps else track.samples
        times, ends = [sample.time for sample in track.samples], track.step_ends
        return [
            sample
            for step in steps or self.steps
            for sample in track.samples[
                bisect_left(times, ends[step - 1]) : bisect_left(times, ends[step])
            ]
        ]

    def stacks(self, ranks: Iterable[int]) -> list[Stack]:
        return [sample.frames for rank in ranks for sample in self.samples(rank)]

    def starved_s(self, rank: int) -> float:
        """Return how long a rank is without a processor in an ordinary step."""
        samples = self.samples(rank)
        if len(samples) < 2 or samples[-1].time <= samples[0].time:
            return 0.0
        first, last = samples[0], samples[-1]
        return self.step_s * (last.starved_ns - first.starved_ns) / (last.time - first.time)
