"""What the source of the job's main script says about its imports."""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
import tokenize
from collections.abc import Iterator
from typing import NamedTuple

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_NOT_THE_JOBS = (os.path.dirname(os.__file__) + os.sep, _OURS + os.sep, "<")
# Such statements stand between imports, and do the same in every rank.
_PREPARES = re.compile(r"\bsys\.path\b|\benviron\b|\bwarnings\.|\bgetLogger\b|\b__file__\b")
_AFFECTS_IMPORTS = re.compile(
    r"\bsys\.(path|modules)\b|\benviron(\[[^\]]*\] *=[^=]|\.(setdefault|update|pop))|dotenv|patch"
)


class Import(NamedTuple):
    line: int
    module: str
    names: tuple[str, ...] = ()


class Outline(NamedTuple):
    last_opening: Import | None  # the last import before the script begins its own work
    imports: list[Import]  # the unconditional ones, up to anything that could change their effect


def is_jobs(file: str) -> bool:
    """Tell a file of the job's own from one of Python's or of an installed package."""
    return not file.startswith(_NOT_THE_JOBS) and not re.search(r"/(site|dist)-packages/", file)


@functools.cache
def source_of(file: str) -> str:
    try:
        with tokenize.open(file) as stream:
            return stream.read()
    except (OSError, SyntaxError, ValueError):
        return ""


def own_modules() -> list[object]:
    """Return the main script, and the job's own modules that have been imported."""
    return [
        module
        for name, module in list(sys.modules.items())
        if name == "__main__" or (_file_of(module) and is_jobs(_file_of(module)))
    ]


def mentions(pattern: str) -> bool:
    return any(re.search(pattern, source_of(_file_of(module))) for module in own_modules())


def _file_of(module: object) -> str:
    """A lazy module may import something when it is asked for any attribute."""
    try:
        return str(object.__getattribute__(module, "__dict__").get("__file__") or "")
    except AttributeError:
        return ""


def outline(source: str) -> Outline:
    last, imports = None, []
    is_opening = is_safe = True
    for statement in ast.parse(source).body:
        found = list(_imports_in(statement))
        if found:
            imports += found if is_safe else []
            last = found[-1] if is_opening else last
        elif not isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            text = ast.unparse(statement)
            is_safe = is_safe and not _AFFECTS_IMPORTS.search(text)
            calls = any(isinstance(node, ast.Call) for node in ast.walk(statement))
            is_opening = is_opening and (not calls or bool(_PREPARES.search(text)))
    return Outline(last, imports)


def _imports_in(statement: ast.stmt) -> Iterator[Import]:
    if isinstance(statement, ast.Import):
        yield from (Import(statement.lineno, alias.name) for alias in statement.names)
    elif isinstance(statement, ast.ImportFrom):
        module = "." * statement.level + (statement.module or "")
        yield Import(statement.lineno, module, tuple(alias.name for alias in statement.names))
    elif isinstance(statement, ast.Try) and all(
        isinstance(inner, (ast.Import, ast.ImportFrom, ast.Assign)) for inner in statement.body
    ):
        # Only its first import is sure to be reached.
        yield from _imports_in(statement.body[0])
