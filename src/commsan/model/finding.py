"""What commsan concludes, and the proof. Field names are the published JSON."""

from typing import Literal

from msgspec import Struct

from commsan.model.timing import Slowness

Severity = Literal["error", "warning", "note"]
Certainty = Literal["proven", "likely", "possible"]


class Site(Struct, frozen=True, kw_only=True):
    """A source line. One in a job script has no rank."""

    rank: int | None = None
    file: str
    line: int
    function: str = ""
    code: str = ""
    label: str = ""  # the line's part in the fault, such as "freed here"


class Evidence(Struct, frozen=True, kw_only=True):
    """A piece of input, quoted. `line` is 0 where the file has no lines."""

    file: str
    line: int = 0
    text: str
    rank: int | None = None


class Side(Struct, frozen=True, kw_only=True):
    """What some ranks did, as one row of a comparison: rank 0, send, int64[10], 80 bytes."""

    ranks: tuple[int, ...]
    action: str
    payload: str = ""
    size: str = ""
    site: Site | None = None
    # The `if`, loop or `except` that parted the sides, as these ranks passed it on the way to
    # `site`. The code of both keeps its indentation.
    path: tuple[Site, ...] = ()


class Fallout(Struct, frozen=True, kw_only=True):
    """A consequence of a finding. `summary` reads on after the ranks: "lost the store"."""

    summary: str
    ranks: tuple[int, ...] = ()


class Gap(Struct, frozen=True, kw_only=True):
    """What was missing, unreadable or not observed. `summary` reads on after the file or ranks."""

    summary: str
    ranks: tuple[int, ...] = ()
    file: str = ""
    remedy: str = ""


class Finding(Struct, frozen=True, kw_only=True):
    """One fault, however many ranks or steps repeat it. `ranks` are the global ranks at fault."""

    cause: str
    severity: Severity
    certainty: Certainty
    summary: str
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    sites: tuple[Site, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    fix: tuple[str, ...] = ()
    fallout: tuple[Fallout, ...] = ()
    attempt: int = 0
    context: tuple[str, ...] = ()  # short lines that place the fault, shown under the summary
    sides: tuple[Side, ...] = ()
    gpus: tuple[str, ...] = ()  # "host:index" or "host:PCI address"
    pods: tuple[str, ...] = ()
    references: tuple[str, ...] = ()  # public sources
    suppressed: str = ""  # the reason, where a suppression lowered the finding to a note
    # The training step, from 1, in or just after which the fault first showed.
    step: int | None = None
    slowness: Slowness | None = None  # where `process.slow` was found from step times
