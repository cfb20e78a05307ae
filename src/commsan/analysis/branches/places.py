"""Finds a stack's frames in the syntax of their files."""

import ast
import builtins
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from commsan.model.collectives import kind_of
from commsan.model.frames import Frame, outside_torch
from commsan.model.python_source import PythonFile, ReadPython, last_name, quoted

Path = tuple[ast.AST, ...]  # each node is a child of the one before

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
SCOPES = (*FUNCTIONS, ast.Lambda, ast.ClassDef, ast.Module)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_DEEPEST = 100  # nodes within nodes
# These are often on the line of a call that communicates, and are never that call.
_BYSTANDERS = frozenset({*dir(builtins), "get_rank", "get_world_size", "append", "info", "format"})


@dataclass(frozen=True, eq=False)
class Place:
    """Where one frame stands in its function."""

    frame: Frame
    source: PythonFile
    outer: Path  # from the module to just outside the function
    path: Path  # from the function to the call, or as far as the line tells
    call: ast.Call | None  # the likeliest of those on the line

    def frame_at(self, line: int) -> Frame:
        """Return another line of the same function."""
        return Frame(self.frame.file, line, self.frame.function, quoted(self.source.line(line)))


def places_of(read: ReadPython, frames: Sequence[Frame]) -> list[Place | None]:
    """Return a place for each of `outside_torch(frames)`, or None where its source is unknown.

    A file in which some frame does not fit is not the one that ran, and so is unknown as a whole.
    """
    sources = {frame.file: read(frame.file) for frame in outside_torch(frames)}
    places, changed = [], set()
    for depth in reversed(range(len(frames))):
        frame = frames[depth]
        if frame.file in sources:
            source = sources[frame.file]
            callees = tuple(each.function for each in reversed(frames[:depth]))
            places.append((source and frame.line > 0 and _place(source, frame, callees)) or None)
            if frame.line > 0 and not places[-1]:
                changed.add(frame.file)
    return [place if place and place.frame.file not in changed else None for place in places]


@lru_cache(maxsize=512)
def _place(source: PythonFile, frame: Frame, callees: tuple[str, ...]) -> Place | None:
    text = source.line(frame.line).strip()
    if text[:1] in ("", "#") or frame.code not in ("", quoted(text)):
        return None
    paths = [path for path in _paths((source.tree,), frame.line) if _runs_in(path, frame.function)]
    if not paths:
        return None
    calls = {node: path for path in paths if isinstance(node := path[-1], ast.Call)}
    likely = _likely_calls(list(calls), callees)
    rivals = [calls[call] for call in likely] or [_statement(max(paths, key=len))]
    shared = tuple(nodes[0] for nodes in zip(*rivals, strict=False) if len(set(nodes)) == 1)
    scope = _scope(rivals[0])
    path = shared if len(shared) > scope else rivals[0]
    return Place(frame, source, path[:scope], path[scope:], _acting(likely))


def _paths(path: Path, line: int) -> Iterator[Path]:
    """Yield the way to each node that covers a line, the outer ones first."""
    for child in ast.iter_child_nodes(path[-1]) if len(path) < _DEEPEST else ():
        if not hasattr(child, "lineno"):
            yield from _paths((*path, child), line)
            continue
        first = min(each.lineno for each in (child, *getattr(child, "decorator_list", ())))
        if first <= line <= (getattr(child, "end_lineno", 0) or 0):
            yield (*path, child)
            yield from _paths((*path, child), line)


def _scope(path: Path) -> int:
    """Return the index of the function whose body holds the path's last node."""
    for index in reversed(range(len(path) - 1)):
        node, child = path[index], path[index + 1]
        if isinstance(node, SCOPES) and (child is node.body or child in block(node, "body")):
            return index
    return 0


def _runs_in(path: Path, function: str) -> bool:
    scope = path[_scope(path)]
    name = getattr(scope, "name", "<lambda>" if isinstance(scope, ast.Lambda) else "<module>")
    # torch.compile resumes a function after a graph break under a longer name.
    return function in ("", name, *_COMPREHENSIONS) or f"resume_in_{name}_at" in function


def _statement(path: Path) -> Path:
    last = max(i for i, node in enumerate(path) if isinstance(node, (ast.stmt, ast.ExceptHandler)))
    return path[: max(last, _scope(path) + 1) + 1]


def _likely_calls(calls: list[ast.Call], callees: tuple[str, ...]) -> list[ast.Call]:
    """Narrow a line's calls down by the names of the functions that the stack goes on to."""
    for callee in callees:
        if named := [call for call in calls if last_name(call) == callee]:
            return named
    others = [call for call in calls if last_name(call) not in _BYSTANDERS]
    return [call for call in others if kind_of(last_name(call))] or others or calls


def _acting(calls: list[ast.Call]) -> ast.Call | None:
    """Of `torch.log(model(batch).mean())`, pick `model(batch)`."""
    own = [call for call in calls if not dotted(call.func).startswith("torch.")] or calls
    return next((call for call in own if dotted(call.func)), own[0] if own else None)


def dotted(expression: ast.AST) -> str:
    """Return "dist.barrier", or nothing for what is more than names and dots."""
    names = []
    while isinstance(expression, ast.Attribute):
        names.append(expression.attr)
        expression = expression.value
    return ".".join([expression.id, *reversed(names)]) if isinstance(expression, ast.Name) else ""


def block(node: ast.AST, name: str) -> list[ast.AST]:
    """Return a node's `body` or `orelse`, which in an expression is a single node."""
    found = getattr(node, name, [])
    return found if isinstance(found, list) else [found]


def paths_within(path: Path) -> Iterator[Path]:
    """Yield the way to each node inside a path's last one, leaving out other functions."""
    for child in ast.iter_child_nodes(path[-1]) if len(path) < _DEEPEST else ():
        if not isinstance(child, SCOPES):
            yield (*path, child)
            yield from paths_within((*path, child))


def calls_in(nodes: Sequence[ast.AST]) -> list[ast.Call]:
    """Return the calls in some code that could be the ones that communicate."""
    found = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call))
    return [call for call in found if last_name(call) not in _BYSTANDERS]
