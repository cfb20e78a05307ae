"""Finds the expressions that got a made-up value. A recording has only their line."""

import ast
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from commsan.analysis.branches.places import Place, dotted, paths_within
from commsan.analysis.shortfalls.taint import Known, Taint
from commsan.model.frames import FRAMEWORK, Frame, owner
from commsan.model.python_source import last_name

_READS = re.compile(
    r"(.*\.)?(item|tolist|numpy|equal|allclose|is_nonzero|get_scale)"
    r"|float|int|bool|any|all|(math|np|numpy)\..+"
)
_COUNTS = re.compile(r"nonzero|argwhere|masked_select|unique\w*|repeat_interleave|bincount")
_COMPARES = ("max", "min", "sorted", "round")
# The parts of torch that hand the value to their caller. The rest only use it for themselves.
_HANDS_IT_ON = re.compile(
    r"/torch/(_tensor|_ops|_compile|_jit_internal|functional|overrides|utils/_device)\.py "
    r"(?!__repr__|__format__)|/distributed/(tensor/|_functional_collectives)| get_scale$"
)
_DECIDES_A_STEP = re.compile(r"grad_scaler\.py (step|_maybe_opt_step|<genexpr>)$")


def below_the_job(frames: Sequence[Frame]) -> list[Frame]:
    """Return a stack's innermost frames, up to the first of the job's or its frameworks'."""
    return list(takewhile(lambda frame: owner(frame.file) > FRAMEWORK, frames))


def reaches_the_job(frames: Sequence[Frame]) -> bool:
    entry = below_the_job(frames)[-1:]
    return all(_HANDS_IT_ON.search(f"{frame.file} {frame.function}") for frame in entry)


def decides_a_step(frames: Sequence[Frame]) -> bool:
    """GradScaler skips the optimizer's step on an overflow, and with it any calls inside."""
    return any(_DECIDES_A_STEP.search(f"{f.file} {f.function}") for f in below_the_job(frames))


def sources_at(place: Place) -> dict[ast.AST, Known]:
    """Return the likeliest readers on a line: the explicit ones, or else the implicit ones."""
    line = place.frame.line
    nodes = [path[-1] for path in paths_within(place.path[:1]) if covers(path[-1], line)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    explicit: dict[ast.AST, Known] = {
        **{call: Taint.SHAPE for call in calls if _COUNTS.fullmatch(last_name(call))},
        **{call: Taint.VALUE for call in calls if _is_read(call)},
    }
    converted = [each for node in nodes for each in _converted_by(node)]
    implicit = [part for each in converted for part in _operands(each) if covers(part, line)]
    # The line of `if (` stands for the last part of the test below it.
    opened = (node for node in nodes if getattr(node, "lineno", 0) == line)
    implicit = implicit or [_operands(each)[-1] for node in opened for each in _converted_by(node)]
    if explicit or implicit:
        return explicit or dict.fromkeys(implicit, Taint.VALUE)
    # What is left is a mask, or a tensor given as a size.
    subscripts = [node for node in nodes if isinstance(node, ast.Subscript)]
    is_formatted = any(isinstance(getattr(node, "op", None), ast.Mod) for node in nodes)
    return dict.fromkeys(() if is_formatted else subscripts or calls, Taint.SHAPE)


def covers(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", 0) or 0)


def _is_read(call: ast.Call) -> bool:
    is_method = isinstance(call.func, ast.Attribute)
    return bool(_READS.fullmatch(dotted(call.func) or "." * is_method + last_name(call)))


def _operands(test: ast.expr) -> list[ast.expr]:
    if isinstance(test, ast.BoolOp):
        return [part for each in test.values for part in _operands(each)]
    return [test]


def _converted_by(node: ast.AST) -> Iterator[ast.expr]:
    """Yield what Python itself turns into a truth value or a number."""
    match node:
        case ast.If(test) | ast.While(test) | ast.IfExp(test) | ast.Assert(test):
            yield test
        case ast.BoolOp(_, [*tests, _]):
            yield from tests
        case ast.UnaryOp(ast.Not()):
            yield node
        case ast.Call(ast.Name("range"), bounds):
            yield from bounds
        case ast.Call(ast.Name(name)) if name in _COMPARES:
            yield node
        case _:
            yield from (test for each in getattr(node, "generators", ()) for test in each.ifs)
