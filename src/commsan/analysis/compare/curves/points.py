"""Puts two runs' series on one axis of steps."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice, pairwise
from typing import NamedTuple

from commsan.model.curves import EPOCH, STEP_TIME, THROUGHPUT, Series, Track, TrainingRun


class Sample(NamedTuple):
    """One logged value. `location` is its file and line, as in `model.curves`."""

    step: int
    value: float
    location: int
    rank: int | None


class Span(NamedTuple):
    """The first and the last of some steps."""

    first: int
    last: int


class Point(NamedTuple):
    """All that a run logged at one step."""

    step: int
    samples: list[Sample]


@dataclass(frozen=True)
class Axis:
    """A series, and how its positions become steps."""

    run: TrainingRun
    series: Series
    scale: int = 1
    epoch_length: int = 0
    offset: int = 0  # where the other run numbers the same steps one higher or lower

    def points(self) -> Iterator[Point]:
        tracks = map(self._samples, self.series.tracks)
        merged = heapq.merge(*tracks, key=lambda sample: sample.step)
        for step, samples in groupby(merged, key=lambda sample: sample.step):
            yield Point(step, list(samples))

    @property
    def span(self) -> Span:
        first = min(track.positions[0] for track in self.series.tracks)
        last = max(track.positions[-1] for track in self.series.tracks)
        return Span(self._step(first), self._step(last))

    @property
    def interval(self) -> int:
        """Return the usual number of steps between two values."""
        steps = [point.step for point in islice(self.points(), 100)]
        strides = Counter(later - earlier for earlier, later in pairwise(steps))
        return max(strides, key=lambda stride: (strides[stride], stride), default=steps[0] or 1)

    def _samples(self, track: Track) -> Iterator[Sample]:
        for position, value, location in zip(
            track.positions, track.values, track.locations, strict=True
        ):
            yield Sample(self._step(position), value, location, track.rank)

    def _step(self, position: int) -> int:
        epoch, step = divmod(position, EPOCH)
        return epoch * self.epoch_length + step * self.scale + self.offset


def common_axes(a: TrainingRun, b: TrainingRun, metric: str) -> tuple[Axis, Axis] | None:
    """Choose each run's best series of a metric, of one style where both have it."""
    pairs = [
        (ours, theirs)
        for ours in (*a.series, *a.timings)
        for theirs in (*b.series, *b.timings)
        if ours.metric == theirs.metric == metric and _can_line_up(ours, theirs)
    ]
    for ours, theirs in sorted(pairs, key=_merit, reverse=True):
        length = _epoch_length(ours, theirs)
        if scales := _scales(Axis(a, ours), Axis(b, theirs)):
            return Axis(a, ours, scales[0], length), Axis(b, theirs, scales[1], length)
    return None


def _can_line_up(ours: Series, theirs: Series) -> bool:
    if ours.unit != theirs.unit and {ours.unit, theirs.unit} != {"step", "entry"}:
        return False
    if ours.metric in (STEP_TIME, THROUGHPUT) and ours.style != theirs.style:
        return False  # they may be in other units, or leave out other parts of a step
    if ours.bucketed or theirs.bucketed:
        positions = zip(ours.tracks[0].positions, theirs.tracks[0].positions, strict=False)
        return ours.bucketed == theirs.bucketed and all(x == y for x, y in positions)
    return True


def _merit(pair: tuple[Series, Series]) -> tuple[object, ...]:
    ours, theirs = pair
    return (
        ours.style == theirs.style,
        not (ours.counts_calls or theirs.counts_calls),
        sum(series.unit == "step" for series in pair),
        min(max(len(track.values) for track in series.tracks) for series in pair),
        min(series.precision.digits for series in pair),
    )


def _epoch_length(*both: Series) -> int:
    restarting = [series for series in both if series.per_epoch]
    steps = [
        extreme(position % EPOCH for position in track.positions)
        for series in restarting
        for track in series.tracks
        for extreme in (min, max)
    ]
    seen = max(steps) + (min(steps) == 0) if steps else 0
    return max([seen, *(series.epoch_length or 0 for series in restarting)])


def _scales(a: Axis, b: Axis) -> tuple[int, int] | None:
    """Where a log only counts its entries, the epochs in it show how long each entry is."""
    a_counts, b_counts = a.series.unit == "entry", b.series.unit == "entry"
    if not (a_counts or b_counts):
        return 1, 1
    if not b_counts:
        scales = _scales(b, a)
        return scales and (scales[1], scales[0])
    alike = 1 if a_counts else a.interval
    ours, theirs = a.series.epochs_per_step, b.series.epochs_per_step
    if not (ours and theirs and ours.least and theirs.least):
        return 1, alike
    least, most = theirs.least / ours.most, theirs.most / ours.least
    if least <= alike <= most:
        return 1, alike
    for scale in range(1, 1001 if a_counts else 2):
        other = round(scale * (least + most) / 2)
        if other and least <= other / scale <= most:
            return scale, other
    return None
