"""Sums up one rank's step times in bounded space, as its steps end."""

from collections import deque
from operator import add
from typing import NamedTuple

from commsan.model.hot_lines import Stack, hot_line, own_frames
from commsan.model.pace import PACKED, PAUSES_OF_A_KIND, Pace, Pause, StepTimes
from commsan.model.sampling import SAMPLE_PERIOD_S, noticed_between
from commsan.model.tracks import Sample

LONG_WAIT_NS = 2_000_000
_RECENT = 16
_NEIGHBOURS = 4  # on each side: a step is a pause only if those after it are quick again
_LEAST_PAUSE_S, _LEAST_PAUSE_SHARE = 0.1, 0.25
_SAMPLES_IN_A_STEP, _USUAL_SAMPLES = 4096, 32
_KINDS_OF_PAUSE = 6
_PAUSED = StepTimes._fields.index("paused")


class _Step(NamedTuple):
    number: int
    times: StepTimes
    ended: int
    samples: list[Stack]


class PaceLog:
    """`entries` is how many sums it keeps for the whole run."""

    def __init__(self, entries: int = 128) -> None:
        self.entries = entries
        self.hides_waits = False
        self._step = self._ended = self._first = 0
        self._stride = 1
        self._totals: list[list[float]] = []
        self._recent: deque[_Step] = deque(maxlen=_RECENT)
        self._blocked = self._long_waits = self._starved = self._starved_before = 0
        self._samples: list[Stack] = []
        self._usual: deque[Stack] = deque(maxlen=_USUAL_SAMPLES)
        self._collections: deque[int] = deque(maxlen=_USUAL_SAMPLES)
        self._pauses: dict[object, deque[Pause]] = {}

    def add_wait(self, nanoseconds: int) -> None:
        self._blocked += nanoseconds
        if nanoseconds > LONG_WAIT_NS:
            self._long_waits += nanoseconds

    def add_sample(self, sample: Sample) -> None:
        self._starved = sample.starved_ns
        if sample.has_collected:
            self._collections.append(sample.time)
        if len(self._samples) < _SAMPLES_IN_A_STEP:
            self._samples.append(sample.frames)

    def end_step(self, number: int, time: int) -> None:
        if number <= self._step:
            return  # another optimizer of the same step
        if self._step:
            self._first = self._first or self._step + 1
            starved = max(self._starved - self._starved_before, 0) if self._starved_before else 0
            took = max(time - self._ended, 1)
            blocked = min(max(self._blocked, 0), took)
            times = StepTimes(number - self._step, took / 1e9, blocked / 1e9, 0.0, starved / 1e9)
            total = self._total_of(number)
            total[:] = map(add, total, times)
            self._recent.append(_Step(number, times, time, self._samples))
            if len(self._recent) > _NEIGHBOURS + 2:
                self._judge(list(self._recent)[-2 * _NEIGHBOURS - 1 :])
        self._step, self._ended, self._samples = number, time, []
        self._blocked, self._starved_before = 0, self._starved

    def _total_of(self, step: int) -> list[float]:
        while (index := (step - self._first) // self._stride) >= self.entries:
            pairs = (self._totals[at : at + 2] for at in range(0, len(self._totals), 2))
            self._totals = [list(map(sum, zip(*pair, strict=True))) for pair in pairs]
            self._stride *= 2
        while len(self._totals) <= index:
            self._totals.append([0.0] * len(StepTimes._fields))
        return self._totals[index]

    def _judge(self, steps: list[_Step]) -> None:
        step = steps[-_NEIGHBOURS - 1]
        if step.times.took < _LEAST_PAUSE_S:
            self._usual.extend(step.samples)
            return
        sides = steps[: -_NEIGHBOURS - 1], steps[-_NEIGHBOURS:]
        usual = max((_middle(side) for side in sides), key=lambda times: times.took)
        extra = step.times.took - usual.took * step.times.steps
        if extra < max(_LEAST_PAUSE_S, _LEAST_PAUSE_SHARE * usual.took):
            self._usual.extend(step.samples)
            return
        self._total_of(step.number)[_PAUSED] += extra
        is_own = step.times.work - usual.work * step.times.steps >= extra / 2
        if is_own and step.times.starved - usual.starved < extra / 2:
            self._keep(self._pause(step, extra, usual.took, steps))

    def _pause(self, step: _Step, extra: float, usual_s: float, around: list[_Step]) -> Pause:
        scale = usual_s / SAMPLE_PERIOD_S / max(len(self._usual), 1)
        frames, _ = hot_line(step.samples, self._usual, scale)
        # The collector holds the GIL, so the sampler misses its turns.
        was_held = len(step.samples) <= 1 + (usual_s + extra / 2) / SAMPLE_PERIOD_S
        is_rare = sum(map(self._has_collected, around)) <= _NEIGHBOURS or usual_s < SAMPLE_PERIOD_S
        return Pause(
            step=step.number,
            extra_s=extra,
            frames=frames,
            branch=next(reversed(own_frames(frames, self._usual)), None),
            has_collected=self._has_collected(step) and was_held and is_rare,
        )

    def _has_collected(self, step: _Step) -> bool:
        return noticed_between(self._collections, step.ended - step.times.took * 1e9, step.ended)

    def _keep(self, pause: Pause) -> None:
        """Frequent short pauses must not push out the rare long ones."""
        kind = pause.has_collected or pause.branch
        self._pauses.setdefault(kind, deque(maxlen=PAUSES_OF_A_KIND)).append(pause)
        if len(self._pauses) > _KINDS_OF_PAUSE:
            del self._pauses[min(self._pauses, key=self._cost_of)]

    def _cost_of(self, kind: object) -> float:
        return sum(pause.extra_s for pause in self._pauses[kind])

    def summary(self, clock_offset_ns: int = 0, active_ns: int = 0) -> Pace:
        return Pace(
            step=self._step,
            ended_ns=self._ended and self._ended + clock_offset_ns,
            first_step=self._first,
            stride=self._stride,
            totals=b"".join([PACKED.pack(*total) for total in self._totals]),
            recent=b"".join([PACKED.pack(*step.times) for step in self._recent]),
            pauses=tuple(pause for alike in self._pauses.values() for pause in alike),
            active_s=max(active_ns, 0) / 1e9,
            long_waits_s=self._long_waits / 1e9,
            hides_waits=self.hides_waits,
        )


def _middle(steps: list[_Step]) -> StepTimes:
    return sorted((step.times for step in steps), key=lambda t: t.took)[(len(steps) - 1) // 2]
