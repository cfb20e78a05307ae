"""The catalogue of causes, for a terminal and as docs/causes.md."""

import textwrap
from collections.abc import Sequence

from commsan.knowledge.causes.catalogue import CAUSES
from commsan.render.terminal import TerminalPage

_PREAMBLE = """\
# Causes

Every finding carries one of these identifiers. New ones may be added, and none is ever renamed.
`commsan explain CAUSE` prints the same pages in a terminal.

<!-- Generated from src/commsan/knowledge/causes/ by `python tools/generate_docs.py`. -->

| Cause | Meaning |
|---|---|"""


def render_cause(identifier: str, colour: bool, width: int | None) -> str:
    cause, page = CAUSES[identifier], TerminalPage(colour, width)
    page.wrap((identifier, "note"), (f": {cause.title}", "strong"), rest=[("    ", "")])
    page.blank()
    page.wrap((cause.meaning, ""), first=[("  ", "")], rest=[("  ", "")])
    page.blank()
    page.items(("confirm", "strong"), cause.confirm)
    page.blank()
    page.items(("fix", "good"), cause.fix)
    return str(page)


def render_index(identifiers: Sequence[str], colour: bool, width: int | None) -> str:
    page = TerminalPage(colour, width or 120)
    column = max(map(len, identifiers)) + 2
    for identifier in identifiers:
        page.wrap(
            (CAUSES[identifier].title, ""),
            first=[(identifier.ljust(column), "location")],
            rest=[(" " * column, "")],
        )
    return str(page)


def render_manual() -> str:
    lines = [_PREAMBLE]
    lines += [f"| [`{name}`](#{name.replace('.', '')}) | {CAUSES[name].title} |" for name in CAUSES]
    for name, cause in CAUSES.items():
        lines += ["", f"## {name}", "", f"**{cause.title}.**", "", _fill(cause.meaning)]
        for heading, steps in (("To confirm:", cause.confirm), ("To fix:", cause.fix)):
            lines += ["", heading, "", *(_fill(step, "- ") for step in steps)]
    return "\n".join(lines) + "\n"


def _fill(text: str, bullet: str = "") -> str:
    return textwrap.fill(
        text,
        100,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )
