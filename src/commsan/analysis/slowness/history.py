"""The ranks' step times over the whole run, side by side."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from operator import sub

from commsan.model.pace import PACKED, Pace, column
from commsan.model.pace_log import PaceLog
from commsan.model.tracks import Track


class StepHistory:
    """Its entries are the stretches of steps that every rank has ended at least a part of."""

    def __init__(self, paces: Mapping[int, Pace]) -> None:
        timed = {rank: pace for rank, pace in sorted(paces.items()) if pace.totals}
        # A rank that began to count elsewhere, or has stopped early, would line up with no other.
        firsts = sorted(pace.first_step for pace in timed.values())
        self.first = firsts[len(firsts) // 2] if firsts else 0
        self.paces = {rank: pace for rank, pace in timed.items() if pace.first_step == self.first}
        self.stride = max((pace.stride for pace in self.paces.values()), default=1)
        self.step = min((pace.step for pace in self.paces.values()), default=-1)
        counts = (
            -(-len(p.totals) // PACKED.size * p.stride // self.stride) for p in self.paces.values()
        )
        self.size = min(max((self.step - self.first) // self.stride + 1, 0), min(counts, default=0))

    def first_step_of(self, entry: int) -> int:
        return self.first + entry * self.stride

    def sums(self, rank: int, field: str) -> Sequence[float]:
        pace = self.paces[rank]
        values = column(pace.totals, field)
        if (merged := self.stride // pace.stride) > 1:
            values = [sum(values[at : at + merged]) for at in range(0, len(values), merged)]
        return values[: self.size]

    def per_step(self, rank: int, field: str, entries: slice = slice(None)) -> float:
        return sum(self.sums(rank, field)[entries]) / (sum(self.sums(rank, "steps")[entries]) or 1)

    def means(self, field: str) -> list[float]:
        """Return a step's mean in each entry, over a sample of the ranks."""
        values, counts = (
            _added(self.sums(r, name) for r in self._sample) for name in (field, "steps")
        )
        return [value / (count or 1) for value, count in zip(values, counts, strict=False)]

    @cached_property
    def _sample(self) -> list[int]:
        return list(self.paces)[:: len(self.paces) // 64 + 1]


def _added(rows: Iterable[Sequence[float]]) -> list[float]:
    return list(map(sum, zip(*rows, strict=False)))


def pace_of(track: Track, with_samples: bool) -> Pace:
    """Sum up a track as its supervisor would have."""
    log = PaceLog()
    waits, covered = [], 0
    for began, ended in sorted((c.wait_began, c.ended) for c in track.calls if c.ended):
        if ended > covered:  # one kernel may run within another
            waits.append((ended, ended - max(began, covered)))
            covered = ended
    waits.reverse()
    samples = track.samples[::-1] if with_samples else []
    for step, time in track.step_ends.items():
        while waits and waits[-1][0] <= time:
            log.add_wait(waits.pop()[1])
        while samples and samples[-1].time <= time:
            log.add_sample(samples.pop())
        log.end_step(step, time)
    return log.summary()


def recent_work(paces: Mapping[int, Pace]) -> dict[int, list[float]]:
    """Return each rank's own work in the last few steps that most ranks have ended."""
    steps = sorted(pace.step for pace in paces.values())
    last = steps[len(steps) // 10] if steps else 0
    work = {}
    for rank, pace in paces.items():
        own = list(map(sub, column(pace.recent, "took"), column(pace.recent, "blocked")))
        work[rank] = own[: max(len(own) - (pace.step - last), 0)] if pace.step >= last else []
    common = min((len(own) for own in work.values() if own), default=0)
    return {rank: own[-common:] for rank, own in work.items() if own}
