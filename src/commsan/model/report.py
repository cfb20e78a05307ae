"""A verdict, and the picture of the job behind it. Field names are the published JSON."""

from typing import Literal

from msgspec import Struct, field

from commsan.model.dry_run import DryRun
from commsan.model.finding import Finding, Gap, Site
from commsan.model.progress import Progress
from commsan.model.timing import Timing

SCHEMA = 1

Role = Literal["culprit", "waiting", "running", "finished", "unknown"]
Action = Literal["retry", "exclude", "fix", "unknown"]
RecorderKind = Literal["native", "python"]


class Group(Struct, frozen=True, kw_only=True):
    """A process group. `ranks` are global, in group order, and empty where they are unknown."""

    name: str
    description: str = ""
    ranks: tuple[int, ...] = ()
    backends: dict[str, str] = field(default_factory=dict)  # device type to the bound backend
    ops: int = 0
    timeout_s: float | None = None
    communicators: tuple[str, ...] = ()  # the ids of NCCL's that serve it, as its logs give them
    implementations: tuple[str, ...] = ()  # a server's own, which it prefers to `backends`


class RankSet(Struct, frozen=True, kw_only=True):
    """Ranks of one host that ended up alike. `detail` reads on after the ranks."""

    ranks: tuple[int, ...]
    host: str = ""
    role: Role
    detail: str = ""


class Wait(Struct, frozen=True, kw_only=True):
    """An edge of the wait-for graph, with like ranks merged."""

    waiters: tuple[int, ...]
    blockers: tuple[int, ...]
    operation: str


class Call(Struct, frozen=True, kw_only=True):
    """One of a rank's last operations, in the order that it issued them.

    Collectives with the same group and `seq` are one operation. A send and a receive are
    one message where group and `seq` agree and each is the other's `peer`.
    """

    rank: int
    kind: str
    group: str
    seq: int | None = None
    peer: int | None = None
    payload: str = ""
    state: str = "unknown"
    site: Site | None = None
    mismatched: bool = False
    subject: str = ""  # the module or the parameter that it serves


class StackGroup(Struct, frozen=True, kw_only=True):
    """Ranks that share a Python stack, innermost frame first."""

    ranks: tuple[int, ...]
    frames: tuple[Site, ...]


class Curve(Struct, frozen=True, kw_only=True):
    """One metric of one run. A value is None where the run logged NaN or infinity."""

    run: str
    metric: str
    steps: tuple[int, ...]
    values: tuple[float | None, ...]
    parting_step: int | None = None


class Link(Struct, frozen=True, kw_only=True):
    """What a probe measured between two ranks."""

    source: int
    target: int
    status: Literal["ok", "slow", "failed"]
    latency_us: float | None = None
    gigabytes_per_s: float | None = None


class Stage(Struct, frozen=True, kw_only=True):
    """One thing that a command examined, and how it came out."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""


class Report(Struct, frozen=True, kw_only=True):
    """What every command returns. The first finding of severity `error` is the root cause."""

    schema: int = SCHEMA
    findings: tuple[Finding, ...] = ()
    groups: tuple[Group, ...] = ()
    gaps: tuple[Gap, ...] = ()
    command: str = ""
    scope: str = ""  # what was examined, in a few words: "4 files, 16 ranks"
    action: Action = "unknown"
    exclude: tuple[str, ...] = ()  # the hosts to leave out, where `action` is "exclude"
    job_status: int | None = None  # from `commsan.run`: the command's own exit status
    ranks: tuple[RankSet, ...] = ()
    waits: tuple[Wait, ...] = ()
    timeline: tuple[Call, ...] = ()
    stacks: tuple[StackGroup, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    stages: tuple[Stage, ...] = ()
    curves: tuple[Curve, ...] = ()
    links: tuple[Link, ...] = ()
    recorder: RecorderKind | None = None  # None where no calls of torch's were recorded
    recorder_reason: str = ""  # why it was not the native one
    timing: Timing | None = None  # None where no steps were timed
    progress: Progress | None = None  # from `commsan.status`
    dry_run: DryRun | None = None  # None unless the job was run by `commsan.dry_run`

    @property
    def root_cause(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.severity == "error"), None)

    @property
    def is_incomplete(self) -> bool:
        """Tell whether this is of a dry run that found no error, but saw too little to say so."""
        return self.root_cause is None and self.dry_run is not None and self.dry_run.is_incomplete
