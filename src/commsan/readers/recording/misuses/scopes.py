"""The source around one frame of a stack: its function, its statement and its call."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from commsan.model.frames import Frame
from commsan.model.python_source import ReadPython, last_name

Function = ast.FunctionDef | ast.AsyncFunctionDef
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_OUTPUT_KEYWORDS = (
    *("tensor_list", "gather_list", "output_tensor_list", "output_tensor", "output"),
    *("tensors", "tensor"),
)


@dataclass(frozen=True)
class Scope:
    """Where a frame is in its file."""

    frame: Frame
    module: ast.Module
    function: Function | None  # None at the top of the module
    path: list[ast.stmt]  # the statements of that function that hold the line, outermost first

    @property
    def root(self) -> Function | ast.Module:
        return self.function or self.module

    @property
    def statement(self) -> ast.stmt:
        return self.path[-1]

    def calls(self, name: str = "") -> list[ast.Call]:
        """Return the calls on the frame's line, of one function if it is named, outermost first."""
        names = {name, *(each.asname for each in _imports(self.module) if each.name == name)}
        return [
            node
            for node in ast.walk(self.statement)
            if isinstance(node, ast.Call) and holds(node, self.frame.line)
            if not name or _called(node) in names
        ]

    def following(self) -> Iterator[ast.stmt]:
        """Yield the statements that come after the line, in the blocks that hold it."""
        parents: list[ast.AST] = [self.root, *self.path]
        for parent, child in reversed(list(zip(parents, self.path, strict=False))):
            for block in blocks_of(parent):
                if child in block:
                    yield from block[block.index(child) + 1 :]


def scope_of(frame: Frame, read: ReadPython) -> Scope | None:
    source = read(frame.file)
    if source is None:
        return None
    function: Function | None = None
    path: list[ast.stmt] = []
    node: ast.AST = source.tree
    while inner := [s for block in blocks_of(node) for s in block if holds(s, frame.line)]:
        if len(inner) > 1:
            return None  # statements that share a line
        node = inner[0]
        if isinstance(node, Function):
            function, path = node, []
        else:
            path.append(inner[0])
    return Scope(frame, source.tree, function, path) if path else None


def blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    clauses = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    own = [getattr(node, name, None) for name in ("body", "orelse", "finalbody")]
    return [block for block in (*own, *(c.body for c in clauses)) if isinstance(block, list)]


def holds(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def output_of(call: ast.Call, name: str) -> ast.expr | None:
    """Return the argument that a function of torch.distributed writes to."""
    at = 1 if name == "gather" else 0
    if len(call.args) > at:
        return call.args[at]
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    return next((keywords[each] for each in _OUTPUT_KEYWORDS if each in keywords), None)


@lru_cache(maxsize=32)
def _imports(module: ast.Module) -> list[ast.alias]:
    return [node for node in ast.walk(module) if isinstance(node, ast.alias)]


def _called(call: ast.Call) -> str:
    """`f().wait()` is a call of `wait`, although its function holds another call."""
    return last_name(call.func) if isinstance(call.func, (ast.Name, ast.Attribute)) else ""
