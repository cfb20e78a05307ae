"""What a job's logs say, before any verdict."""

from datetime import timedelta
from typing import Literal, NamedTuple

from msgspec import Struct, field

from commsan.model.finding import Evidence
from commsan.model.frames import Frame
from commsan.model.log_signature import Signature

# How an error reached the log: it ended the process, it passed through every frame, the program
# caught and printed it, or the program said that it would carry on. "said" is a bare line.
ErrorDisposition = Literal["fatal", "raised", "caught", "handled", "said"]
FactKind = Literal["version", "variable", "network", "device"]


class LineOrigin(Struct, frozen=True, kw_only=True, gc=False):
    """Who printed a line. Only `rank` is a global rank."""

    rank: int | None = None
    local: int | None = None  # the rank within its node
    task: int | None = None  # the launcher's number: a rank, or a whole node
    host: str = ""
    pod: str = ""
    pid: int | None = None
    gpu: str = ""
    assumed: bool = False  # `rank` rests on a convention that nothing in the log confirms


class Timestamp(NamedTuple):
    """A line's date and time as printed, in whole seconds. Many formats have no year or zone."""

    year: int | None
    month: int
    day: int
    time: timedelta  # since midnight
    utc_offset: timedelta | None
    may_be_day_first: bool  # as in 01/02/2026, so that `month` and `day` may be swapped


class LogEvent(Struct, frozen=True, kw_only=True):
    """A line that matches a signature. Of repeats by one process, the first and last are kept."""

    signature: Signature
    origin: LineOrigin
    file: str
    line: int
    text: str
    fields: dict[str, str] = field(default_factory=dict)
    timestamp: Timestamp | None = None
    time: float | None = None  # `timestamp` in seconds, comparable between all the job's files
    frames: tuple[Frame, ...] = ()  # innermost first
    disposition: ErrorDisposition = "said"
    chain: int = 0  # shared by the exceptions of one chained traceback in a file, and otherwise 0
    section: int = 0  # where several nodes' logs are joined end to end, which of them holds it
    is_uncaught: bool = False  # its traceback starts at the top of the main script
    steps_after: int = 0  # how many different steps the file shows later, up to a few
    requests_after: int = 0  # and how many answers of a server
    lines_after: int = 0
    finished_after: bool = False
    finished_before: bool = False
    ended_before: bool = False  # training itself was over
    connected_after: bool = False  # its process went on to make its first NCCL communicator
    attempt: int = 0

    @property
    def fault(self) -> tuple[str, str | None]:
        """Its cause and its exception's class, which repeats of one fault share."""
        return self.signature.cause, self.fields.get("type")

    def evidence(self) -> Evidence:
        return Evidence(file=self.file, line=self.line, text=self.text, rank=self.origin.rank)


class LoggedFact(Struct, frozen=True, kw_only=True):
    """A version, a setting or a kind of accelerator, as one host shows it."""

    kind: FactKind
    name: str
    value: str
    host: str
    file: str
    line: int
    text: str


class LoggedCommunicator(Struct, frozen=True, kw_only=True):
    """One process's part in an NCCL communicator. `name` is empty where the log has none."""

    name: str
    size: int
    group_rank: int
    origin: LineOrigin
    bus: str = ""  # its GPU's address on the host


class NcclCall(Struct, frozen=True, kw_only=True, gc=False):
    """One of the lines that NCCL_DEBUG_SUBSYS=COLL prints. `root` is a group rank."""

    communicator: LoggedCommunicator
    name: str
    op_count: int
    count: int
    datatype: int
    reduce_op: int
    root: int
    counted: bool  # every earlier call on this communicator was read too
    file: str
    line: int
    text: str


class NonFiniteLoss(NamedTuple):
    """A training loss that is NaN or infinite from one line to the last that shows it."""

    first: Evidence
    step: int | None
    steps: int  # at least so many logged steps show it


class LastStep(NamedTuple):
    """The last line that shows the job at work."""

    line: Evidence
    time: float | None
    pace_s: float | None  # the longest time between the steps before it


class LoggedAttempt(Struct, frozen=True, kw_only=True):
    """One start of the job."""

    number: int
    events: tuple[LogEvent, ...] = ()
    facts: tuple[LoggedFact, ...] = ()
    communicators: tuple[LoggedCommunicator, ...] = ()
    calls: tuple[NcclCall, ...] = ()
    hosts: dict[int, str] = field(default_factory=dict)  # every rank seen, to its host or ""
    size: int | None = None
    progressed: bool = False  # it logged steps, or said that it had finished
    has_ended: bool = False  # some file says that training was over, and shows no step after that
    is_server: bool = False  # it said that it was ready for requests, or answered some
    last_step: LastStep | None = None
    stopped_at: float | None = None  # by the scheduler's own clock, which orders no other event
    non_finite: NonFiniteLoss | None = None
    last_lines: dict[int, Evidence] = field(default_factory=dict)  # by rank, before any timeout


class JobLogs(Struct, frozen=True, kw_only=True):
    """All that was read from one job's log files."""

    attempts: tuple[LoggedAttempt, ...]  # oldest first
    files: int
    lines: int
