"""Running totals of one rank's operations in one lane."""

from collections import deque

from commsan.model.digest import MODULUS, weight
from commsan.model.frames import Frame
from commsan.model.ops import Op

# An operation before it is worth an Op: template, frames, slot, place, time.
Issue = tuple[Op, tuple[Frame, ...], int, int, int]
Mark = tuple[int, int, int, int]  # place, digest, balance, time

_DENSE_MARKS, _SPARSE_MARKS = 24, 6
_NEAR_STRIDE, _FAR_STRIDE = 64, 4096
_PAUSE_NS, _PAUSE_MARKS = 20_000_000, 16


class Tally:
    def __init__(self, count: int = 0) -> None:
        self.finished = 0
        self.departure: tuple[int, int] | None = None
        self.last: Issue | None = None
        self.last_is_unwatched = False
        self.last_state = "issued"
        self.backend = ""
        self.with_future = 0
        self.dropped: Op | None = None
        self.is_unordered = False
        self.restart(count)

    def restart(self, count: int) -> None:
        """Begin anew after records were lost. Differences of later digests still compare."""
        self.count, self.digest, self.balance = count, 0, 0
        self._base: Mark = (count, 0, 0, 0)
        self.dense: deque[Mark] = deque(maxlen=_DENSE_MARKS)
        self.around_pauses: deque[Mark] = deque(maxlen=_PAUSE_MARKS)  # where a rank may be late
        self._near: deque[Mark] = deque(maxlen=_SPARSE_MARKS)
        self._far: deque[Mark] = deque(maxlen=_SPARSE_MARKS)

    def add(self, place: int, contract: int, balance: int, time: int) -> None:
        if place != self.count + 1:
            self.restart(place - 1)
        self.count = place
        factor = weight(place)
        self.digest = (self.digest + contract * factor) % MODULUS
        if balance:
            self.balance = (self.balance + balance * factor) % MODULUS
        mark = place, self.digest, self.balance, time
        if self.dense and time - self.dense[-1][3] > _PAUSE_NS:
            self.around_pauses.extend((self.dense[-1], mark))
        self.dense.append(mark)
        if not place % _NEAR_STRIDE:
            self._near.append(mark)
            if not place % _FAR_STRIDE:
                self._far.append(mark)

    def take_back(self) -> None:
        for marks in (self.dense, self._near, self._far):
            if marks and marks[-1][0] == self.count:
                marks.pop()
        self.last = None
        previous = self.dense[-1] if self.dense else self._base
        if previous[0] == self.count - 1:
            self.count, self.digest, self.balance, _ = previous
        else:
            self.restart(self.count - 1)

    def marks(self) -> list[Mark]:
        return [self._base, *self._far, *self._near, *self.dense]
