"""What `--check-training` says of weights and batches. Summaries are stored: only add fields."""

from msgspec import Struct, field

from commsan.model.frames import Frame
from commsan.model.ops import Op

Value = tuple[str, float]  # a hash and a norm


class Mark(Struct, frozen=True, array_like=True, gc=False):
    """One check of a set of copies. Two ranks' marks compare where `moment` agrees."""

    number: int
    place: int  # tells apart the checks that have one number and were not made at one point
    step: int
    digest: int
    history: int  # a digest of all the checks so far
    is_local: bool = False  # the rank steps on gradients of its own

    @property
    def moment(self) -> tuple[int, int]:
        return self.number, self.place


class BatchMark(Struct, frozen=True, array_like=True, gc=False):
    """The arguments of one forward pass."""

    number: int
    digest: int
    bulk: int  # a digest of its tensors that are no scalars


class CopyMarks(Struct, frozen=True, array_like=True, gc=False):
    """The last checks of parameters that all members of a group must hold alike."""

    key: str
    group: str
    kind: str  # see copy_kinds
    marks: tuple[Mark, ...]


class BatchMarks(Struct, frozen=True, array_like=True, gc=False):
    """The first and the last checks of one model's inputs, which must differ within a group."""

    key: str
    group: str
    marks: tuple[BatchMark, ...]


class ReplicaSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One rank's checks, in a size that depends on neither the model nor the job's length."""

    copies: tuple[CopyMarks, ...] = ()
    batches: tuple[BatchMarks, ...] = ()


class Update(Struct, frozen=True, kw_only=True):
    """What an optimizer was about to step with, just after a check."""

    optimizer: str  # its class, and which of the parameters it holds
    settings: dict[str, tuple[float | None, ...]]
    gradients: Value | None  # of a sample
    state: Value | None  # likewise
    frames: tuple[Frame, ...]


class Check(Struct, frozen=True, kw_only=True):
    """One check in full, as it is read from the records."""

    mark: Mark
    names: tuple[str, ...]
    values: tuple[Value | None, ...]
    frames: tuple[Frame, ...]
    calls: int = 0  # the collectives of its group so far
    updates: int | None = None  # how many reductions an optimizer has stepped after
    is_before_step: bool = False  # else no optimizer stepped, and it was made at the next pass
    is_at_end: bool = False
    optimizers: dict[str, Update] = field(default_factory=dict)


class Inputs(Struct, frozen=True, kw_only=True):
    """Where a model's inputs came from, and what the ranks exchanged while they ran it."""

    frames: tuple[Frame, ...] = ()
    steps: dict[int, int] = field(default_factory=dict)  # by the check's number
    loader: str = ""  # "unsharded", "iterable" or "distributed", where a DataLoader tells
    loader_frames: tuple[Frame, ...] = ()
    exchanges: tuple[Op, ...] = ()  # one for each group and peer
