"""Many jobs' verdicts, summed up. Field names are the published JSON of `diagnose --each`."""

from typing import Literal

from msgspec import Struct

from commsan.model.finding import Certainty
from commsan.model.report import SCHEMA, Action


class Job(Struct, frozen=True, kw_only=True):
    """One job's root cause. `summary` says why, where it was unreadable or incomplete."""

    path: str
    status: Literal["failed", "no-error", "unreadable", "incomplete"]
    cause: str | None = None
    certainty: Certainty | None = None
    summary: str = ""
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()
    action: Action = "unknown"
    exclude: tuple[str, ...] = ()
    gaps: int = 0


class Tally(Struct, frozen=True, kw_only=True):
    """The jobs that failed of one cause, or on one host or GPU."""

    name: str
    count: int
    jobs: tuple[str, ...]
    causes: dict[str, int]
    suspect: int  # how many of the jobs failed in a way that a machine can cause


class Summary(Struct, frozen=True, kw_only=True):
    """Each list of tallies has its repeat offenders first."""

    schema: int = SCHEMA
    jobs: tuple[Job, ...]
    causes: tuple[Tally, ...]
    hosts: tuple[Tally, ...]
    gpus: tuple[Tally, ...]
