"""Checks and completes a `[[signature]]` table of commsan.toml."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from commsan.knowledge.causes.catalogue import CAUSES, unknown_cause
from commsan.knowledge.signatures.classifier import SITE_PREFIX, Classifier
from commsan.knowledge.signatures.site_patterns import TimedPattern, required_literals
from commsan.model.log_signature import SYMPTOMS, Role, Signature, default_role
from commsan.model.report import Action

_TYPES = {field.name: field.type for field in msgspec.structs.fields(Signature)}
del _TYPES["from_site"]
_LISTS = ("literals", "fix", "explains")
_CHOICES = {"role": get_args(Role), "action": get_args(Action)}
# {{name}}, ${name}, {name}, and any other brace.
_BRACES = re.compile(r"\{\{\w+\}\}|(?P<dollar>\$?)\{(?P<name>[A-Za-z_]\w*)\}|[{}]")


class BadField(Exception):
    """A field of an entry cannot be used. The caller adds the file and the entry."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")


def site_signature(table: dict[str, Any]) -> Signature:
    """Raises `BadField`."""
    given = {field: _converted(field, value) for field, value in table.items()}
    given.setdefault("role", default_role(given.get("cause")))
    entry = Signature(**given, from_site=True)
    _check_causes(entry)
    groups = _groups("pattern", entry.pattern)
    _groups("within", entry.within)
    entry = _with_defaults(entry)
    entry = replace(
        entry,
        literals=_literals(entry),
        summary=_template("summary", entry.summary, groups),
        brief=_template("brief", entry.brief, groups),
        fix=tuple(_template("fix", text, groups) for text in entry.fix),
    )
    _check_example(entry)
    return entry


def _converted(field: str, value: object) -> Any:
    if field not in _TYPES:
        for close in get_close_matches(field, _TYPES, n=1):
            raise BadField(field, f"is not a field; did you mean {close}?")
        raise BadField(field, f"is not a field; the fields are {', '.join(_TYPES)}")
    if field in _CHOICES and value not in _CHOICES[field]:
        raise BadField(field, f"is {value!r}; it must be one of {', '.join(_CHOICES[field])}")
    if field in _LISTS and isinstance(value, str):
        value = [value]
    try:
        return msgspec.convert(value, _TYPES[field])
    except msgspec.ValidationError as error:
        raise BadField(field, str(error)) from None


def _check_causes(entry: Signature) -> None:
    if not entry.cause and entry.role != "harmless":
        raise BadField("cause", "is missing; `commsan explain` lists the causes")
    if entry.cause and entry.cause not in CAUSES:
        raise BadField("cause", unknown_cause(entry.cause))
    for cause in entry.explains:
        if cause not in CAUSES:
            raise BadField("explains", unknown_cause(cause))


def _groups(field: str, pattern: str) -> tuple[str, ...]:
    if "\b" in pattern:
        raise BadField(field, r"holds a backspace; write it in single quotes, which keep \b")
    if "[[:" in pattern:
        raise BadField(field, r"has a POSIX class, which Python lacks; use \d, \w or \s")
    try:
        return TimedPattern(pattern).groups
    except ValueError as error:
        raise BadField(field, str(error)) from None


def _with_defaults(entry: Signature) -> Signature:
    if entry.role == "harmless":
        return entry
    page = CAUSES[entry.cause]
    return replace(
        entry,
        summary=entry.summary or f"{{who}}: {page.title}",
        fix=entry.fix or page.fix,
        explains=entry.explains or (SYMPTOMS if entry.role == "suspect" else ()),
    )


def _literals(entry: Signature) -> tuple[str, ...]:
    literals: Iterable[str] = entry.literals or required_literals(entry.pattern)
    if not literals:
        advice = "give text that the line holds, in its exact case"
        if not entry.pattern:
            raise BadField("literals", f"are missing; {advice}, or a pattern")
        reason = "the pattern has no fixed text, or ignores case"
        raise BadField("literals", f"are missing, and {reason}; {advice}")
    for literal in literals:
        if not literal.strip() or "\n" in literal or "\r" in literal:
            raise BadField("literals", f"{literal!r} must be some text from a single line")
    return tuple(dict.fromkeys(literals))


def _template(field: str, text: str, groups: Collection[str]) -> str:
    """Return a template for `format_map`, in which only {who} and the groups are filled in."""

    def rewrite(found: re.Match[str]) -> str:
        name, dollar = found["name"], found["dollar"]
        if name in groups:
            key = name if name == "culprits" else SITE_PREFIX + name  # a report names these itself
            return f"{dollar}{{{key}}}"
        if name == "who" or found[0].startswith("{{"):
            return found[0]
        if name and not dollar:
            known = ", ".join(f"{{{each}}}" for each in ("who", *groups))
            reason = f"{{{name}}} is no named group of the pattern; use {known}"
            raise BadField(field, f"{reason}, or write {{{{{name}}}}} for the braces themselves")
        return found[0].replace("{", "{{").replace("}", "}}")

    return _BRACES.sub(rewrite, text.strip())


def _check_example(entry: Signature) -> None:
    """An example has no traceback to search, so `within` is left aside."""
    classifier = Classifier([replace(entry, within="")])
    if not entry.example or classifier.classify(entry.example):
        return
    if not any(literal in entry.example for literal in entry.literals):
        raise BadField("example", f"holds none of the literals {list(entry.literals)}")
    if classifier.timeouts():
        raise BadField("pattern", "takes too long on the example; avoid nested repeats, as (a+)+")
    raise BadField("example", "does not match the pattern")
