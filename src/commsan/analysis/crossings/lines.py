"""Tells calls from crossed lines from those that ranks make from different lines on purpose.

Only the source can: the two arms of an `if` look just like two statements run in another order.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from commsan.analysis.branches.routes import Branch, Route, first_difference, route_of
from commsan.analysis.crossings.pairs import Crossing, Pair
from commsan.model.digest import signature_hash
from commsan.model.frames import TORCH, Frame, owner, path_of
from commsan.model.ops import ROOTED, Op
from commsan.model.python_source import ReadPython

_NEARBY = 16  # calls before and after
_CASES_JUDGED = 256
_PLAIN_CALLS = ("/c10d_logger.py", "/distributed_c10d.py", "/_functional_collectives.py")
# Names that tell a rank's part in an exchange, and not what is exchanged.
_ROLE = re.compile(
    r".*(zero|dummy|empty|placeholder|padding|send|recv|barrier).*"
    r"|mine|own|others?|theirs|peer|local|remote|buf(fer)?|te?mp|src|dst",
    re.IGNORECASE,
)
_CARRIES_NOTHING = re.compile("barrier|wait_for|dummy", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class _Line:
    """A stack from which calls are made."""

    read: ReadPython
    frames: tuple[Frame, ...]

    @cached_property
    def path(self) -> tuple[tuple[str, int], ...]:
        return path_of(self.frames)

    @cached_property
    def route(self) -> Route:
        return route_of(self.read, self.frames)

    @cached_property
    def words(self) -> frozenset[str]:
        """The names in the calls that lead to it, which say what it carries."""
        calls = (place.call for place in self.route.places if place and place.call)
        functions = (
            each.function for each in self.route.frames if not _ROLE.fullmatch(each.function)
        )
        return frozenset((*functions, *(word for call in calls for word in words_in(call))))

    def fork(self, other: "_Line") -> int:
        return first_difference(self.path, other.path)

    def function_at(self, depth: int) -> ast.AST | None:
        return next((each.path[0] for each in self.route.places[depth : depth + 1] if each), None)

    def may_repeat_unseen(self, fork: int) -> bool:
        """Tell whether a loop that is no statement may be on the way, as in torch's own Join."""
        in_torch = (frame.file for frame in self.frames if owner(frame.file) == TORCH)
        return not all(file.endswith(_PLAIN_CALLS) for file in in_torch) or any(
            place is None or any(hasattr(node, "generators") for node in place.path)
            for place in self.route.places[fork:]
        )

    def excludes(self, other: "_Line") -> bool:
        return any(map(other.route.opposite, self.route.branches))


_Lines = tuple[_Line, _Line]


def crossed_lines(read: ReadPython, pairs: Sequence[Pair]) -> Iterator[Crossing]:
    known: dict[tuple[Frame, ...], _Line] = {}

    def line_of(op: Op) -> _Line:
        return known.get(op.frames) or known.setdefault(op.frames, _Line(read, op.frames))

    pairs = [(one, other) for one, other in pairs if not (one.identity and other.identity)]
    lines = [(line_of(one), line_of(other)) for one, other in pairs]
    judged: set[object] = set()
    for at, (mine, theirs) in enumerate(lines):
        if mine.path == theirs.path or not (mine.path and theirs.path):
            continue
        near = slice(max(at - _NEARBY, 0), at + _NEARBY + 1)
        case = mine, theirs, frozenset(lines[near])
        if case in judged or len(judged) >= _CASES_JUDGED:
            continue
        judged.add(case)
        usual = signature_hash(pairs[at][0])
        if signature_hash(pairs[at][1]) != usual or _carry_nothing(mine, theirs):
            continue
        nearby = dict(zip(lines[near], pairs[near], strict=True))
        alike = [each for each, (op, _) in nearby.items() if signature_hash(op) == usual]
        if _is_ahead(mine, theirs, lines[near]):
            yield Crossing("shift", pairs[_start_of_run(lines, at)])
        elif _are_swapped(mine, theirs, alike, pairs[at][0].kind):
            yield Crossing("order", pairs[at])


def words_in(code: ast.AST) -> set[str]:
    """Return the names and the strings in some code, but for those of a rank's role."""
    parts = ("id", "attr", "value")
    found = (getattr(node, part, None) for node in ast.walk(code) for part in parts)
    return {word for word in found if isinstance(word, str) and not _ROLE.fullmatch(word)}


def _carry_nothing(*lines: _Line) -> bool:
    """Jobs build barriers from all_reduce, and make dummy calls so as to keep in step."""
    fork = lines[0].fork(lines[1])
    frames = (frame for line in lines for frame in line.route.frames[fork:])
    return any(_CARRIES_NOTHING.search(frame.function) for frame in frames)


def _start_of_run(lines: Sequence[_Lines], at: int) -> int:
    """Go back over the calls that came from different lines, and not from the arms of an `if`."""
    for before in reversed(range(max(at - _NEARBY, 0), at)):
        mine, theirs = lines[before]
        if mine.path == theirs.path or mine.excludes(theirs):
            break
        at = before
    return at


def _is_ahead(mine: _Line, theirs: _Line, nearby: Sequence[_Lines]) -> bool:
    """Tell whether one rank is at a line that the other is bound to run too, and does run."""
    fork = mine.fork(theirs)
    function = mine.function_at(fork)
    if function is None or function is not theirs.function_at(fork) or mine.excludes(theirs):
        return False
    if mine.may_repeat_unseen(fork) or theirs.may_repeat_unseen(fork):
        return False
    ours, others = _conditions(mine, theirs, fork), _conditions(theirs, mine, fork)
    # A loop may make up for the calls that another did not make, also one that only repeats show.
    if any(branch.kind == "loop" for branch in (*ours, *others)):
        return False
    ones, seconds = zip(*nearby, strict=True)
    repeated = {a for calls in (ones, seconds) for a, b in pairwise(calls) if a is b}
    return any(
        not conditions and other not in repeated and any(each.path == line.path for each in calls)
        for line, conditions, other, calls in (
            (mine, ours, theirs, seconds),
            (theirs, others, mine, ones),
        )
    )


def _conditions(line: _Line, other: _Line, fork: int) -> list[Branch]:
    """Return what decides whether a line is run, or how often, when the other one is."""
    return [
        branch
        for branch, depth in line.route.branches.items()
        if depth > fork or (depth == fork and branch.key not in other.route.keys)
        if branch.kind == "loop" or branch.subject != "settings"
    ]


def _are_swapped(mine: _Line, theirs: _Line, alike: Sequence[_Lines], kind: str) -> bool:
    """Tell whether each rank names here what the other names in a neighbouring call."""
    only_mine, only_theirs = mine.words - theirs.words, theirs.words - mine.words
    gets_mine = [(a, b) for a, b in alike if only_mine & (b.words - a.words)]
    gets_theirs = [(a, b) for a, b in alike if only_theirs & (a.words - b.words)]
    if not gets_mine or not gets_theirs:
        return False
    shared = mine.words & theirs.words
    if any(shared - a.words - b.words for a, b in (*gets_mine, *gets_theirs)):
        return False  # both name something that only this call carries
    # Ranks that take turns in the arms of an `if` also come from each other's lines.
    takes_turns = any(b.path == mine.path or theirs.excludes(b) for _, b in gets_mine) or any(
        a.path == theirs.path or mine.excludes(a) for a, _ in gets_theirs
    )
    return not takes_turns or (kind not in ROOTED and _are_items_of_a_loop(mine, theirs))


def _are_items_of_a_loop(mine: _Line, theirs: _Line) -> bool:
    """Tell whether one line calls both functions, as in `for metric in metrics: metric()`."""
    fork = mine.fork(theirs)
    caller = mine.route.places[fork - 1] if fork else None
    callees = {mine.function_at(fork), theirs.function_at(fork)}
    if caller is None or caller.call is None or len(callees - {None}) < 2:
        return False
    loops = (node for node in caller.path if isinstance(node, ast.For))
    generators = (each for node in caller.path for each in getattr(node, "generators", ()))
    items = {
        word
        for loop in (*loops, *generators)
        if "range" not in words_in(loop.iter)
        for word in words_in(loop.target)
    }
    return not items.isdisjoint(words_in(caller.call.func))
