""".env files and nccl.conf: NAME=value on each line."""

import re

from commsan.readers.scripts.scope import Scope
from commsan.readers.scripts.text import Text

_LINE = re.compile(r"\s*(?:export\s+)?([A-Za-z_]\w*)\s*=[ \t]*")
_REFERENCE = re.compile(r"\$\{[^}]*\}|\$\(.*\)|\$\w+|\{\{.*\}\}|<[A-Za-z][^<>]*>")


def is_env_file(text: Text) -> bool:
    """Say whether every line is a plain assignment, with no command and no shell to run it."""
    lines = [line for line in text.chars.split("\n") if line.strip()]
    settings = [line for line in lines if not line.lstrip().startswith("#")]
    plain = r"""\s*[A-Za-z_]\w*\s*=\s*("[^"]*"|'[^']*'|[^\s(]*)\s*(#.*)?"""
    return not text.chars.startswith("#!") and all(re.fullmatch(plain, line) for line in settings)


def apply_env_file(text: Text, scope: Scope) -> None:
    for line in text.split(r"[^\n]+"):
        if found := _LINE.match(line.chars):
            value = line[found.end() :].without(r"(^|\s+)#[^\"']*$|\s+$")
            if re.fullmatch(r"""(["']).*\1""", value.chars):
                value = value[1:-1]
            scope.export(found[1], with_references_unknown(value), line.site)


def with_references_unknown(value: Text) -> Text:
    """Replace what a tool fills in later with its default, or else with the unknown."""
    if default := re.fullmatch(r"\$\{\w+:?-([^${}]+)\}", value.chars):
        return value[default.start(1) : default.end(1)].tentative()
    return value.with_unknown(_REFERENCE)
