"""The one classifier of error text: which signature a message matches, and its traits."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Literal, NamedTuple

import msgspec

from commsan.knowledge.literals import Literals
from commsan.knowledge.signatures.catalogue import SIGNATURES, read_table
from commsan.model.frames import Frame
from commsan.model.log_signature import Signature

Trait = Literal[
    "communication",
    "scheduler",
    "interrupted",
    "timeout",
    "peer-closed",
    "unreachable",
    "transient",
    "rdma-setup",
]

_PRECEDENCE = ("harmless", "warning", "cause", "link", "stall", "suspect", "symptom")
# A crash is how a process ends, and the same line may say why.
_ENDINGS = ("process.crash", "process.exception", "error.unexplained")

PATTERN_REACH = 1000  # either side of the literal, which bounds the time that a pattern can take

_compiled = cache(re.compile)


class Match(NamedTuple):
    """A signature, with the named groups that its pattern captured."""

    signature: Signature
    fields: dict[str, str]

    def summary(self, who: str) -> str:
        return self._filled(self.signature.summary, who)

    def fix(self, who: str) -> tuple[str, ...]:
        return tuple(self._filled(text, who) for text in self.signature.fix)

    def _filled(self, template: str, who: str) -> str:
        return template.format_map(defaultdict(lambda: "?", self.fields, who=who))


def classify(text: str, frames: Sequence[Frame] = ()) -> Match | None:
    """Return the most telling match among the lines of `text`, and of equals the first."""
    classifier = _classifier()
    lines = text.splitlines()
    matches = (classifier.match(line, classifier.literals(line), frames) for line in lines)
    return min(filter(None, matches), key=_precedence_among_lines, default=None)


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

    def __init__(self, signatures: Iterable[Signature], cues: Iterable[str] = ()) -> None:
        by_literal: dict[str, list[Signature]] = defaultdict(list, {cue: [] for cue in cues})
        for signature in signatures:
            for literal in signature.literals:
                by_literal[literal].append(signature)
        self._signatures, self._literals = by_literal, list(by_literal)
        # These only keep a line from being taken for something else.
        self._idle = {
            index
            for index, found in enumerate(by_literal.values())
            if found and not any(each.cause for each in found)
        }
        self._automaton = Literals([literal.encode() for literal in by_literal])

    def hits(self, chunk: bytes) -> list[int]:
        """Return the offset of each literal that makes its line worth reading."""
        matches = self._automaton.find(chunk)
        return [start for index, start, _ in matches if index not in self._idle]

    def literals(self, text: str) -> set[str]:
        matches = self._automaton.find(text.encode(errors="replace"), overlapping=True)
        return {self._literals[index] for index, _, _ in matches}

    def match(self, text: str, literals: set[str], frames: Sequence[Frame]) -> Match | None:
        """Return the most telling match of one line, which holds `literals`."""
        candidates = [(each, key) for key in sorted(literals) for each in self._signatures[key]]
        for signature, literal in sorted(candidates, key=_precedence):
            if signature.within:
                stack = " ".join(f"{frame.file} {frame.function}" for frame in frames)
                if not _compiled(signature.within).search(stack):
                    continue
            start = max(0, text.find(literal) - PATTERN_REACH) if len(text) > PATTERN_REACH else 0
            if found := _compiled(signature.pattern).search(text[start:][: 2 * PATTERN_REACH]):
                fields = {key: value for key, value in found.groupdict().items() if value}
                return Match(signature, fields)
        return None


@cache
def _classifier() -> Classifier:
    return Classifier(SIGNATURES)


@cache
def _traits() -> dict[Trait, list[str]]:
    return msgspec.convert(read_table("traits"), dict[Trait, list[str]])


def _precedence_among_lines(match: Match) -> tuple[int, ...]:
    """A harmless or mild line excuses only itself, so any line about a failure says more."""
    signature = match.signature
    mildness = {"warning": 1, "harmless": 2}.get(signature.role, 0)
    return (mildness, *_precedence((signature, "")))


def _precedence(candidate: tuple[Signature, str]) -> tuple[int, ...]:
    signature, literal = candidate
    return (
        signature.broad + (signature.broad and signature.role == "suspect"),
        not signature.within or signature.within.startswith("^(?!"),
        _PRECEDENCE.index(signature.role),
        signature.cause in _ENDINGS,
        signature.aftermath,
        "(?P<" not in signature.pattern,
        -len(literal),
    )
