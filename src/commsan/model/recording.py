"""What supervisors publish about their ranks. These are stored, so fields are only ever added."""

from typing import Literal

from msgspec import Struct, field

from commsan.model.dry_run import DryRunState
from commsan.model.finding import Finding, Gap
from commsan.model.fingerprints import FingerprintSummary
from commsan.model.frames import Frame
from commsan.model.lanes import LaneKey
from commsan.model.misuses import Misuse
from commsan.model.ops import Op
from commsan.model.pace import Pace
from commsan.model.replicas import ReplicaSummary
from commsan.model.steps import StepSummary

ANY_TAG = -(2**40)  # a lane of this tag holds the order of all tags between two ranks
CLOSED_GROUPS_KEPT = 128  # in a rank's summary

HazardKind = Literal["written", "freed", "swapped", "resized", "read", "dropped"]
Handler = Literal["none", "possible", "present"]
StopReason = Literal["hang", "stall", "error", "dry-run"]
Hold = Literal["busy", "done"]  # how the device stands, of a rank that waits at --steps


def world_name(address: str, nth: int) -> str:
    """Name a world by its port, since hosts may spell the address differently."""
    return f"{address.rpartition(':')[2]}/{nth}"


def lane_of(op: Op) -> LaneKey:
    return LaneKey(op.group, op.kind, op.peer or 0, op.lane_tag) if op.is_p2p else LaneKey(op.group)


class Lane(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A summary of one rank's calls in a lane, which its peers must make in the same order."""

    key: LaneKey
    count: int
    finished: int = 0  # the highest sequence number whose wait has returned
    digests: dict[int, int] = field(default_factory=dict)  # by the last call that each covers
    balances: dict[int, int] = field(default_factory=dict)  # of all_to_all; see digest.balance
    sites: bytes = b""  # digest.SITE_DIGESTS for each of `digests`, in their order
    # In a lane of connections: the last one's sequence number, and when it was made.
    departure: tuple[int, int] | None = None
    backend: str = ""
    last: Op | None = None  # unless it is known to have finished
    last_is_unwatched: bool = False  # it is waited for in C++ or through a future, if at all
    with_future: int = 0  # the first call that a future took over, if no later wait has returned
    dropped: Op | None = None  # the first whose handle was dropped
    is_unordered: bool = False  # receives from any source have overtaken each other


class RecordedGroup(Struct, frozen=True, kw_only=True):
    """A process group, as one of its members recorded it."""

    key: str
    name: str
    description: str
    ranks: tuple[tuple[int, int, int], ...]  # runs: first, count, step
    backends: dict[str, str]
    timeout_s: float | None
    # In a group that spans worlds, `ranks` and its operations' peers count from 0 within the
    # group, and this is the process's own number.
    member: int | None = None
    implementations: tuple[str, ...] = ()


class Communicator(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """An NCCL communicator, as the plugin in one of its members recorded it."""

    key: str
    rank: int  # this member's place in it
    size: int
    name: str = ""
    is_torchs: bool = False  # calls have come through torch, which the plugin leaves uncounted
    counts_torchs: bool = False  # no Python recorder ran when it was made, so all calls count
    group: str = ""  # the key of the group that made those calls, where that is known
    is_busy: bool = False  # the rank is quiet, and the device has begun a kernel and not ended it
    is_closed: bool = False
    hides_graphs: bool = False  # a captured call looks like any other, and replays are not seen

    @property
    def id(self) -> str:
        """The hexadecimal number by which NCCL's logs and RAS reports know it."""
        return self.key.partition("/")[2].partition("/")[0]


class KernelTimes(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the plugin has recorded of when a process's kernels ran, torch's too."""

    recording: str
    clock_offset_ns: int = 0  # from the host's monotonic clock to its wall clock
    count: int = 0
    pace: Pace | None = None  # the device's, unless its kernels show little of the job


class NcclCalls(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A process's direct calls to NCCL. Their peers count within their communicators."""

    recording: str
    communicators: tuple[Communicator, ...] = ()
    position: int = -1
    lanes: tuple[Lane, ...] = ()
    recent: tuple[Op, ...] = ()
    uncounted: dict[str, int] = field(default_factory=dict)
    kernels: KernelTimes | None = None  # only with --nccl-plugin device

    @property
    def used(self) -> set[str]:
        """The keys of the communicators that it has called."""
        return {lane.key.group for lane in self.lanes} | {op.group for op in self.recent}


class RecordedException(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An exception that a rank raised or was handling."""

    type: str
    message: str
    frames: tuple[Frame, ...]
    from_peers: bool  # it only says that other ranks did not answer
    # Only in a dry run: what the simulation says of it, and the exceptions that led to it.
    origin: str = ""  # one of `model.origins`
    earlier: tuple["RecordedException", ...] = ()


class MadeUpRead(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A stack at which a dry run's Python got a value that was never computed."""

    frames: tuple[Frame, ...]
    raised: bool = False  # an operator raised on such values, and so returned none


class Caught(Struct, frozen=True, kw_only=True):
    """An exception that a dry run's job printed or logged in a handler."""

    error: RecordedException
    position: int  # of the rank, when it last did so


class Hazard(Struct, frozen=True, kw_only=True):
    """Something done to an operation between its issue and its wait."""

    kind: HazardKind
    op: Op
    frames: tuple[Frame, ...]  # where it was done, if that was seen
    dropped: bool  # the handle was gone by then
    covered: bool  # --protect sent a copy
    others_completed: bool
    answer: Op | None  # an operation, finished by then, that needed a send's receiver
    error: RecordedException | None = None  # the exception that made the job skip the wait


class IgnoredTimeout(Struct, frozen=True, kw_only=True):
    """A timeout that the job set on a group, and that one of its backends did not take."""

    group: str
    backend: str
    seconds: float
    frames: tuple[Frame, ...]


class RecordedThread(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A thread of a quiet rank, with the operations that it is blocked in."""

    is_main: bool
    frames: tuple[Frame, ...]
    waiting: tuple[Op, ...] = ()
    may_time_out: bool = False
    is_native: bool = False  # Python did not start it, as with autograd's
    handler: Handler = "none"  # whether the job would catch an error from its wait, and go on


class Ending(Struct, frozen=True, kw_only=True):
    """How a rank's process ended. "vanished" means without a trace, as after SIGKILL."""

    how: Literal["exited", "crashed", "terminated", "vanished", "moved-on"]
    time_ns: int
    detail: str = ""  # of a crash: "Segmentation fault"
    frames: tuple[Frame, ...] = ()
    in_teardown: bool = False  # a signal or another rank's failure came before its own
    at_shutdown: bool = False  # it crashed once the script had ended


class Worker(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A rank that runs the model for an inference server's engine.

    Once the engine has dismissed it, all this stays as it was at that moment.
    """

    server: str
    engine: int = 0  # the workers of one engine all get the same requests
    taken: int = 0  # how many requests it has begun, where that is known
    busy_s: float | None = None  # how long it has been at the last, unless it has finished it
    is_dismissed: bool = False
    dismissed_in: tuple[Frame, ...] = ()
    was_in_call: bool = False  # a recorded operation held it then


class RankSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One rank of one world. Its size is bounded however long the job runs."""

    recording: str  # the name that its segments begin with
    rank: int
    size: int
    address: str  # of the world's store
    nth: int = 0  # how many worlds this process had made there before
    generation: int = 0  # how many processes had this rank there before, on this node
    host: str = ""
    pod: str = ""
    pid: int = 0
    restart: int = 0
    max_restarts: int = 0
    began_ns: int = 0  # the time of its first record
    position: int = 0  # grows with every issue and every completion
    quiet_s: float = 0.0
    waited_s: float = 0.0
    is_fresh: bool = False  # its sampler still answers
    frozen_s: float = 0.0  # with no answer, and no processor time
    is_stopped: bool = False  # by a signal or a debugger
    is_sampled: bool = False  # nothing has been issued or completed since `threads` were seen
    is_idle: bool = False  # its main thread uses no processor time
    groups: tuple[RecordedGroup, ...] = ()
    lanes: tuple[Lane, ...] = ()
    recent: tuple[Op, ...] = ()
    threads: tuple[RecordedThread, ...] = ()
    device_busy: tuple[str, ...] = ()  # groups whose work NCCL has not seen finish
    overlapping: tuple[str, ...] = ()  # groups whose last call came before an earlier one's wait
    host_bytes: int | None = None
    device_bytes: int | None = None
    hazards: tuple[Hazard, ...] = ()
    misuses: tuple[Misuse, ...] = ()
    # By the index of the op issued.
    handling: dict[int, RecordedException] = field(default_factory=dict)
    ignored_timeouts: tuple[IgnoredTimeout, ...] = ()
    world_timeout_s: float | None = None
    first_any_source: Op | None = None
    has_left: bool = False  # it destroyed its groups
    is_leaving: bool = False  # and that call has not returned
    # The last operation whose wait had a timeout of its own, and failed.
    timed_out: int | None = None
    exit_code: int | None = None
    exit_frames: tuple[Frame, ...] = ()  # where it destroyed its groups or called exit
    failure: RecordedException | None = None
    ending: Ending | None = None
    stopped_for: StopReason | None = None  # all else is as it was just before we stopped it
    unseen: tuple[str, ...] = ()
    only_loaded: tuple[str, ...] = ()  # those of `unseen` that it may never have used
    uncounted: dict[str, int] = field(default_factory=dict)  # by group: exact up to this slot only
    gaps: tuple[Gap, ...] = ()
    lost_records: int = 0
    broken: str = ""  # why recording stopped
    variables: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()
    wants_torchcomms: bool = False
    fingerprints: FingerprintSummary | None = None
    steps: StepSummary | None = None
    replicas: ReplicaSummary | None = None  # only with --check-training
    recorder: str = ""  # "native", "python" or "plugin"; empty before its first world
    recorder_reason: str = ""
    nccl: NcclCalls | None = None  # what the NCCL plugin recorded in its process
    worker: Worker | None = None
    pace: Pace | None = None
    made_up: tuple[MadeUpRead, ...] = ()  # only in a dry run
    caught: tuple[Caught, ...] = ()  # likewise
    held: Hold | None = None
    held_after: int = 0  # the last step that it was allowed

    @property
    def steps_ended(self) -> int:
        return max(self.steps.step - (not self.steps.is_over), 0) if self.steps else 0

    @property
    def world_name(self) -> str:
        return world_name(self.address, self.nth)

    @property
    def communicators(self) -> tuple[Communicator, ...]:
        return self.nccl.communicators if self.nccl else ()

    @property
    def kernels(self) -> KernelTimes | None:
        return self.nccl.kernels if self.nccl else None

    @property
    def progress(self) -> int:
        """Grows with every call, whichever recording it is in."""
        return self.position + (self.nccl.position if self.nccl else 0)

    def addressee(self, node: str) -> str:
        """Name this node's ranks of this world, for a leader's message that stops them."""
        return f"{node}/{self.world_name}/{self.generation}"


class Limits(Struct, frozen=True, kw_only=True):
    """The options of `commsan run` that the analysis needs."""

    stall_after_s: float = 60.0
    stall_limit_s: float | None = None
    expect_backend: str | None = None

    def is_past_limit(self, waited_s: float) -> bool:
        return self.stall_limit_s is not None and waited_s >= self.stall_limit_s

    def is_stall(self, waited_s: float) -> bool:
        return waited_s >= self.stall_after_s or self.is_past_limit(waited_s)


class NodeState(Struct, frozen=True, kw_only=True):
    """All that one supervisor knows."""

    node: str
    run: str  # what the supervisors of one run have in common
    started_ns: int
    beat: int = 0
    limits: Limits = Limits()
    ranks: tuple[RankSummary, ...] = ()
    gaps: tuple[Gap, ...] = ()
    signal: str = ""  # the one from outside that ended the job
    is_finished: bool = False
    status: int | None = None  # the job's own, where it is known
    dry_run: DryRunState | None = None


class LeaderMessage(Struct, frozen=True, kw_only=True):
    """What the leading supervisor tells the others."""

    lowest_rank: int
    beat: int
    findings: tuple[Finding, ...] = ()
    stop: dict[str, StopReason] = field(default_factory=dict)  # by RankSummary.addressee
    stalled: bool = False
    finished_nodes: tuple[str, ...] = ()  # those whose last state is in the written report
