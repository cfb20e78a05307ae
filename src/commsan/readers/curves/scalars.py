"""The named values that one tracker's file holds, before they become curves."""

import math
from array import array
from dataclasses import dataclass, field

from commsan.model.curves import EPOCH, Precision, Unit
from commsan.readers.curves.names import Meaning, meaning_of
from commsan.readers.source import Unreadable

MAX_NAMES, MAX_CURVES = 2000, 20_000

# The names by which a user may choose a run in an export that holds several.
RunNames = tuple[str, ...]


@dataclass
class Scalars:
    """One name's values in one file, of one run and one rank, in the order of the file."""

    name: str
    meaning: Meaning
    file: str
    run: RunNames = ()
    rank: int | None = None
    unit: Unit = "step"
    precision: Precision = field(default_factory=Precision)
    from_events: bool = False
    counts_calls: bool = False  # the step is W&B's own
    means: set[int] = field(default_factory=set)  # indices of values that W&B averaged
    positions: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    times: "array[float]" = field(default_factory=lambda: array("d"))  # NaN where there is none
    locations: "array[int]" = field(default_factory=lambda: array("q"))

    def add(self, epoch: int, step: int, value: float, time: float, location: int) -> None:
        # A pipeline stage other than torchtitan's last has no loss, and logs -1.
        if 0 <= step < EPOCH and not (value == -1 and "global_avg_loss" in self.name):
            self.positions.append(epoch * EPOCH + step)
            self.values.append(value)
            self.times.append(time)
            self.locations.append(location)

    @property
    def bucketed(self) -> bool:
        """Say whether most values are means. A few of them are left out instead."""
        return 2 * len(self.means) > len(self.values)

    @property
    def is_float32(self) -> bool:
        narrowed = array("d", array("f", self.values))
        return self.from_events and narrowed.tobytes() == self.values.tobytes()

    @property
    def has_times(self) -> bool:
        return all(map(math.isfinite, self.times))


class Tracked:
    """All that a run's event files and exports hold."""

    def __init__(self, loss: str | None) -> None:
        self.loss = loss
        self.names: dict[str, None] = {}  # those that we have no use for too
        self.found: dict[tuple[str, str, RunNames, int | None], Scalars] = {}

    def scalars(
        self, file: str, name: str, run: RunNames = (), rank: int | None = None
    ) -> Scalars | None:
        """Return where a name's values go, or None if it is no metric of ours."""
        if known := self.found.get((file, name, run, rank)):
            return known
        if len(self.names) < MAX_NAMES:
            self.names[name] = None
        if not (meaning := meaning_of(name, self.loss)):
            return None
        if len(self.found) == MAX_CURVES:
            raise Unreadable(f"holds more than {MAX_CURVES:,} curves, which is the limit")
        made = Scalars(name, meaning, file, run, rank, meaning.unit)
        return self.found.setdefault((file, name, run, rank), made)
