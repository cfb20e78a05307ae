"""What an entry is made of. A condition is true, false, or unknown.

Patterns are regular expressions that must match the whole value.
"""

from msgspec import Struct

from commsan.model.finding import Certainty, Severity
from commsan.model.launch import Fact

ANYTHING = "(?s).*"
ABOVE_ONE = r"[2-9]|[1-9]\d+"
ON = r"(?i)1|y|yes|t|true"
OFF = r"(?i)0|n|no|f|false"


class Var(Struct, frozen=True):
    """A variable whose name matches `name` has a value that matches."""

    name: str
    value: str = ANYTHING


class Flag(Struct, frozen=True):
    """The last such option on the command line matches. `name` has "-" for "_", and no dashes."""

    name: str
    value: str = ANYTHING


class Runs(Struct, frozen=True):
    """A word of the command line, without its folders, matches."""

    program: str


class Version(Struct, frozen=True):
    package: str
    since: str = ""
    before: str = ""
    pattern: str = ANYTHING


class Has(Struct, frozen=True):
    fact: Fact
    value: str = ANYTHING


class Nodes(Struct, frozen=True):
    count: str


class Differ(Struct, frozen=True):
    """Both variables are set, to different values."""

    first: str
    second: str


class Exceeds(Struct, frozen=True):
    """The first variable's number is above the second's."""

    first: str
    second: str


class AnyOf(Struct, frozen=True):
    options: tuple["Condition", ...]


class Not(Struct, frozen=True):
    condition: "Condition"


class Hint(Struct, frozen=True):
    """A condition whose lines are quoted as evidence, and are not at fault."""

    condition: "Condition"


Condition = Var | Flag | Runs | Version | Has | Nodes | Differ | Exceeds | AnyOf | Not | Hint


def any_of(*options: Condition) -> AnyOf:
    return AnyOf(options)


class Advice(Struct, frozen=True):
    """Where a live run meets the same bug: as `cause`, at a line in a file that matches."""

    cause: str
    file: str
    version: Version
    text: str


class EarlyReuse(Struct, frozen=True):
    """A build and settings in which NCCL does not keep a freed send or receive buffer alive."""

    when: tuple[Var, ...]  # all are true of a recorded rank's variables
    consequence: str


class Entry(Struct, frozen=True, kw_only=True):
    """A bad combination. Of the entries that share a `topic`, only the first that holds counts."""

    topic: str
    cause: str
    severity: Severity = "warning"
    certainty: Certainty = "likely"
    when: tuple[Condition, ...]  # all are true
    unless: tuple[Condition, ...] = ()  # none is true
    presumes: tuple[Condition, ...] = ()  # none is false
    if_unsure: Severity = "note"  # where a presumption is unknown
    summary: str
    consequence: str
    fix: tuple[str, ...]
    sources: tuple[str, ...]
    example: str  # a shell script that the entry must flag
    advice: Advice | None = None
