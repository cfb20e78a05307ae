"""A kind of log message, and what it means."""

from typing import Literal

from msgspec import Struct

from commsan.model.report import Action

Role = Literal["cause", "link", "suspect", "stall", "symptom", "warning", "harmless"]

TIMEOUT, LOST = "timeout.unexplained", "peer.lost"
SYMPTOMS = (TIMEOUT, LOST, "error.unexplained")
ENDINGS = ("process.crash", "process.terminated")


def default_role(cause: object) -> Role:
    return "symptom" if cause in SYMPTOMS else "cause"


class Advice(Struct, frozen=True, forbid_unknown_fields=True):
    """A fix for old versions. It is given unless the log shows `before` or a later one."""

    package: str
    before: str
    text: str


class Signature(Struct, frozen=True, kw_only=True, eq=False, forbid_unknown_fields=True):
    """Matches a line that holds one of `literals` and, where there is one, `pattern`.

    The roles:

    cause     explains a failure by itself
    link      a broken connection: the cause, unless a process died first
    suspect   the cause only if the job fails with one of the symptoms in `explains`
    stall     a process is waiting: the cause only if it repeats and nothing follows, or as a
              suspect is
    symptom   shows that the job failed, and not why
    warning   worth a warning, and never the cause
    harmless  means nothing, and ends any earlier stall with the same `cause`

    `summary` and `fix` may use the pattern's named groups, and {who} for the processes that
    printed the line. Some groups have a meaning: `rank`, `host`, `pid` and `gpu` place the line;
    `culprits` lists the ranks at fault, global unless `group_rank` shows that the printer counts
    within a group; ranks that differ in `own` outvote each other.
    """

    name: str = ""  # only for the few that code refers to
    cause: str = ""  # only a harmless line may have none
    role: Role
    literals: tuple[str, ...] = ()
    pattern: str = ""
    within: str = ""  # a pattern for the files and functions of the line's traceback
    summary: str = ""
    brief: str = ""  # replaces the summary where the line only followed from the cause
    plural_verb: str = ""  # replaces the verb after {who} for several ranks, as "were" does "was"
    fix: tuple[str, ...] = ()
    advice: tuple[Advice, ...] = ()
    action: Action | None = None  # what a scheduler should do, if not what is usual for the cause
    explains: tuple[str, ...] = ()
    broad: bool = False  # a catch-all, which gives way to any other match
    final: bool = False  # no process carries on after it, however mildly it is logged
    shared: bool = False  # the process that prints it need not be the one at fault
    aftermath: bool = False  # most failures end with it, so any other error says more
    decisive: bool = False  # the scheduler's own word for why it ended the job
    source: str = ""  # what prints it
    versions: str = "any"
    example: str = ""
    from_site: bool = False  # it comes from commsan.toml, and wins over the catalogue's
