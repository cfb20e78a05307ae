"""Files of variables: .env as dotenv and Compose read it, docker's --env-file, and nccl.conf."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from commsan.readers.scripts.scope import Scope
from commsan.readers.scripts.text import UNKNOWABLE, Text

_NAME = r"(?P<name>[A-Za-z_][\w.-]*)"
_DOTENV_LINE = re.compile(
    rf"[^\S\n]*(?:#.*|(?:export[ \t]+)?{_NAME}[ \t]*(?:#.*)?$"
    r"|(?:export[ \t]+)?(?P<assigned>[A-Za-z_][\w.-]*)[ \t]*(?:=|:(?=[ \t]))[ \t]*"
    r"""(?:(?P<quoted>"(?:\\(?s:.)|[^"\\])*"|'(?:\\'|[^'])*')[ \t]*(?:#.*)?$|(?P<plain>.*))"""
    r"|(?P<other>.*))\n?",
    re.MULTILINE,
)
_DOCKER_LINE = re.compile(rf"\s*{_NAME}(?:=(?P<value>.*)|\s*)")
_COMMENT = re.compile(r"(?<=[ \t])#")
_REFERENCE = re.compile(r"\$\{[^}]*\}|\$\(.*\)|\$\w+|\{\{.*\}\}|<[A-Za-z][^<>]*>")


class EnvLine(NamedTuple):
    """One statement. `name` is empty if it is not understood, and `value` None if there is none."""

    source: Text
    name: str = ""
    value: Text | None = None
    quote: str = ""


def env_lines(text: Text) -> Iterator[EnvLine]:
    """Yield all but blank lines and comments. A quoted value may span lines."""
    for found in _DOTENV_LINE.finditer(text.chars):
        source = text[slice(*found.span())]
        if found["quoted"]:
            value = text[slice(*found.span("quoted"))]
            yield EnvLine(source, found["assigned"], value[1:-1], value.chars[0])
        elif found["assigned"]:
            start, end = found.span("plain")
            comment = _COMMENT.search(text.chars, start, end)
            chars = text.chars[start : comment.start() if comment else end].rstrip()
            is_open = chars.startswith(("'", '"')) and chars.count(chars[0]) == 1
            value = text[start : start + len(chars)]
            yield EnvLine(source) if is_open else EnvLine(source, found["assigned"], value)
        elif found["name"] or found["other"]:
            yield EnvLine(source, found["name"] or "")


def apply_env_file(text: Text, scope: Scope, outer: Scope | None = None) -> list[Text]:
    """Set the variables as dotenv and Compose do, and return the lines that were not understood."""
    lines = list(env_lines(text))
    for source, name, value, quote in lines:
        if value is not None:
            value = value if quote == "'" else _with_earlier(value, scope)
            scope.export(name, with_references_unknown(value), source.site)
        elif name.isidentifier():
            scope.export_pair(Text.made(name), outer or Scope())
    return [line.source for line in lines if not line.name]


def apply_docker_env_file(text: Text, scope: Scope, outer: Scope) -> list[Text]:
    """Likewise for `docker run`, to which quotes and a `#` are part of the value."""
    unknown = []
    for line in text.split(r"(?m)^[^\S\n]*[^#\s].*"):
        if not (found := _DOCKER_LINE.fullmatch(line.chars)):
            unknown.append(line)
        elif found["value"] is not None:
            # A file with references is a template, which something fills in first.
            value = with_references_unknown(line[found.start("value") :])
            scope.export(found["name"], value, line.site)
        elif found["name"].isidentifier():
            scope.export_pair(Text.made(found["name"]), outer)
    return unknown


def _with_earlier(value: Text, scope: Scope) -> Text:
    def earlier(found: re.Match[str]) -> Text:
        binding = scope.variables.get(found[1] or found[2])
        return binding.text if binding else UNKNOWABLE

    return value.sub(r"\$(?:(\w+)|\{(\w+)\})", earlier)


def with_references_unknown(value: Text) -> Text:
    """Replace what a tool fills in later with its default, or else with the unknown."""
    if default := re.fullmatch(r"\$\{\w+:?-([^${}]+)\}", value.chars):
        return value[default.start(1) : default.end(1)].tentative()
    return value.with_unknown(_REFERENCE)
