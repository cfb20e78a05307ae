"""Whether a job would catch an error from the call that it waits in, read off its source."""

import ast
import builtins
import linecache
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from commsan.model.frames import FRAMEWORK, Frame, owner
from commsan.model.python_source import exits, last_name
from commsan.model.recording import Handler
from commsan.readers.python_source import parse_python

_ORDER: tuple[Handler, ...] = ("none", "possible", "present")
# These catch an exception only to report that a test has failed.
_TEST_RUNNERS = re.compile(r"/(_pytest|pluggy|xdist|execnet|commsan/testing)/")
# These hand an exception to code that is not on the stack.
_PASSES_IT_ON = re.compile(r"/(asyncio|concurrent/futures)/")
_SWALLOWING = re.compile(r"suppress|raises|catch|ignore|retry|attempt", re.IGNORECASE)
_HARMLESS = frozenset(
    {
        *("no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast", "no_sync"),
        *("join", "Join", "stream", "device", "record_function", "profile", "loss_parallel"),
        *("open", "nullcontext", "TemporaryDirectory", "_coalescing_manager"),
    }
)


def handler_of(frames: Sequence[Frame]) -> Handler:
    """`frames` is a whole stack, innermost first."""
    found: list[Handler] = ["none"]
    for callee, frame in zip((None, *frames), frames, strict=False):
        if _PASSES_IT_ON.search(frame.file) or frame.function.startswith("assertRaises"):
            found.append("present")
        elif frame.file in ("<string>", "<stdin>"):
            is_spawn = callee is not None and callee.function == "spawn_main"
            found.append("none" if is_spawn else "possible")
        elif owner(frame.file) <= FRAMEWORK and not _TEST_RUNNERS.search(frame.file):
            found.append(_around(frame.file, frame.line))
    return max(found, key=_ORDER.index)


@lru_cache(maxsize=4096)
def _around(file: str, line: int) -> Handler:
    tree = _parse(file)
    if tree is None:
        return "possible"
    found: list[Handler] = ["none"]
    for node in _enclosing(tree, line):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) and _holds(node.body, line):
            found = ["none"]  # what surrounds a definition is not running when it is called
        elif isinstance(node, (ast.With, ast.AsyncWith)) and _holds(node.body, line):
            found += [_of_context(item.context_expr) for item in node.items]
        elif isinstance(node, (ast.Try, getattr(ast, "TryStar", ast.Try))):
            found += _of_try(node, line)  # type: ignore[arg-type]
    return max(found, key=_ORDER.index)


@lru_cache(maxsize=16)
def _parse(file: str) -> ast.Module | None:
    return parse_python("".join(linecache.getlines(file)))


def _enclosing(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """Yield the statements that hold a line, outermost first."""
    for child in ast.iter_child_nodes(node):
        is_block = isinstance(child, (ast.stmt, ast.ExceptHandler)) and _holds([child], line)
        if is_block or isinstance(child, ast.match_case):
            yield child
            yield from _enclosing(child, line)


def _holds(block: Sequence[ast.stmt | ast.ExceptHandler], line: int) -> bool:
    return bool(block) and block[0].lineno <= line <= (block[-1].end_lineno or 0)


def _of_context(manager: ast.expr) -> Handler:
    name = last_name(manager)
    return "none" if name in _HARMLESS else "present" if _SWALLOWING.search(name) else "possible"


def _of_try(node: ast.Try, line: int) -> Iterator[Handler]:
    if _jumps_out(node.finalbody) and not _holds(node.finalbody, line):
        yield "present"
    for handler in node.handlers if _holds(node.body, line) else ():
        kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
        for kind in kinds:
            catches_it = _of_class(last_name(kind)) if kind else "present"
            yield min(catches_it, _of_outcome(handler), key=_ORDER.index)


def _of_class(name: str) -> Handler:
    """Every error of torch.distributed is a RuntimeError."""
    builtin = getattr(builtins, name, None)
    if isinstance(builtin, type):
        return "present" if issubclass(RuntimeError, builtin) else "none"
    return "present" if name.startswith("Dist") else "possible"


def _of_outcome(handler: ast.ExceptHandler) -> Handler:
    """Return whether the job goes on from a handler that has caught the error."""
    last = handler.body[-1]
    value = last.exc if isinstance(last, ast.Raise) else getattr(last, "value", None)
    if _jumps_out(handler.body):
        return "present"
    if exits(last):
        statuses = getattr(value, "args", ())
        has_failed = any(isinstance(each, ast.Constant) and each.value for each in statuses)
        return "none" if has_failed else "present"
    if not isinstance(last, ast.Raise):
        return "present"
    # An error of another class may be one that a caller is waiting for.
    return "none" if value is None or last_name(value) == handler.name else "possible"


def _jumps_out(block: Sequence[ast.stmt]) -> bool:
    jumps = (ast.Return, ast.Break, ast.Continue)
    return any(isinstance(node, jumps) for statement in block for node in ast.walk(statement))
