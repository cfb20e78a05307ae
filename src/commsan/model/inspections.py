"""What was seen of a job's processes from outside, while they still ran."""

from typing import Literal

from msgspec import Struct

from commsan.model.finding import Evidence
from commsan.model.snapshot import SampledThread, Snapshot

RasState = Literal["running", "unresponsive", "dead", "failed"]


class StackSample(Struct, frozen=True, kw_only=True):
    """The threads of one process at one moment, from py-spy or faulthandler."""

    rank: int | None = None
    host: str = ""
    pid: int | None = None
    threads: tuple[SampledThread, ...]
    origin: Evidence


class RasProcess(Struct, frozen=True):
    """A process as RAS knows it. `host` is an address."""

    host: str
    pid: int
    gpu: int | None = None


class RasMember(Struct, frozen=True, kw_only=True):
    """A rank of a communicator. `counts` are the collectives that it has launched, by kind."""

    rank: int  # within the communicator
    process: RasProcess | None = None
    counts: dict[str, int] | None = None
    state: RasState = "running"
    error: str = ""
    origin: Evidence


class RasCommunicator(Struct, frozen=True, kw_only=True):
    """A text report lists only the members that stand out."""

    name: str  # begins with the hash that NCCL's logs show
    size: int | None
    members: tuple[RasMember, ...]
    furthest: dict[str, int]  # the most that any member has launched, by kind


class RasReport(Struct, frozen=True, kw_only=True):
    """One answer of NCCL's RAS service."""

    version: str = ""
    ranks: int | None = None  # in the whole job
    communicators: tuple[RasCommunicator, ...] = ()
    lost: tuple[RasMember, ...] = ()  # processes that did not answer; their `rank` is -1


class StoredSnapshot(Struct, frozen=True, kw_only=True):
    """A snapshot that was read from a file, with the RAS reports in it parsed."""

    file: str
    content: Snapshot
    reports: tuple[RasReport, ...] = ()


class Inspections(Struct, frozen=True, kw_only=True):
    """All are in the order read, so that several of one process or job are in order of time."""

    samples: tuple[StackSample, ...] = ()
    reports: tuple[RasReport, ...] = ()
    snapshots: tuple[StoredSnapshot, ...] = ()
