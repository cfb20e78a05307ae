"""The job's own Python files, which show why its ranks took different paths."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from commsan.model.secrets import mask

_QUOTED_CHARACTERS = 200


@dataclass(frozen=True, eq=False, repr=False)
class PythonFile:
    """A file that has been parsed, and never run."""

    lines: Sequence[str]
    tree: ast.Module
    modified_ns: int

    def line(self, number: int) -> str:
        return self.lines[number - 1] if 0 < number <= len(self.lines) else ""


# Takes the name that a frame has for its file.
ReadPython = Callable[[str], PythonFile | None]


def no_python(file: str) -> None:
    """The `ReadPython` of evidence whose source is not at hand."""


def as_of(read: ReadPython, began_ns: int | None) -> ReadPython:
    """Leave out the files that have changed since a job began, as their lines may have moved."""

    @cache  # the branches of two stacks are compared by the identity of their nodes
    def unchanged(file: str) -> PythonFile | None:
        found = read(file)
        return found if found and (not began_ns or found.modified_ns <= began_ns) else None

    return unchanged


def quoted(line: str) -> str:
    """Return a line of source as a report may show it."""
    return mask(line.strip())[:_QUOTED_CHARACTERS]


def last_name(expression: ast.AST) -> str:
    """Return "barrier" for `dist.barrier` and for `dist.barrier()`."""
    named = expression.func if isinstance(expression, ast.Call) else expression
    return str(getattr(named, "attr", None) or getattr(named, "id", ""))


def exits(node: ast.AST) -> bool:
    """Tell whether a statement ends the process."""
    value = node.exc if isinstance(node, ast.Raise) else getattr(node, "value", None)
    is_statement = isinstance(node, (ast.Raise, ast.Expr, ast.Return))
    return is_statement and value is not None and last_name(value) in _EXITS


_EXITS = ("exit", "_exit", "SystemExit")
