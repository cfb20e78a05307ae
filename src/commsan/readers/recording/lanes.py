"""Running totals of one rank's operations in one lane."""

from collections import deque

from msgspec import Struct

from commsan.model.digest import MODULUS, SITE_MODULUS, weight
from commsan.model.frames import Frame
from commsan.model.ops import Op
from commsan.readers.recording.slots import Step

_DENSE_MARKS, _SPARSE_MARKS = 24, 6
_NEAR_STRIDE, _FAR_STRIDE = 64, 4096


class Issue(Struct, frozen=True, gc=False):
    """An issued operation. It is cheaper than an Op, which few of them ever need."""

    slot: int
    template: Op
    frames: tuple[Frame, ...]
    seq: int
    time: int
    step: Step


class Mark(Struct, frozen=True, gc=False):
    """A lane's running totals just after one operation."""

    seq: int
    digest: int = 0
    balance: int = 0
    lines: int = 0
    subjects: int = 0


class LaneTotals:
    """Keeps a lane's digest at the latest operations, and at a few earlier ones."""

    def __init__(self, count: int = 0) -> None:
        self.began = self.finished = 0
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
        """Start again after records were lost. Ranks can still compare later stretches."""
        self.count, self.digest, self.balance = count, 0, 0
        self._lines = self._subjects = 0
        self._base = Mark(count)
        self.dense: deque[Mark] = deque(maxlen=_DENSE_MARKS)
        self._near: deque[Mark] = deque(maxlen=_SPARSE_MARKS)
        self._far: deque[Mark] = deque(maxlen=_SPARSE_MARKS)

    def add(
        self,
        seq: int,
        signature_hash: int,
        balance: int,
        lines: int = 0,
        subject: int = 0,
    ) -> None:
        if seq != self.count + 1:
            self.restart(seq - 1)
        self.count = seq
        factor = weight(seq)
        self.digest = (self.digest + signature_hash * factor) % MODULUS
        if balance:
            self.balance = (self.balance + balance * factor) % MODULUS
        if lines:
            self._lines = (self._lines + lines * factor) % SITE_MODULUS
        if subject:
            self._subjects = (self._subjects + subject * factor) % SITE_MODULUS
        mark = Mark(seq, self.digest, self.balance, self._lines, self._subjects)
        self.dense.append(mark)
        if not seq % _NEAR_STRIDE:
            self._near.append(mark)
            if not seq % _FAR_STRIDE:
                self._far.append(mark)

    def undo_last(self) -> None:
        for marks in (self.dense, self._near, self._far):
            if marks and marks[-1].seq == self.count:
                marks.pop()
        self.last = None
        previous = self.dense[-1] if self.dense else self._base
        if previous.seq == self.count - 1:
            self.count, self.digest, self.balance = previous.seq, previous.digest, previous.balance
            self._lines, self._subjects = previous.lines, previous.subjects
        else:
            self.restart(self.count - 1)

    def marks(self) -> list[Mark]:
        return [self._base, *self._far, *self._near, *self.dense]
