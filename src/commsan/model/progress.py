"""How a recorded job stands at one moment. Field names are the published JSON."""

from typing import Literal

from msgspec import Struct

from commsan.model.finding import Site

# "absent": nothing has been recorded yet. "idle": the ranks have ended and the command has not.
# "unknown": there has been no news, which a slow folder explains as well as a killed job.
Phase = Literal[
    "absent", "starting", "running", "stalled", "idle", "unknown", "finished", "failed", "stopped"
]
LIVE: tuple[Phase, ...] = ("starting", "running", "stalled", "idle")
ENDED: tuple[Phase, ...] = ("finished", "failed", "stopped")


class Blocked(Struct, frozen=True, kw_only=True):
    """Ranks that are in like calls now. Without `blockers`, no party is known to be missing."""

    ranks: tuple[int, ...]
    blockers: tuple[int, ...]
    operation: str
    waited_s: float  # the longest
    site: Site | None = None


class Awaited(Struct, frozen=True, kw_only=True):
    """Ranks that others wait for, and that wait for no one."""

    ranks: tuple[int, ...]
    hosts: tuple[str, ...] = ()
    site: Site | None = None
    detail: str = ""  # such as "ended" or "not seen yet"


class Progress(Struct, frozen=True, kw_only=True):
    """What `commsan status` adds to a report. Ranks are those of the newest attempt."""

    phase: Phase
    detail: str = ""  # of the phase
    folder: str = ""  # the one that was asked about
    run: str = ""
    size: int = 0
    hosts: int = 0
    attempt: int = 0
    step: int | None = None  # the last that every rank has ended
    calls: int = 0  # the most that one rank has made
    quiet_s: float | None = None  # since any rank issued or finished a call
    no_news_s: float | None = None  # since any node wrote, unless the job has ended
    unheard: tuple[int, ...] = ()  # the ranks of nodes that have not written lately
    unheard_s: float = 0.0  # since the last of those nodes wrote
    blocked: tuple[Blocked, ...] = ()  # those nearest to the awaited ranks first
    awaited: tuple[Awaited, ...] = ()
