"""What a source of evidence hands to the verdict: its findings, with typed facts about each."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from commsan.analysis.findings import names_a_branch
from commsan.model.finding import Finding
from commsan.model.ops import Op
from commsan.model.report import Report

HANGS = frozenset({"collective.missing-rank", "p2p.unmatched", "deadlock.cycle", "device.stalled"})


class Kind(Enum):
    """The part that an observation can play in a failure. `rules.ORDER` ranks these."""

    BUFFER_MISUSE = auto()  # a buffer or a handle was misused while its operation ran
    MISMATCH = auto()  # ranks made calls that disagree
    QUEUED_MISMATCH = auto()  # the same, but no device has reached those calls yet
    CROSSED_CALLS = auto()  # ranks made calls that agree, and mean different things
    BAD_DATA = auto()  # corrupted or non-finite values
    SETTINGS = auto()  # hosts differ in a setting that must agree
    HARDWARE = auto()
    HOST_OOM = auto()
    KNOWN_ERROR = auto()  # any other error that names its own cause
    DEVICE_ERROR = auto()  # out of memory or a kernel's fault, which Python can catch
    EXCEPTION = auto()
    CAUGHT_EXCEPTION = auto()
    SCHEDULER_STOP = auto()  # the scheduler's own word for why it ended the job
    CRASH = auto()
    SIGNAL = auto()
    REPORTED_CRASH = auto()  # a crash that only the launcher tells of
    BROKEN_LINK = auto()
    SILENT_EXIT = auto()  # a rank exited with an error status, and gave no reason
    HANG = auto()
    TIMEOUT = auto()
    LOST_PEER = auto()
    OTHER_SYMPTOM = auto()
    RETRYING = auto()  # a log ends in a process trying something again and again
    CRASH_AT_EXIT = auto()  # after the script had ended
    AFTERMATH = auto()  # what ends every failure, whatever its cause
    WRONG_RESULT = auto()  # the job runs on with it, so it is seldom why the job ended


_KIND_BY_CAUSE = {
    **dict.fromkeys(HANGS, Kind.HANG),
    "config.mismatch": Kind.SETTINGS,
    "data.corrupted": Kind.BAD_DATA,
    "data.non-finite": Kind.BAD_DATA,
    "device.hardware": Kind.HARDWARE,
    "device.kernel-fault": Kind.DEVICE_ERROR,
    "error.unexplained": Kind.OTHER_SYMPTOM,
    "peer.lost": Kind.LOST_PEER,
    "process.crash": Kind.CRASH,
    "process.device-oom": Kind.DEVICE_ERROR,
    "process.exception": Kind.EXCEPTION,
    "process.host-oom": Kind.HOST_OOM,
    "process.terminated": Kind.SIGNAL,
    "timeout.unexplained": Kind.TIMEOUT,
}


def kind_of(finding: Finding) -> Kind:
    """Return the kind that a finding has by its cause alone."""
    family, _, fault = finding.cause.partition(".")
    if family == "async":
        return Kind.BUFFER_MISUSE
    if family in ("buffer", "autograd", "input", "replica"):
        return Kind.WRONG_RESULT
    if family != "device" and fault.endswith("-mismatch"):
        return Kind.MISMATCH
    if finding.cause == "p2p.unmatched" and names_a_branch(finding):
        return Kind.MISMATCH  # Gloo aborts on a message that meets the wrong receive
    if finding.cause == "error.unexplained" and finding.ranks:
        return Kind.SILENT_EXIT
    return _KIND_BY_CAUSE.get(finding.cause, Kind.KNOWN_ERROR)


class CallPlace(NamedTuple):
    """Where in a job some ranks made one collective."""

    group: str
    seq: int
    time_ns: int

    @classmethod
    def of(cls, ops: Sequence[Op]) -> "CallPlace":
        return cls(ops[0].group, ops[0].seq or 0, max(op.time_ns or 0 for op in ops))

    def is_before(self, other: "CallPlace") -> bool:
        return self.seq < other.seq if self.group == other.group else self.time_ns < other.time_ns


class Facts(Struct, frozen=True, kw_only=True):
    """What a source knows of a finding beyond its fields. A default means that it cannot tell."""

    is_message: bool = False  # it is known only from the text of an error
    from_communication: bool = False  # a communication call raised or aborted with it
    by_scheduler: bool = False  # a time limit, a preemption, an eviction or a failed node
    at_start: bool = False  # the job had hardly communicated yet
    in_cleanup: bool = False  # the rank made its last call while it handled this exception
    turn: int = 0  # among the ranks' own failures, where the source has reliable times
    recent_lines: frozenset[tuple[str, int]] | None = None  # of its ranks' last calls
    holds_up: frozenset[int] = frozenset()  # the ranks that cannot go on because of it
    seen_live: bool = False  # it was found while the job ran, from records that may be gone
    unheard: frozenset[int] | None = None  # a silent node's ranks that had still been moving
    may_show_bad_data: bool = False  # it is a failed assertion, or a crash that left a trace
    crossed_at: CallPlace | None = None  # calls that were not meant to meet did so there
    may_stay_crossed: bool = False  # so that later calls meet wrongly too


class Observation(Struct, frozen=True, kw_only=True):
    """A finding that has not yet been weighed against the others."""

    finding: Finding
    kind: Kind
    facts: Facts
    trust: tuple[int, int] = (0, 0)  # its source's number, the best first, and its place there

    @property
    def is_error(self) -> bool:
        return self.finding.severity == "error"

    def amended(self, **fields: Any) -> "Observation":
        """Return it with some fields of its finding changed."""
        return replace(self, finding=replace(self.finding, **fields))


def observe(finding: Finding, kind: Kind | None = None, facts: Facts | None = None) -> Observation:
    return Observation(finding=finding, kind=kind or kind_of(finding), facts=facts or Facts())


def findings_of(observations: Iterable[Observation]) -> tuple[Finding, ...]:
    return tuple(each.finding for each in observations)


def first_error(observations: Iterable[Observation]) -> Observation | None:
    return next((each for each in observations if each.is_error), None)


class SourceReport(NamedTuple):
    """All that one source of evidence shows of a job."""

    observations: Sequence[Observation]
    overview: Report  # its ranks, groups, gaps and so on; the findings are not read
    # Set where the source shows the job's latest attempt, under this number, but cannot tell how
    # many came before its own first.
    last_attempt: int | None = None

    @property
    def report(self) -> Report:
        return replace(self.overview, findings=findings_of(self.observations))
