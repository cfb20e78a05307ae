"""What `--fingerprint` says of the values in operations. Summaries are stored: only add fields."""

import math

from msgspec import Struct, field

from commsan.model.ops import Op

# The kinds in which every party ends up with the same values.
AGREED = frozenset({"send", "recv", "all_reduce", "all_gather", "broadcast"})


class Fingerprint(Struct, frozen=True, array_like=True, gc=False):
    """Some tensors' values. The norm is NaN exactly where one of them is."""

    hash: str
    norm: float
    non_finite: int

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.norm)


class FingerprintedOp(Struct, kw_only=True, gc=False):
    """An operation with its fingerprints, which are None where they were not taken."""

    op: Op
    taken: Fingerprint | None = None
    given: Fingerprint | None = None
    finished: int | None = None  # the index, among those of operations, at which its wait ended
    is_closed: bool = False  # no more fingerprints are to come
    is_pickled: bool = False
    is_doubtful: bool = False  # the job may have written over `given` by right

    @property
    def claim(self) -> Fingerprint | None:
        """Return what the other parties must have too."""
        return self.taken if self.op.kind == "send" else None if self.is_doubtful else self.given


class LaneFingerprints(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    key: tuple[str, str, int, int]
    reach: int  # the highest place with a claim
    digests: dict[int, int]  # of the claims up to some places
    is_unordered: bool = False


class NonFiniteSpan(Struct, frozen=True, kw_only=True):
    """A stretch of a rank's communication that held NaN or infinity, and how it began."""

    op: Op
    first: Fingerprint
    was_received: bool = False
    places: tuple[tuple[tuple[str, str, int, int], int], ...] = ()  # how far each lane was by then
    streak: int = 1  # the most calls that any one line has made with such values
    is_over: bool = False


class FingerprintSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    lanes: tuple[LaneFingerprints, ...] = ()
    first_episode: NonFiniteSpan | None = None
    last_episode: NonFiniteSpan | None = None
    episodes: int = 0
    mask: NonFiniteSpan | None = None  # infinity that a line has passed on from its very first call
    has_scaler: bool = False
    unread: dict[str, int] = field(default_factory=dict)  # results, by the kind of operation
