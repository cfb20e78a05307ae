"""What `--fingerprint` says of the values in operations. Summaries are stored: only add fields."""

import math

from msgspec import Struct, field

from commsan.model.lanes import LaneKey
from commsan.model.ops import Op

# The kinds in which every rank ends up with the same values.
SAME_RESULT_KINDS = frozenset({"send", "recv", "all_reduce", "all_gather", "broadcast"})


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
    input: Fingerprint | None = None
    output: Fingerprint | None = None
    finished: int | None = None  # the index, among those of operations, at which its wait ended
    is_closed: bool = False  # no more fingerprints are to come
    is_pickled: bool = False
    may_be_overwritten: bool = False  # the job was free to write `output` before it was read

    @property
    def shared_value(self) -> Fingerprint | None:
        """Return the fingerprint that the other ranks in the operation must have too."""
        if self.op.kind == "send":
            return self.input
        return None if self.may_be_overwritten else self.output


class LaneFingerprints(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Running sums of the hashes that a rank must have in common with its peers in a lane."""

    key: LaneKey
    last_seq: int = field(name="reach")  # of the last operation whose values were read
    digests: dict[int, int]  # by the sequence number up to which each one sums
    is_unordered: bool = False  # threads raced in this lane


class NonFiniteSpan(Struct, frozen=True, kw_only=True):
    """A stretch of a rank's communication that held NaN or infinity, and how it began."""

    op: Op
    first: Fingerprint
    was_received: bool = False
    # The sequence number that each lane had reached by then.
    lane_seqs: tuple[tuple[LaneKey, int], ...] = field(name="places", default=())
    streak: int = 1  # the most calls that any one line has made with such values
    is_over: bool = False


class FingerprintSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One rank's fingerprints, summed up in bounded space."""

    lanes: tuple[LaneFingerprints, ...] = ()
    first_span: NonFiniteSpan | None = field(name="first_episode", default=None)
    last_span: NonFiniteSpan | None = field(name="last_episode", default=None)
    span_count: int = field(name="episodes", default=0)
    mask: NonFiniteSpan | None = None  # infinity that a line has passed on from its very first call
    has_scaler: bool = False
    unread: dict[str, int] = field(default_factory=dict)  # results, by the kind of operation
