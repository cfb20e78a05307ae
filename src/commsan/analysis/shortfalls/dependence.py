"""Whether a failure, or a call that went wrong, hangs on a made-up value."""

import ast
from collections.abc import Sequence

from commsan.analysis.branches.places import Place, block
from commsan.analysis.branches.routes import Branch, branches_at
from commsan.analysis.shortfalls.choices import communicates
from commsan.analysis.shortfalls.flow import Flow
from commsan.analysis.shortfalls.sources import below_the_job
from commsan.analysis.shortfalls.spread import Spread
from commsan.analysis.shortfalls.taint import Taint
from commsan.knowledge.shortfalls import Sensitivity
from commsan.model.frames import Frame, outside_torch
from commsan.model.python_source import exits

_TWO_BUFFERS = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")


def failed_by(spread: Spread, frames: Sequence[Frame], sensitivity: Sensitivity) -> Frame | None:
    """Return the line that gave a failing statement a made-up value, or led to it by one."""
    steps = list(spread.along(frames))
    if sensitivity == "values" and _has_read_there(spread, frames, bool(steps and steps[-1])):
        return (*frames[:1], *outside_torch(frames))[-1]
    if not steps or not steps[-1]:
        return None
    place, flow = steps[-1]
    if _uses(place, flow, sensitivity):
        return place.frame
    if found := _made_up_arm(place, flow):
        return found
    statement = _statement(place)
    if not (isinstance(statement, ast.Raise) or exits(statement)):
        return None
    # A bare `raise` or exit stands for the nearest condition before it, also in a caller.
    for place, flow in filter(None, reversed(steps)):
        branches = [each for each in branches_at(place) if each.kind in ("arm", "guard")]
        arms = [each for each in branches if each.kind == "arm"]
        if branches:
            nearest = (arms or branches)[-1:]
            return _first_made_up(nearest + _guards_within(arms, branches)[-1:], flow)
    return None


def passes_sizes(spread: Spread, frames: Sequence[Frame]) -> Frame | None:
    """Return a stack's last line outside torch, if it gives a call made-up sizes."""
    last = filter(None, list(spread.along(frames))[-1:])
    return next((place.frame for place, flow in last if _uses(place, flow, "sizes")), None)


def reached_by(spread: Spread, frames: Sequence[Frame]) -> Frame | None:
    """Return a made-up choice in whose arm a stack is, in any of its functions."""
    found = (_made_up_arm(*step) for step in spread.along(frames) if step)
    return next(filter(None, found), None)


def taints_at(spread: Spread, frame: Frame) -> tuple[Taint, bool]:
    """Return what a line's statement uses, and whether that picks a call's peer or splits."""
    for place, flow in filter(None, spread.along([frame])):
        nodes = _expressions(place)
        calls = (node for node in nodes if isinstance(node, ast.Call))
        return flow.taint_of(nodes), any(flow.taint_of(_settings(call)) for call in calls)
    return Taint(0), False


def _has_read_there(spread: Spread, frames: Sequence[Frame], has_source: bool) -> bool:
    """An operator refused the value, or torch checked it, as assert_close does."""
    inner = below_the_job(frames)
    for read in spread.reads:
        if _lines(outside_torch(read.frames)[-1:]) != _lines(outside_torch(frames)[-1:]):
            continue
        theirs = below_the_job(read.frames)
        if not inner and not theirs and (read.raised or not has_source):
            return True
        if _functions(inner) & _functions(theirs) and (read.raised or _is_a_check(inner[0])):
            return True
    return False


def _is_a_check(frame: Frame) -> bool:
    return "/torch/testing/" in frame.file or frame.file.endswith(
        ("/clip_grad.py", "/distributions/distribution.py", "/torch/__init__.py")
    )


def _lines(frames: Sequence[Frame]) -> list[tuple[str, int]]:
    return [(frame.file, frame.line) for frame in frames]


def _functions(frames: Sequence[Frame]) -> set[tuple[str, str]]:
    return {(frame.file, frame.function) for frame in frames}


def _uses(place: Place, flow: Flow, sensitivity: Sensitivity) -> bool:
    statement, nodes = _statement(place), _expressions(place)
    if isinstance(statement, ast.Raise) or exits(statement):
        # A message that quotes the loss is not raised because of it, but a status may be.
        statuses = (each for node in nodes if isinstance(node, ast.Call) for each in node.args)
        return exits(statement) and Taint.VALUE in flow.taint_of(statuses)
    if sensitivity == "sizes":
        settings = [each for n in nodes if isinstance(n, ast.Call) for each in _settings(n)]
        return Taint.SHAPE in flow.taint_of(nodes) or bool(flow.taint_of(settings))
    return sensitivity == "values" and bool(flow.taint_of(nodes) & (Taint.VALUE | Taint.SHAPE))


def _settings(call: ast.Call) -> list[ast.expr]:
    """Return a communication call's arguments other than its buffers."""
    if not (kind := communicates(call)):
        return []
    named = (each for each in call.keywords if each.arg and each.arg.endswith(("src", "dst", "s")))
    return [*call.args[1 + (kind in _TWO_BUFFERS) :], *(each.value for each in named)]


def _statement(place: Place) -> ast.AST:
    return next((n for n in reversed(place.path[1:]) if isinstance(n, ast.stmt)), place.path[0])


def _expressions(place: Place) -> list[ast.AST]:
    """Return those of a place's statement, without the blocks under it or an assert's message."""
    statement = _statement(place)
    children = block(statement, "test") or list(ast.iter_child_nodes(statement))
    own = (child for child in children if isinstance(child, (ast.expr, ast.withitem)))
    return [node for child in own for node in ast.walk(child)]


def _made_up_arm(place: Place, flow: Flow) -> Frame | None:
    return _first_made_up([each for each in branches_at(place) if each.kind == "arm"][::-1], flow)


def _guards_within(arms: list[Branch], branches: list[Branch]) -> list[Branch]:
    start = arms[-1].line if arms else 0
    return [each for each in branches if each.kind == "guard" and each.line > start]


def _first_made_up(branches: list[Branch], flow: Flow) -> Frame | None:
    made_up = (each for each in branches if each.node in flow.branches)
    return next((each.place.frame_at(each.line) for each in made_up), None)
