"""Follows a collective's outputs through the source, to see whether a loss is made of them."""

import ast
from collections.abc import Iterable, Sequence

from commsan.model.frames import Frame
from commsan.model.python_source import ReadPython, last_name
from commsan.readers.recording.misuses.scopes import (
    DEFINITIONS,
    Scope,
    blocks_of,
    holds,
    output_of,
    scope_of,
)

# Whether a value is computed from the outputs; for a tuple or a record, by position or name.
Derived = bool | dict[object, bool]

_WITHOUT_GRADIENT = frozenset(
    {
        *("detach", "data", "item", "tolist", "numpy", "requires_grad_", "argmax", "argmin"),
        *("argsort", "indices", "long", "int", "bool", "eq", "len", "range", "size", "shape"),
        *("numel", "dim", "device", "dtype", "zeros_like", "ones_like", "empty_like", "tensor"),
    }
)
_NO_GRAD = ("no_grad", "inference_mode")


def reaches_loss(
    frames: Sequence[Frame], name: str, backward: Sequence[Frame], read: ReadPython
) -> bool:
    """`frames` are the job's at a call of torch's function `name`, and `backward` at its pass."""
    returned: Derived = False
    for depth, frame in enumerate(each for each in frames if not _is_expression(each)):
        scope = scope_of(frame, read)
        if scope is None:
            return False
        walk = _Walk([each.line for each in backward if each.file == frame.file])
        if depth:
            walk.resume(scope, name, returned)
        elif not walk.start(scope, name):
            return False
        walk.block(scope.following(), is_certain=True)
        if walk.is_reached or not walk.returned:
            return walk.is_reached
        name, returned = frame.function, walk.returned
    return False


def _is_expression(frame: Frame) -> bool:
    return frame.function.startswith("<") and frame.function != "<module>"


class _Walk:
    """One function's variables, from a call to its end. Both arms of a branch count."""

    def __init__(self, backward_lines: list[int]) -> None:
        self._backward_lines = backward_lines
        self._variables: dict[str, Derived] = {}
        self._results: dict[ast.AST, Derived] = {}
        self.returned: Derived = False
        self.is_reached = False

    def start(self, scope: Scope, name: str) -> bool:
        output = next((output_of(call, name) for call in scope.calls(name)), None)
        while isinstance(output, (ast.Call, ast.Subscript)):  # list(whole.chunk(n))
            if isinstance(output, ast.Subscript):
                output = output.value
            elif isinstance(output.func, ast.Attribute):
                output = output.func.value
            else:
                output = next(iter(output.args), None)
        if output is not None:
            self._variables[ast.unparse(output)] = True
        return output is not None

    def resume(self, scope: Scope, callee: str, returned: Derived) -> None:
        """A module or a wrapper is called by another name than that of its frame."""
        self._results = dict.fromkeys(scope.calls(callee) or scope.calls()[:1], returned)
        self._statement(scope.statement, is_certain=True)

    def block(self, statements: Iterable[ast.stmt], is_certain: bool) -> None:
        for statement in statements:
            self._statement(statement, is_certain)
            if isinstance(statement, ast.Return):
                break

    def _statement(self, node: ast.stmt, is_certain: bool) -> None:
        match node:
            case ast.Assign(targets=[ast.Subscript(value=whole, slice=at)]) if (
                self._value(whole) is True and not self._value(node.value) and _is_own(at)
            ):
                self._bind(whole, False, is_certain=True)  # its own tensor is put back
            case ast.Assign(targets=[ast.Attribute(value=leaf, attr="requires_grad")]):
                self._bind(leaf, False, is_certain=True)  # the job passes the gradient on itself
            case ast.Expr(ast.Call(ast.Attribute(leaf, "requires_grad_"))):
                self._bind(leaf, False, is_certain=True)
            case ast.Assign(targets=targets, value=value):
                derived = self._value(value)
                for target in targets:
                    self._bind(target, derived, is_certain)
            case (
                ast.AugAssign(target=target, value=ast.expr() as value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                self._bind(target, self._value(value), is_certain=False)
            case ast.Expr(ast.Call(ast.Attribute(whole, "append" | "extend" | "add_"), [value])):
                self._bind(whole, self._value(value) is True, is_certain=False)
            case ast.Return(value=ast.expr() as value):
                self.returned = self.returned or self._value(value)
            case ast.For(target=target, iter=value):
                self._bind(target, self._value(value) is True, is_certain=False)
            case ast.With(items=items) if any(last_name(i.context_expr) in _NO_GRAD for i in items):
                return
        if isinstance(node, DEFINITIONS):
            return
        for block in blocks_of(node):
            self.block(block, is_certain and isinstance(node, ast.With))
        if not blocks_of(node) and any(holds(node, line) for line in self._backward_lines):
            self.is_reached |= self._value(getattr(node, "value", None)) is True

    def _bind(self, target: ast.expr, derived: Derived, is_certain: bool) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            for at, each in enumerate(target.elts):
                self._bind(each, _part(derived, at), is_certain)
        elif isinstance(target, ast.Subscript):
            known, key = self._value(target.value), getattr(target.slice, "value", None)
            if isinstance(key, str) and known is not True:
                self._bind(target.value, {**(known or {}), key: derived is True}, is_certain)
            else:
                self._bind(target.value, derived is True, is_certain=False)
        elif derived or is_certain:
            self._variables[ast.unparse(target)] = derived

    def _value(self, node: ast.AST | None) -> Derived:
        if node is None or node in self._results:
            return node is not None and self._results[node]
        match node:
            case ast.Name(id=name):
                return self._variables.get(name, False)
            case ast.Compare() | ast.Lambda() | ast.JoinedStr():
                return False
            case ast.Attribute() | ast.Call() if last_name(node) in _WITHOUT_GRADIENT:
                return False
            case ast.Attribute(value=whole, attr=name):
                return self._variables.get(ast.unparse(node)) or _part(self._value(whole), name)
            case ast.Subscript(value=whole, slice=at):
                return _part(self._value(whole), at.value if isinstance(at, ast.Constant) else None)
            case ast.IfExp(body=one, orelse=other):
                return self._value(one) or self._value(other)
            case ast.Tuple(elts=parts):
                return self._record(enumerate(parts))
            case ast.Dict(keys=keys, values=parts):
                return self._record(zip((getattr(k, "value", k) for k in keys), parts, strict=True))
            case ast.Call(args=[], keywords=keywords) if _makes_record(node):
                return self._record((each.arg, each.value) for each in keywords)
            case ast.ListComp() | ast.GeneratorExp():
                for each in node.generators:
                    self._bind(each.target, self._value(each.iter) is True, is_certain=True)
                return self._value(node.elt) is True
            case ast.Call(args=[ast.Tuple(elts=parts), *_]):  # torch.cat((a, b))
                return any(self._value(each) is True for each in (node.func, *parts))
        return any(self._value(child) is True for child in ast.iter_child_nodes(node))

    def _record(self, parts: Iterable[tuple[object, ast.expr]]) -> Derived:
        return {key: True for key, part in parts if self._value(part) is True} or False


def _part(derived: Derived, key: object) -> bool:
    return derived.get(key, False) if isinstance(derived, dict) else derived


def _makes_record(call: ast.Call) -> bool:
    return bool(call.keywords) and (last_name(call) == "dict" or last_name(call)[:1].isupper())


def _is_own(index: ast.expr) -> bool:
    return not isinstance(index, ast.Constant)
