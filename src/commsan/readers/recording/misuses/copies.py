"""Whether an output that little else holds is a copy of the job's data, which it never reads."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from commsan.model.frames import USER, Frame, owner
from commsan.model.python_source import ReadPython, last_name
from commsan.readers.recording.misuses.scopes import DEFINITIONS, Scope, output_of, scope_of

_REDUCING = ("sum", "mean", "max", "min", "norm")
_COPYING = frozenset(
    {
        *("contiguous", "clone", "to", "type", "type_as", "cuda", "cpu", "pin_memory"),
        *("float", "double", "half", "bfloat16", "long", "int", "short", "byte", "bool"),
        *("reshape", "flatten", "ravel", "repeat", "index_select", "masked_select", "abs", "neg"),
        *(*_REDUCING, "div", "mul", "add", "sub", "pow", "square"),
    }
)
_VIEWING = frozenset(
    {"detach", "view", "view_as", "t", "transpose", "permute", "squeeze", "unsqueeze", "item"}
)
_FROM_VALUES = re.compile(r"(as_)?tensor|\w*Tensor|cat|concat|stack")
# Calls for which no result is needed, and values from which a dummy is made.
_REHEARSAL = re.compile(r"warm|bench|barrier|dummy", re.IGNORECASE)
_NOT_DATA = re.compile(r"rank|world|size|device|dtype|shape|numel|^.?$", re.IGNORECASE)
_READS_HANDLE = ("get_future", "result")


class Copy(NamedTuple):
    """An expression whose value only a collective gets."""

    file: str
    line: int
    function: str
    expression: str
    original: str  # the job's data, where the expression holds one variable


def discarded_copy(
    frames: Sequence[Frame], name: str, holders: int, read: ReadPython
) -> Copy | None:
    """`frames` are the job's, and `name` is torch's function. `holders` are the output's others."""
    is_users = any(owner(frame.file) == USER for frame in frames[:2])
    scope = scope_of(frames[0], read) if is_users else None
    calls = scope.calls(name) if scope else []
    if scope is None or len(calls) != 1 or _result_is_in_handle(scope, calls[0]):
        return None
    if any(_REHEARSAL.search(frame.function) for frame in frames[:2]):
        return None
    if name == "batch_isend_irecv":
        return None if holders else _of_batch(frames, scope)
    output = output_of(calls[0], name)
    if name == "reduce" and output and last_name(output) == "clone":
        return None  # reduce may overwrite any rank's input, and this is how a job keeps its own
    if not isinstance(output, ast.Name):
        # The other holder may be the tensor's own variable, unless it is sure to be new.
        is_new = isinstance(output, ast.BinOp) or (output and last_name(output) == "clone")
        return _copy(frames, output) if is_new or not holders else None
    if _has_other_use(scope, calls[0], output.id):
        return None
    if bindings := _bindings(scope, output.id):
        copy = _of_variable(frames, scope, bindings[-1])
        is_list = isinstance(getattr(bindings[-1], "value", None), (ast.List, ast.ListComp))
        return None if holders and is_list else copy
    passed = _passed_for(scope, output.id, frames[1:], read)
    return (
        None
        if holders and isinstance(passed, (ast.List, ast.ListComp))
        else _copy(frames[1:], passed)
    )


def _copy(frames: Sequence[Frame], value: ast.expr | None) -> Copy | None:
    if value is None or not frames or owner(frames[0].file) != USER or not _copies(value):
        return None
    original = _original(value)
    if original is None or _REHEARSAL.search(ast.unparse(original)):
        return None
    is_one = not isinstance(original, (ast.List, ast.ListComp, ast.Tuple))
    place = frames[0].file, value.lineno, frames[0].function
    return Copy(*place, ast.unparse(value), ast.unparse(original) * is_one)


def _copies(value: ast.expr) -> bool:
    match value:
        case ast.BinOp() | ast.UnaryOp() | ast.Subscript():
            return True  # a view would have shared its memory
        case ast.List(elts=[first, *_]) | ast.ListComp(elt=first):
            return _copies(first)
        case ast.Attribute(value=inner, attr="data" | "T"):
            return _copies(inner)
        case ast.Call(func=ast.Attribute(value=inner, attr=method)):
            is_copying = method in _COPYING or bool(_FROM_VALUES.fullmatch(method))
            return is_copying or (method in _VIEWING and _copies(inner))
    return False


def _original(value: ast.expr) -> ast.expr | None:
    """Return the data that an expression is computed from. A new tensor of zeros has none."""
    match value:
        case ast.Name():
            return value
        case ast.Attribute(value=inner):
            found = _original(inner)
            return value if found is inner else found
        case ast.Subscript(value=inner) | ast.UnaryOp(operand=inner):
            return _original(inner)
        case ast.BinOp(left=left, right=right):
            return _original(right if isinstance(left, ast.Constant) else left)
        case ast.List(elts=[first, *_]) | ast.Tuple(elts=[first, *_]) | ast.ListComp(elt=first):
            return _original(first) and value
        case ast.Call(func=ast.Attribute(value=inner, attr=method), args=arguments):
            if last_name(inner) in ("torch", "cuda") and not isinstance(inner, ast.Call):
                return _of_function(method, arguments)
            return _original(inner) if method in _COPYING | _VIEWING else None
    return None


def _of_function(name: str, arguments: list[ast.expr]) -> ast.expr | None:
    if not arguments or not (name in _COPYING or _FROM_VALUES.fullmatch(name)):
        return None
    values = arguments[0]
    if isinstance(values, ast.List) and len(values.elts) == 1:
        values = values.elts[0]
    elif name.endswith("Tensor") and not isinstance(values, ast.List):
        return None  # that is a size
    original = _original(values)
    is_dummy = (
        name.lower().endswith("tensor") and original and _NOT_DATA.search(ast.unparse(original))
    )
    return None if is_dummy else original


def _of_variable(frames: Sequence[Frame], scope: Scope, binding: ast.stmt) -> Copy | None:
    """An unread variable misleads only where the job goes on to use what it was copied from."""
    if not isinstance(binding, ast.Assign) or [type(t) for t in binding.targets] != [ast.Name]:
        return None
    if any(last_name(node) in _REDUCING for node in ast.walk(binding.value)):
        return None  # nobody takes a statistic for the tensor itself
    original = _original(binding.value)
    used = {node.id for node in _names(original)} if original else set()
    is_used = not used.isdisjoint(_parameters(scope)) or any(
        node.id in used for statement in scope.following() for node in _names(statement)
    )
    is_shared = isinstance(original, (ast.Attribute, ast.List, ast.ListComp))
    return _copy(frames, binding.value) if is_used or is_shared else None


def _of_batch(frames: Sequence[Frame], scope: Scope) -> Copy | None:
    """Nothing tells which of a batch's receives it was, so all of them must be alike."""
    nodes = list(ast.walk(scope.root))
    if any(isinstance(node, ast.Attribute) and node.attr == "tensor" for node in nodes):
        return None
    copies = [
        _copy(frames, node.args[1] if len(node.args) > 1 else None)
        for node in nodes
        if isinstance(node, ast.Call) and last_name(node) == "P2POp"
        if not node.args or last_name(node.args[0]) != "isend"
    ]
    return copies[0] if copies and all(copies) else None


def _result_is_in_handle(scope: Scope, call: ast.Call) -> bool:
    statement = scope.statement
    if isinstance(statement, ast.Expr) and statement.value is call:
        return False
    is_async = len(call.args) > 3 or "irecv" in last_name(call)
    if not is_async and all(keyword.arg not in ("async_op", None) for keyword in call.keywords):
        return False
    nearby, anywhere = ({last_name(n) for n in ast.walk(r)} for r in (scope.root, scope.module))
    if "wait" in nearby:
        return not nearby.isdisjoint(_READS_HANDLE)
    return isinstance(statement, ast.Return) or not anywhere.isdisjoint(_READS_HANDLE)


def _names(node: ast.AST) -> Iterator[ast.Name]:
    return (each for each in ast.walk(node) if isinstance(each, ast.Name))


def _parameters(scope: Scope) -> list[str]:
    arguments = scope.function.args if scope.function else None
    return [each.arg for each in (*arguments.posonlyargs, *arguments.args)] if arguments else []


def _bindings(scope: Scope, name: str) -> list[ast.stmt]:
    """Return the statements before the call that may have given a variable its value, in order."""
    stores = [
        node
        for node in ast.walk(scope.root)
        if isinstance(node, ast.stmt) and not isinstance(node, ast.AugAssign)
        if node.lineno <= scope.statement.lineno
        for child in ast.iter_child_nodes(node)
        if not isinstance(child, ast.stmt)
        if any(each.id == name and isinstance(each.ctx, ast.Store) for each in _names(child))
    ]
    return sorted(stores, key=lambda node: node.lineno)


def _has_other_use(scope: Scope, call: ast.Call, name: str) -> bool:
    """Tell whether a variable serves for more than this call, once it has its present value."""
    bindings = _bindings(scope, name)[-1:]
    bound_at = bindings[0].lineno if bindings else 0
    bound_until = (bindings[0].end_lineno or 0) if bindings else call.lineno - 1
    loops = [each.lineno for each in scope.path if isinstance(each, (ast.For, ast.While))]
    is_kept = bool(loops) and bound_at < loops[-1]  # from one round to the next
    harmless = set(_names(call))
    for node in ast.walk(scope.root):
        match node:
            case ast.Global(names=names) | ast.Nonlocal(names=names) if name in names:
                return True
            case ast.Name(id="locals" | "vars" | "eval"):
                return True
            case ast.Expr(ast.Call(ast.Attribute(ast.Name() as own, method))) if method[-1] == "_":
                harmless.add(own)
            case ast.Name(id=found, ctx=ast.Load()) if found == name and node not in harmless:
                is_in_loop = bool(loops) and node.lineno >= loops[0]
                is_next_round = is_in_loop and (is_kept or node.lineno <= bound_at)
                if node.lineno > bound_until or is_next_round:
                    return True
            case _ if isinstance(node, (*DEFINITIONS, ast.Lambda)) and node is not scope.root:
                if any(each.id == name for each in _names(node)):
                    return True
    return False


def _passed_for(
    scope: Scope, name: str, callers: Sequence[Frame], read: ReadPython
) -> ast.expr | None:
    """Return what the caller of a helper function passed for one of its parameters."""
    parameters = [each for each in _parameters(scope) if each not in ("self", "cls")]
    caller = scope_of(callers[0], read) if callers and name in parameters else None
    calls = caller.calls(scope.frame.function) if caller else []
    if len(calls) != 1 or any(isinstance(each, ast.Starred) for each in calls[0].args):
        return None
    passed: dict[str | None, ast.expr] = dict(zip(parameters, calls[0].args, strict=False))
    return (passed | {keyword.arg: keyword.value for keyword in calls[0].keywords}).get(name)
