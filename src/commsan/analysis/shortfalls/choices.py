"""The lines at which a made-up value chose the job's way, and the calls that depend on them."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from commsan.analysis.branches.places import FUNCTIONS, Path, block, dotted, paths_within
from commsan.analysis.branches.routes import route_of
from commsan.analysis.shortfalls.sources import decides_a_step, reaches_the_job
from commsan.analysis.shortfalls.spread import Spread
from commsan.model.collectives import kind_of
from commsan.model.frames import Frame, outside_torch, user_frames
from commsan.model.ops import Op
from commsan.model.python_source import last_name, quoted

# Tensors, functools and sockets have methods of the shorter names too.
_IS_PLAINLY_A_CALL = re.compile(
    r"(.*\.)?(all_?(reduce|gather|to_?all)\w*|reduce_scatter\w*|barrier|i(send|recv)"
    r"|batch_isend_irecv|broadcast(_object_list)?)|(.*\.)?(dist|distributed|comm|c10d|accelerator)\..+"
)
_MAY_COMMUNICATE = {"backward": "a backward pass"}
_SCALER = "GradScaler steps or skips by it"
_NO_SOURCE = "its source is not at hand, so it may not branch"
_CALLS_DEEP = 2
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


class Choice(NamedTuple):
    frame: Frame
    call: str = ""  # one that is made or left out by it
    remark: str = ""
    head: int = 0  # the first line of its statement or expression


def choices_in(spread: Spread, ops: Sequence[Op]) -> Iterator[Choice]:
    """`ops` are some of the job's calls, which may be made too deep for the source to show."""
    passed = {
        branch.node: op.kind
        for op in {op.frames: op for op in ops}.values()
        for branch in route_of(spread.read_python, op.frames).branches
    }
    for scope, place in spread.places.items():
        flow = spread.flow(scope)
        branches = flow.branches
        function = getattr(scope, "name", place.frame.function)
        for path in paths_within((scope,)) if branches else ():
            if test := branches.get(path[-1]):
                tainted = [node for node in ast.walk(test) if node in flow.taints]
                line = getattr((test, *tainted)[-1], "lineno", 0)  # of a test on several lines
                frame = Frame(place.frame.file, line, function, quoted(place.source.line(line)))
                call = _first_call(_decided_by(path), place.source.tree, _CALLS_DEEP)
                head = getattr(path[-1], "lineno", line)
                yield Choice(frame, call or passed.get(path[-1], ""), head=head)
    for read in spread.reads:
        if read.raised or not outside_torch(read.frames):
            continue
        if decides_a_step(read.frames):
            yield Choice(user_frames(read.frames)[0], remark=_SCALER)
        elif reaches_the_job(read.frames) and not spread.places_of(read.frames)[-1]:
            yield Choice(outside_torch(read.frames)[-1], remark=_NO_SOURCE)


def communicates(call: ast.Call) -> str | None:
    """Return the kind of operation that a call in the source evidently is."""
    is_plain = _IS_PLAINLY_A_CALL.fullmatch(dotted(call.func))
    return kind_of(last_name(call)) if is_plain else None


def _decided_by(path: Path) -> Iterator[ast.AST]:
    """Yield a choice, and the statements that a jump inside it would skip."""
    choice = path[-1]
    yield from (
        child for child in ast.iter_child_nodes(choice) if child not in block(choice, "test")
    )
    kinds = {type(each[-1]) for each in paths_within((choice,))}
    loops = [node for node in path[:-1] if isinstance(node, _LOOPS)]
    line = getattr(choice, "end_lineno", 0)
    if ast.Return in kinds:
        yield from loops[:1]
        yield from _after(line, path[0])
    elif loops and not isinstance(choice, _LOOPS):
        yield from loops[-1].body if ast.Break in kinds else ()
        yield from _after(line, loops[-1]) if ast.Continue in kinds else ()


def _after(line: int, outer: ast.AST) -> Iterator[ast.AST]:
    nodes = (path[-1] for path in paths_within((outer,)))
    return (node for node in nodes if isinstance(node, ast.Call) and node.lineno > line)


def _first_call(nodes: Iterable[ast.AST], module: ast.AST, depth: int) -> str:
    calls = [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)]
    if kind := next(filter(None, map(communicates, calls)), ""):
        return kind
    names = {dotted(call.func).removeprefix("self.") for call in calls} if depth else ()
    callees = [n for n in ast.walk(module) if isinstance(n, FUNCTIONS) and n.name in names]
    if callees and (kind := _first_call(callees, module, depth - 1)):
        return kind
    return next(filter(None, (_MAY_COMMUNICATE.get(last_name(call)) for call in calls)), "")
