"""What a rule on layouts is made of.

An option is named with "-" for "_" and no dashes in front, and a key of a file likewise, with dots.
"""

from msgspec import Struct, field

from commsan.knowledge.known_bugs.schema import Version
from commsan.model.finding import Severity

WORLD = "the world size"
ON = r"(?is)(?!(false|no|off|none|null|0)$).*"  # a switch, or a value that does not turn it off
FALSE = r"(?i)false|no|off"


class Product(Struct, frozen=True):
    factors: tuple["Term", ...]


class Quotient(Struct, frozen=True):
    """Unknown unless it is a whole number, so that one fault does not lead to a second."""

    whole: "Term"
    by: tuple["Term", ...]


class Sum(Struct, frozen=True):
    plus: tuple["Term", ...]
    minus: tuple["Term", ...] = ()


class Count(Struct, frozen=True):
    """How many of these options are on."""

    names: tuple[str, ...]


class FirstOf(Struct, frozen=True):
    """The first that is known, and above zero."""

    options: tuple["Term", ...]


# A string names an option or a derived number.
Term = str | int | Product | Quotient | Sum | Count | FirstOf


class Is(Struct, frozen=True):
    """An option whose name matches has a value that matches. Both are regular expressions."""

    name: str
    value: str = ON


class Off(Struct, frozen=True):
    """Every option whose name matches is known to be absent or turned off."""

    name: str


class Multiple(Struct, frozen=True):
    """A factor that is unknown is left out, since no value of it could mend the rest."""

    whole: str
    of: tuple[str | int, ...]


class Equal(Struct, frozen=True):
    whole: str
    to: tuple[str, ...]  # their product


class AtLeast(Struct, frozen=True):
    whole: str
    least: str


class Refused(Struct, frozen=True):
    """The rule's conditions are themselves the fault. {0} is the option that meets the first."""

    summary: str
    fix: str


class Rule(Struct, frozen=True):
    """One demand. Of the rules that share a `topic`, only the first that is broken counts."""

    topic: str
    demand: Multiple | Equal | AtLeast | Refused
    when: tuple[Is | Off, ...] = ()  # all are known to be true
    unless: tuple[Is, ...] = ()  # none is true, or given with an unknown value
    change: tuple[str, ...] = ()  # the numbers for which the fix proposes other values
    advice: str = ""
    version: Version | None = None  # where only some releases make the demand
    severity: Severity = "error"
    consequence: str = ""  # if not the framework's usual one
    source: str = ""  # the same


class Framework(Struct, frozen=True, kw_only=True):
    """A framework's rules, and what they need to know of its options."""

    name: str
    consequence: str
    repository: str  # at the commit that the rules were read from
    source: str
    # An option that is absent is off, or has this number, or the value of this other option.
    defaults: dict[str, int | str] = field(default_factory=dict)
    derived: dict[str, Term] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # from a pattern to today's name
    rules: tuple[Rule, ...]


def excludes(first: Is, second: Is, *, unless: tuple[Is, ...] = (), source: str = "") -> Rule:
    demand = Refused("{0} cannot be used with {1}", "Keep only one of {0} and {1}.")
    topic = f"{first.name} with {second.name}"
    return Rule(topic, demand, (first, second), unless, source=source)


def needs(option: Is, other: str, *, unless: tuple[Is, ...] = (), source: str = "") -> Rule:
    demand = Refused(f"{{0}} needs --{other}", f"Add --{other}, or remove {{0}}.")
    topic = f"{option.name} without {other}"
    return Rule(topic, demand, (option, Off(other)), unless, source=source)
