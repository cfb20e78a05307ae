"""The one classifier of error text: which signature a message matches, and its traits."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

from commsan.knowledge.literals import ZEROS, Literals
from commsan.knowledge.signatures.tables import read_table
from commsan.model.frames import Frame
from commsan.model.log_signature import Signature

if TYPE_CHECKING:
    from commsan.knowledge.signatures.site_patterns import TimedPattern

Trait = Literal[
    "communication",
    "scheduler",
    "interrupted",
    "timeout",
    "peer-closed",
    "unreachable",
    "rdma-setup",
]

_PRECEDENCE = ("harmless", "warning", "cause", "link", "stall", "suspect", "symptom")
# A crash is how a process ends, and the same line may say why.
_ENDINGS = ("process.crash", "process.exception", "error.unexplained")

PATTERN_REACH = 1000  # either side of the literal, which bounds the time that a pattern can take

# The analysis gives a meaning to many more group names than a site can know of, such as `code`
# and `seq`. So a site's groups get a prefix, and only these also keep their name, if well formed.
SITE_PREFIX = "site_"
_SITE_GROUPS = {
    "rank": "[0-9]{1,6}",
    "group_rank": "[0-9]{1,6}",
    "pid": "[0-9]{1,9}",
    "culprits": "[0-9]{1,6}(?:[, ]+[0-9]{1,6})*[, ]*",
    "host": r"\S+",
    "gpu": r"\S+",
    "own": ".+",
}

_Groups = dict[str, str | None]
_compiled = cache(re.compile)
_site_signatures: tuple[Signature, ...] = ()


class Match(msgspec.Struct, frozen=True):
    """A signature, with the named groups that its pattern captured."""

    signature: Signature
    fields: dict[str, str]

    def summary(self, who: str) -> str:
        return self._filled(self.signature.summary, who)

    def fix(self, who: str) -> tuple[str, ...]:
        return tuple(self._filled(text, who) for text in self.signature.fix)

    def _filled(self, template: str, who: str) -> str:
        return template.format_map(defaultdict(lambda: "?", self.fields, who=who))


class Reading(NamedTuple):
    """What is known of a line whatever its digits are. Thousands of ranks' lines share one."""

    literals: frozenset[str]
    possible: tuple[str, ...]  # literals with digits, which only the line itself can confirm
    is_settled: bool  # neither the digits nor a traceback can change which signature matches
    signature: Signature | None = None
    groups: tuple[tuple[str, slice], ...] = ()

    def literals_in(self, text: str) -> frozenset[str]:
        if not self.possible:
            return self.literals
        return self.literals.union(literal for literal in self.possible if literal in text)

    def match_in(self, text: str) -> Match | None:
        if self.signature is None:
            return None
        return Match(self.signature, {name: sys.intern(text[span]) for name, span in self.groups})


def use_site_signatures(signatures: Iterable[Signature]) -> None:
    """Set the site's signatures for this whole process, in place of any earlier ones.

    Each entry point does so as it starts, and the readers, analyses and threads under it all ask
    `current_classifier`.
    """
    global _site_signatures
    _site_signatures = tuple(signatures)


def current_classifier(cues: tuple[str, ...] = ()) -> "Classifier":
    """Return the classifier for the catalogue's signatures and the site's."""
    return _classifier(_site_signatures, cues)


def classify(text: str, frames: Sequence[Frame] = ()) -> Match | None:
    """Return the most telling match among the lines of `text`, and of equals the first."""
    return current_classifier().classify(text, frames)


def traits_of(text: str) -> frozenset[Trait]:
    """Return the traits of another program's error text, as traits.toml defines them."""
    return frozenset(
        trait
        for trait, patterns in _traits().items()
        if any(_compiled(pattern).search(text) for pattern in patterns)
    )


class Classifier:
    """Finds the lines worth reading in one pass over the bytes, and the signature of each.

    `cues` are literals that mark a line for some other parser.
    """

    def __init__(self, signatures: Sequence[Signature], cues: Sequence[str] = ()) -> None:
        by_literal: dict[str, list[Signature]] = defaultdict(list, {cue: [] for cue in cues})
        for signature in signatures:
            for literal in signature.literals:
                by_literal[literal].append(signature)
        self._signatures, self._literals = by_literal, list(by_literal)
        # The literals of harmless lines only keep a line from being taken for something else.
        self._harmless = {
            index
            for index, (literal, found) in enumerate(by_literal.items())
            if not any(each.cause for each in found) and literal not in cues
        }
        self._candidates = lru_cache(maxsize=1024)(self._in_order)
        self._site = [signature for signature in signatures if signature.from_site]
        self._site_patterns = _timed_patterns(self._site) if self._site else {}

    @cached_property
    def _automaton(self) -> Literals:
        return Literals([literal.encode() for literal in self._literals])

    def hits(self, chunk: bytes) -> list[int]:
        """Return the offset of each literal that makes its line worth reading."""
        # Reporting overlaps is slower, but a harmless literal could otherwise hide a site's.
        matches = self._automaton.find(chunk, overlapping=bool(self._site))
        return [start for index, start, _ in matches if index not in self._harmless]

    def literals(self, text: str) -> set[str]:
        matches = self._automaton.find(text.encode(errors="replace"), overlapping=True)
        return {self._literals[index] for index, _, _ in matches}

    @cached_property
    def _numbered(self) -> dict[str, str]:
        """The literals that hold a digit, each with its digits as 0."""
        zeroed = {each: each.encode().translate(ZEROS).decode() for each in self._literals}
        return {literal: text for literal, text in zeroed.items() if "0" in text}

    def read_zeroed(self, text: str) -> Reading:
        """Return what holds for every line that becomes this one when its digits are made 0."""
        numbered = self._numbered
        possible = tuple(literal for literal, zeroed in numbered.items() if zeroed in text)
        literals = frozenset(each for each in self.literals(text) if each not in numbered)
        if possible or len(text) > PATTERN_REACH:
            return Reading(literals, possible, False)
        for signature, _ in self._candidates(literals):
            if signature.within or signature.from_site or _tells_digits_apart(signature.pattern):
                return Reading(literals, possible, False)
            if found := _compiled(signature.pattern).search(text):
                groups = {
                    name: slice(*found.span(name)) for name, v in found.groupdict().items() if v
                }
                return Reading(literals, possible, True, signature, tuple(groups.items()))
        return Reading(literals, possible, True)

    def classify(self, text: str, frames: Sequence[Frame] = ()) -> Match | None:
        """For one message, plain searches take far less time than building the automaton."""
        present = [literal for literal in self._literals if literal in text]
        matches = (
            self.match(line, {literal for literal in present if literal in line}, frames)
            for line in text.splitlines()
        )
        return min(filter(None, matches), key=_precedence_among_lines, default=None)

    def match(self, text: str, literals: Set[str], frames: Sequence[Frame]) -> Match | None:
        """Return the most telling match of one line, which holds `literals`."""
        for signature, literal in self._candidates(frozenset(literals)):
            if signature.within:
                stack = " ".join(f"{frame.file} {frame.function}" for frame in frames)
                if self._search(signature, signature.within, stack) is None:
                    continue
            start = max(0, text.find(literal) - PATTERN_REACH) if len(text) > PATTERN_REACH else 0
            groups = self._search(signature, signature.pattern, text[start:][: 2 * PATTERN_REACH])
            if groups is not None:
                fields = {name: value for name, value in groups.items() if value}
                return Match(signature, _site_fields(fields) if signature.from_site else fields)
        return None

    def _in_order(self, literals: frozenset[str]) -> list[tuple[Signature, str]]:
        candidates = [(each, key) for key in sorted(literals) for each in self._signatures[key]]
        return sorted(candidates, key=_precedence)

    def timeouts(self) -> dict[str, int]:
        """Return the site's patterns that have run out of time, and on how many lines."""
        return {text: each.timeouts for text, each in self._site_patterns.items() if each.timeouts}

    def _search(self, signature: Signature, pattern: str, text: str) -> _Groups | None:
        if signature.from_site and pattern:
            return self._site_patterns[pattern].search(text)
        found = _compiled(pattern).search(text)
        return found.groupdict() if found else None


@cache
def _tells_digits_apart(pattern: str) -> bool:
    """Return whether a pattern names a digit, other than in a count of repeats."""
    return bool(re.search(r"\d|\(\?P=", re.sub(r"\{[\d,]+\}", "", pattern)))


def _timed_patterns(signatures: Iterable[Signature]) -> dict[str, "TimedPattern"]:
    from commsan.knowledge.signatures.site_patterns import TimedPattern  # slow to import

    patterns = (pattern for each in signatures for pattern in (each.pattern, each.within))
    return {pattern: TimedPattern(pattern) for pattern in patterns if pattern}


def _site_fields(groups: dict[str, str]) -> dict[str, str]:
    meaningful = {
        name: value
        for name, value in groups.items()
        if name in _SITE_GROUPS and _compiled(_SITE_GROUPS[name]).fullmatch(value)
    }
    return meaningful | {SITE_PREFIX + name: value for name, value in groups.items()}


@lru_cache(maxsize=4)
def _classifier(site: tuple[Signature, ...], cues: tuple[str, ...]) -> Classifier:
    from commsan.knowledge.signatures.catalogue import SIGNATURES  # not every command needs them

    return Classifier((*site, *SIGNATURES), cues)


@cache
def _traits() -> dict[Trait, list[str]]:
    return msgspec.convert(read_table("traits"), dict[Trait, list[str]])


def _precedence_among_lines(match: Match) -> tuple[int, ...]:
    """A harmless or mild line excuses only itself, so any line about a failure says more."""
    signature = match.signature
    mildness = {"warning": 1, "harmless": 2}.get(signature.role, 0)
    return (mildness, *_precedence((signature, "")))


def _precedence(candidate: tuple[Signature, str]) -> tuple[int, ...]:
    """Order a line's signatures, each with the literal that was found, the most specific first."""
    signature, literal = candidate
    return (
        not signature.from_site,
        signature.broad + (signature.broad and signature.role == "suspect"),
        not signature.within or signature.within.startswith("^(?!"),
        _PRECEDENCE.index(signature.role),
        signature.cause in _ENDINGS,
        signature.aftermath,
        "(?P<" not in signature.pattern,
        -len(literal),
    )
