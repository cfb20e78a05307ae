"""Gathers one metric's values compactly, whatever the order in which ranks and restarts log."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import chain, pairwise
from operator import itemgetter
from typing import NamedTuple

from commsan.model.curves import EPOCH, LOSS, Precision, Series, Track
from commsan.readers.curves.column import CHUNK, Column, SpillFile
from commsan.readers.curves.formats import Style


def precision_of(number: str) -> Precision:
    mantissa, _, exponent = number.lower().partition("e")
    whole, _, fraction = mantissa.partition(".")
    digits = (whole + fraction).replace(",", "").lstrip("+-0")
    return Precision(len(fraction) - int(exponent or 0), len(digits))


def finest(one: Precision, other: Precision) -> Precision:
    return Precision(max(one.decimals, other.decimals), max(one.digits, other.digits))


class _Value(NamedTuple):
    position: int
    order: int  # in the log
    value: float
    location: int


class _Track:
    """One rank's values, in the order in which they were logged."""

    def __init__(self, spill_file: SpillFile) -> None:
        self._spill_file = spill_file
        self.positions = Column[int]("q", spill_file)
        self.values = Column[float]("d", spill_file)
        self.locations = Column[int]("q", spill_file)
        self.first = 0  # of the positions
        self.shared = False  # by several ranks or microbatches, so that steps come in any order

    def append(self, position: int, value: float, location: int) -> None:
        if not self.positions.tail:
            self.first = position
        self.positions.tail.append(position)
        self.values.tail.append(value)
        self.locations.tail.append(location)
        if len(self.positions.tail) % (2 * CHUNK) == 0:
            for column in (self.positions, self.values, self.locations):
                column.spill()

    def index_of(self, position: int) -> int:
        tail = self.positions.tail
        if position > tail[0]:
            return len(self.positions) - len(tail) + bisect_left(tail, position)
        return bisect_left(self.positions, position)

    def drop_from(self, index: int) -> None:
        for column in (self.positions, self.values, self.locations):
            column.truncate(index)

    def finish(self, rank: int | None, mask: int) -> Track:
        done = self
        if not all(a <= b == b & mask for a, b in pairwise(chain([0], self.positions))):
            done = _Track(self._spill_file)
            for position, _, value, location in self._in_order(mask):
                done.append(position, value, location)
        return Track(
            rank=rank, positions=done.positions, values=done.values, locations=done.locations
        )

    def _in_order(self, mask: int) -> Iterator[_Value]:
        """Sort the values, holding only those of the stretches whose steps overlap."""
        starts = range(0, len(self.positions), CHUNK)
        stretches = [range(start, min(start + CHUNK, starts.stop)) for start in starts]
        lowest = [min(self.positions[index] & mask for index in each) for each in stretches]
        held: list[_Value] = []
        for floor, stretch in sorted(zip(lowest, stretches, strict=True), key=itemgetter(0)):
            while held and held[0].position < floor:
                yield heappop(held)
            for i in stretch:
                heappush(
                    held, _Value(self.positions[i] & mask, i, self.values[i], self.locations[i])
                )
        yield from sorted(held)


class SeriesBuilder:
    """Builds a `Series`. The steps that a resumed run repeats replace the earlier ones."""

    def __init__(self, metric: str, style: Style) -> None:
        self.metric, self.style = metric, style
        self.precision = Precision()
        self.epoch_length: int | None = None
        self._per_epoch = style.per_epoch
        spill_file = SpillFile()
        self._tracks: dict[int | None, _Track] = defaultdict(lambda: _Track(spill_file))
        self._resumed_at: set[int] = set()
        self._restarted = False

    def restart(self, afresh: bool = False) -> None:
        """Take the next value for the first of a run that was resumed.

        `afresh` says that it replaces later steps even where each step had several values.
        """
        self._restarted = True
        for track in self._tracks.values() if afresh else ():
            track.shared = False

    def add(self, epoch: int, step: int, number: str, location: int, rank: int | None) -> None:
        value = float(number.replace(",", ""))
        if math.isfinite(value):
            self.precision = finest(self.precision, precision_of(number))
        self.put(epoch, step, value, location, rank)

    def put(self, epoch: int, step: int, value: float, location: int, rank: int | None) -> None:
        """Add a value whose printed digits do not matter."""
        track = self._tracks[None if self.style.agreed else rank]
        position = epoch * EPOCH + step
        if track.positions.tail:
            last_epoch, last_step = divmod(track.positions.tail[-1], EPOCH)
            if epoch > last_epoch and step <= max(last_step // 2, track.first % EPOCH):
                self._per_epoch = True
            if position <= track.positions.tail[-1] and not self._go_back(track, position, value):
                return
        if self._restarted:
            self._resumed_at.add(step)
            self._restarted = False
        track.append(position, value, location)

    def _go_back(self, track: _Track, position: int, value: float) -> bool:
        """Make room for a step that is not new, and return whether its value is worth keeping."""
        index = track.index_of(position)
        if self.style.agreed:
            known = track.values[index] if track.positions[index] == position else None
            if known is not None and (known == value or (math.isnan(known) and math.isnan(value))):
                return False  # another rank's copy, or the same result again
        elif track.shared or (not self._restarted and index in (0, len(track.positions) - 1)):
            track.shared = True
            return True
        self._restarted |= position < track.positions.tail[-1]
        track.drop_from(index)
        return True

    def finish(self) -> Series:
        mask = -1 if self._per_epoch else EPOCH - 1
        return Series(
            metric=self.metric,
            style=self.style.name,
            tracks=tuple(track.finish(rank, mask) for rank, track in self._tracks.items()),
            precision=self.precision._replace(
                digits=min(self.precision.digits, self.style.most_digits)
            ),
            unit=self.style.unit,
            averaged=self.style.averaged and self.metric == LOSS,
            per_epoch=self._per_epoch,
            epoch_length=self.epoch_length if self._per_epoch else None,
            resumed_at=() if self._per_epoch else tuple(sorted(self._resumed_at)),
        )
