"""Communication as logs, dumps and recordings all describe it. Every rank here is global."""

from math import prod
from typing import Literal, NamedTuple

from msgspec import Struct, field

from commsan.model.finding import Evidence
from commsan.model.frames import Frame
from commsan.model.lanes import SHARED_TAG
from commsan.model.python_source import ReadPython, no_python
from commsan.model.report import Group
from commsan.model.sources import CAPABILITIES, Capabilities, SourceKind

ANY_SOURCE = -1
OVERWRITTEN = "collective"  # the kind of one that is unfinished, and known only from a counter

ROOTED = frozenset({"broadcast", "reduce", "gather", "scatter"})
# No member can finish one of these before every member has entered it.
SYNCHRONISING = frozenset({"all_reduce", "all_gather", "reduce_scatter", "barrier"})
# The collectives that carry the job's values, so that it matters which of them meet.
CARRYING = ROOTED | {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"}
FEW_ELEMENTS = 16  # a call with no more carries a loss or a metric, and no gradient or activation
CREATIONS = frozenset(
    {"new_group", "split_group", "shrink_group", "init_process_group", "new_comm", "split"}
)

OpState = Literal["unknown", "issued", "started", "completed", "failed"]
Status = Literal["unknown", "running", "exited", "died"]


class TensorMeta(Struct, frozen=True, gc=False):
    """`dtype` is torch's name without its prefix. NCCL's logs give only a flat shape."""

    dtype: str | None
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return prod(self.shape)


class Channel(NamedTuple):
    """A queue of messages: the nth send into it meets the nth receive from it."""

    group: str
    sender: int
    receiver: int
    tag: int = 0


class Identity(Struct, frozen=True, gc=False):
    """What tells one subject from another, where ranks may name the same thing differently."""

    kind: str  # FSDP's "unit", DDP's "replica", a parallel "module", a "dtensor" or a "tensor"
    key: int  # a hash of its name within its model
    scope: int  # a hash of all the model's names: ranks that agree on it name things alike
    instance: int = 0  # which of several models of one class, in the order of their wrapping
    parts: tuple[str, ...] = ()  # the tensors in DDP's first broadcast, in order


class Op(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One rank's part in one operation.

    `kind` is all_reduce, all_gather, reduce_scatter, broadcast, reduce, gather, scatter,
    all_to_all, barrier, send or recv, whichever variant was called; or one of CREATIONS, which
    ranks must also call in step; or the source's own name for anything else.
    """

    rank: int
    index: int  # tells a rank's operations apart, and orders those of one recording
    group: str  # a key of `World.groups`
    kind: str
    seq: int | None  # from 1: among the group's collectives, or a message's number in its channel
    inputs: tuple[TensorMeta, ...] | None = None  # a send's tensor
    outputs: tuple[TensorMeta, ...] | None = None  # a receive's tensor
    peer: int | None = None  # the root, the destination, the source or ANY_SOURCE
    tag: int = 0  # always 0 on backends that ignore tags
    reduce_op: str | None = None
    sends: tuple[int, ...] | None = None  # all_to_all: elements for each member
    receives: tuple[int, ...] | None = None
    members: tuple[int, ...] | None = None  # new_group: who is in it, and so whom it waits for
    backend: str = ""
    state: OpState = "unknown"
    batch: int | None = None  # operations of one rank and batch progress together
    time_ns: int | None = None  # by the rank's own clock
    frames: tuple[Frame, ...] = ()  # innermost first
    origin: Evidence | None = None
    # A message whose channel's start was lost: `seq` counts from its first unfinished message.
    relative: bool = False
    shares_lane: bool = False  # a message whose `seq` counts those of many tags together
    awaits_all: bool = False  # new_group: it waits for the ranks outside the group too
    step: int = 0  # the training step, from 1; 0 where it is not known
    is_after_step: bool = False  # that step had ended, and the next had not begun
    # Where the backend moves the elements in another order than that of their indices: that order,
    # as `recorder.arguments.strides.memory_order` gives it, and the tensor's strides.
    order: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    subject: str = ""  # the module or the parameter that it serves
    identity: Identity | None = None  # of the subject; only in operations read from segments
    follows: int | None = None  # for a direct call to NCCL: the index of torch's call before it

    @property
    def turn(self) -> tuple[int, int]:
        """Grows in the order that the rank issued its operations."""
        return (self.index, 0) if self.follows is None else (self.follows, self.index)

    @property
    def lane_tag(self) -> int:
        return SHARED_TAG if self.shares_lane else self.tag

    @property
    def awaits_work(self) -> bool:
        """Tell whether it only receives, as a server's workers do between requests."""
        return self.kind == "recv" or (self.kind == "broadcast" and self.peer != self.rank)

    @property
    def is_p2p(self) -> bool:
        return self.kind in ("send", "recv")

    @property
    def makes_lone_group(self) -> bool:
        """Each rank may make a group of itself alone in the same call."""
        return len(self.members or ()) == 1

    @property
    def channel(self) -> Channel | None:
        if not self.is_p2p or self.peer is None or self.peer == ANY_SOURCE:
            return None
        ends = (self.rank, self.peer) if self.kind == "send" else (self.peer, self.rank)
        return Channel(self.group, *ends, self.lane_tag)


class RankState(Struct, frozen=True, kw_only=True):
    """What is known of one rank. `ops` is a window; the counters cover its whole life."""

    rank: int
    host: str = ""
    ops: tuple[Op, ...] = ()
    issued: dict[str, int] = field(default_factory=dict)  # group to its last collective's seq
    completed: dict[str, int] = field(default_factory=dict)
    sent: dict[Channel, int] | None = None  # a channel that is not listed has had no message
    received: dict[Channel, int] | None = None
    blocked_in: tuple[Op, ...] = ()  # it goes no further until all of these finish
    status: Status = "unknown"  # "exited" also covers a rank that has destroyed its groups
    # The record is fresh, and no other thread or unseen traffic could move the rank. On a
    # backend whose host runs ahead, the device's side confirms `blocked_in`.
    settled: bool = False
    # Only its device is known to be blocked, so it may yet make a call on another stream.
    host_is_free: bool = False
    is_frozen: bool = False  # its process does not run, so it finishes nothing that it has begun
    has_finished: bool = False  # it has left with no sign of an error
    stack: tuple[Frame, ...] = ()  # where it is now, or where it left
    detail: str = ""  # anything more that reads on after the rank: "uses 71 GiB of host memory"


class World(Struct, frozen=True, kw_only=True):
    """The ranks of one `init_process_group`. A rank that left no record is not in `ranks`."""

    source: SourceKind
    size: int | None
    groups: dict[str, Group]
    ranks: dict[int, RankState]
    attempt: int = 0  # negative counts back from the latest, where a source cannot number them
    unreadable: frozenset[int] = frozenset()  # not in `ranks`, but lived to write a record
    versions: dict[str, str] = field(default_factory=dict)
    read_python: ReadPython = no_python  # the files that its frames name, as they were then

    @property
    def capabilities(self) -> Capabilities:
        return CAPABILITIES[self.source]
