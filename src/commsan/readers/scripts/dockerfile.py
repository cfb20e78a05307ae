"""A Dockerfile's last stage: its base image, ENV lines, pinned packages and command."""

import re
from dataclasses import replace

from commsan.readers.scripts.commands import note_pinned_versions
from commsan.readers.scripts.context import ScriptContext
from commsan.readers.scripts.scope import Binding, Scope, Words
from commsan.readers.scripts.shell import Shell
from commsan.readers.scripts.text import UNKNOWABLE, Text, joined
from commsan.readers.source import Unreadable

_INSTRUCTION = re.compile(
    r"(?i)\s*(ADD|ARG|CMD|COPY|ENTRYPOINT|ENV|EXPOSE|FROM|HEALTHCHECK|LABEL|MAINTAINER|ONBUILD|RUN"
    r"|SHELL|STOPSIGNAL|USER|VOLUME|WORKDIR)\b"
)
_WORD = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^\s"'])+"""
_REFERENCE = r"(?<!\\)\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\}|\{[^}]*\})"
HERE_DOCUMENT = r"""(?ms)<<-?["']?(\w+)["']?[^\n]*\n.*?^\s*\1$"""


def is_dockerfile(name: str, text: Text) -> bool:
    code = re.sub(r"(?m)^\s*#.*", "", text.chars[:20_000])
    named = re.search(r"(?i)(docker|container)file", name) and not name.endswith((".env", "ml"))
    return bool(named or re.match(r"\s*(ARG\s.*\s*)*FROM\s", code))


def read_dockerfile(text: Text, context: ScriptContext) -> None:
    text = text.without(HERE_DOCUMENT).without(r"(?m)^[ \t]*#.*\n").without(r"\\[ \t]*\n+")
    scope = before_stages = Scope()
    stages: dict[str, Scope] = {}
    commands: dict[str, Words] = {}
    lines = text.split(r"(?m)^[^\S\n]*[^#\s].*")
    instructions = [line for line in lines if _INSTRUCTION.match(line.chars)]
    if not instructions:
        raise Unreadable("holds no instruction of a Dockerfile")
    unknown = [line for line in lines if not _INSTRUCTION.match(line.chars)]
    context.not_understood(unknown, "an instruction")
    for line in instructions:
        keyword, *words = line.split(_WORD)
        verb = keyword.chars.upper()
        words = [word for word in words if verb != "FROM" or not word.chars.startswith("--")]
        if not words:
            continue
        if verb == "FROM":
            base = _expanded(words[0], before_stages)
            parent = stages.get(base.chars.lower())
            scope = parent.copy() if parent else Scope(image=base.setting(keyword.site))
            commands = commands if parent else {}
            stages[words[-1].chars.lower()] = scope
        elif verb == "ARG":
            for word in words:
                name, value = word.partition("=")
                if value:
                    default = _expanded(value, scope).tentative()
                    scope.variables.setdefault(name, Binding((default,), word.site))
                elif binding := before_stages.variables.get(name):
                    scope.variables.setdefault(name, binding)
        elif verb == "ENV":
            pairs = [(*word.partition("="), word.site) for word in words]
            if "=" not in words[0].chars:  # the older form: ENV NAME the rest of the line
                pairs = [(words[0].chars, joined(words[1:], " "), words[0].site)]
            earlier = scope.copy()
            for name, value, site in pairs:
                if value is not None:
                    scope.export(name, _expanded(value, earlier), site)
        elif verb == "RUN" and "pip" in line.chars:
            note_pinned_versions([_expanded(word, scope) for word in words], scope)
        elif verb in ("ENTRYPOINT", "CMD"):
            commands[verb] = _command(line[line.chars.index(keyword.chars) + len(keyword) :])
    # Whoever starts the image can set more variables.
    command = (*commands.get("ENTRYPOINT", ()), *commands.get("CMD", ()))
    Shell(context).commands.start_container(command, replace(scope.child(), complete=False))


def _command(text: Text) -> Words:
    if text.chars.lstrip().startswith("["):
        items = text.split(r'"(?:\\.|[^"\\])*"')
        return tuple(item[1:-1].without(r'\\(?=["\\])') for item in items)
    return (Text.made("sh"), Text.made("-c"), text)


def _expanded(word: Text, scope: Scope) -> Text:
    word = word.without(r"""(?<!\\)["']""")

    def value(found: re.Match[str]) -> Text:
        if binding := scope.variables.get(found[1] or found[2] or ""):
            return binding.text
        return word[found.start(3) : found.end(3)].tentative() if found[3] else UNKNOWABLE

    return word.sub(_REFERENCE, value)
