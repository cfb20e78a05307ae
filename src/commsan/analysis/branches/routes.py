"""The branches that a stack has passed: each statement at which another rank could turn off."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Literal

from commsan.analysis.branches.conditions import RANK_ONLY_DECORATOR, Condition, Subject
from commsan.analysis.branches.places import (
    FUNCTIONS,
    Path,
    Place,
    block,
    paths_within,
    places_of,
)
from commsan.model.frames import Frame, outside_torch
from commsan.model.python_source import ReadPython, exits, last_name

BranchKind = Literal[
    "arm",  # the stack is in one arm of an `if`, a `match`, an `and` or an `or`
    "decorator",  # it is in a function that a decorator lets only some ranks enter
    "handler",  # it is in an `except` block
    "loop",
    "turn",  # it is in a block such as `with main_process_first():`, which ranks run in turn
    "guard",  # it did not take a conditional `continue`, `break`, `return` or exit
    "catch",  # an `except` block would swallow an exception, and so skip the line
]

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_RANKS_COMPARED = 4
_JUMPS = {ast.Continue: "continue", ast.Break: "break", ast.Return: "return"}


@dataclass(frozen=True, eq=False)
class Branch:
    """One choice in a function, and the way that a stack went."""

    kind: BranchKind
    place: Place
    node: ast.AST
    line: int
    way: int = 0  # which arm: 0 is the first
    test: ast.expr | None = None
    holds: bool | None = None  # the value of `test` that leads this way, if it is a condition
    own_arm: Sequence[ast.AST] = ()
    other_arms: Sequence[ast.AST] = ()
    jump: ast.AST | None = None  # with which the other way leaves
    loop: ast.AST | None = None  # that a `continue` or a `break` belongs to

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Branch) and (self.kind, self.key) == (other.kind, other.key)

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def condition(self) -> Condition | None:
        return Condition(self.test, self.place) if self.test else None

    @property
    def subject(self) -> Subject:
        if self.kind in ("decorator", "turn"):
            return "rank"
        return self.condition.subject if self.condition else "unknown"

    @property
    def is_on_rank(self) -> bool:
        return self.subject in ("rank", "stage")

    @property
    def is_skip(self) -> bool:
        return self.kind in ("guard", "catch")

    @property
    def depends_on_more(self) -> bool:
        """Tell whether its condition reads anything but the rank."""
        return bool(self.condition and self.condition.variables)

    @property
    def key(self) -> tuple[ast.AST, int]:
        return self.node, self.way

    @property
    def keyword(self) -> str:
        return _JUMPS.get(type(self.jump), "exit") if self.jump else ""  # type: ignore[arg-type]

    def admits(self, rank: int) -> bool | None:
        """Tell whether a rank goes this way, if its number alone decides that."""
        return self._leads_here(self.condition.value_on(rank) if self.condition else None)

    def admits_most(self) -> bool | None:
        if self.kind in ("decorator", "turn"):
            return False
        return self._leads_here(self.condition.usual_value() if self.condition else None)

    def _leads_here(self, value: bool | None) -> bool | None:
        return None if value is None or self.holds is None else value == self.holds


@dataclass(frozen=True)
class Route:
    """A stack outside torch, outermost first, and the branches of each of its frames."""

    frames: tuple[Frame, ...]
    places: tuple[Place | None, ...]
    branches: dict[Branch, int]  # to the index of the frame

    @cached_property
    def by_node(self) -> dict[ast.AST, Branch]:
        return {branch.node: branch for branch in self.branches}

    @cached_property
    def keys(self) -> set[tuple[ast.AST, int]]:
        return {branch.key for branch in self.branches}

    @property
    def call(self) -> ast.Call | None:
        """The one by which it enters torch."""
        return next((place.call for place in self.places[-1:] if place), None)

    def fork(self, other: "Route") -> int:
        """Return the index of the first frame in which two routes differ."""
        mine, theirs = ([(f.file, f.line) for f in each.frames] for each in (self, other))
        return first_difference(mine, theirs)

    def opposite(self, branch: Branch) -> Branch | None:
        """Return how this route took another's branch, if it went the other way."""
        own = self.by_node.get(branch.node)
        return own if own and branch.key not in self.keys else None


def first_difference(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(one), len(other)))


def route_of(read: ReadPython, frames: Sequence[Frame]) -> Route:
    places = places_of(read, frames)
    branches: dict[Branch, int] = {}
    for depth, (caller, place) in enumerate(pairwise([None, *places])):
        for branch in (*_decorators(place, caller), *branches_at(place)) if place else ():
            branches.setdefault(branch, depth)
    return Route(outside_torch(frames), tuple(places), branches)


@lru_cache(maxsize=512)
def branches_at(place: Place) -> tuple[Branch, ...]:
    """Return what encloses a place and then what can skip it, each in the order of the source."""
    around = list(_around(place, place.path))
    taken = {branch.node for branch in around if branch.kind != "loop"}
    skips: dict[ast.AST, Branch] = {}
    for branch in (*_catches(place), *_guards(place)):
        if branch.node not in taken:
            skips.setdefault(branch.node, branch)
    return (*around, *sorted(skips.values(), key=lambda branch: branch.line))


def twins_of(branch: Branch) -> list[ast.AST]:
    """Return the code under the other plain tests of the rank in the function of such a test."""
    if not branch.is_on_rank or branch.depends_on_more:
        return []
    twins: list[ast.AST] = []
    for *_, node in paths_within(branch.place.path[:1]):
        if isinstance(node, ast.If) and node not in branch.place.path and node is not branch.node:
            twin = Branch("arm", branch.place, node, node.lineno, test=node.test, holds=True)
            ways = [(twin.admits(rank), branch.admits(rank)) for rank in range(_RANKS_COMPARED)]
            is_same = all(one is not None and one == other for one, other in ways)
            if twin.is_on_rank and not twin.depends_on_more:
                twins += node.orelse if is_same else node.body
    return twins


def _decorators(place: Place, caller: Place | None) -> Iterator[Branch]:
    """The test is in the decorator's wrapper, but the user's line is the one that applies it."""
    function = place.path[0]
    has_test = caller is not None and any(each.is_on_rank for each in branches_at(caller))
    makers = {getattr(node, "name", "") for node in caller.outer} if caller and has_test else set()
    for decorator in function.decorator_list if isinstance(function, FUNCTIONS) else ():
        name = last_name(decorator)
        if name and (name in makers or RANK_ONLY_DECORATOR.fullmatch(name)):
            yield Branch("decorator", place, decorator, decorator.lineno)


def _around(place: Place, path: Path) -> Iterator[Branch]:
    for node, child in pairwise(path):
        if isinstance(node, (ast.If, ast.IfExp)) and child is not node.test:
            arms = [block(node, "body"), block(node, "orelse")]
            way = int(child not in arms[0])
            line = node.test.lineno if isinstance(node, ast.IfExp) else node.lineno
            yield Branch(
                "arm", place, node, line, way, node.test, not way, arms[way], arms[not way]
            )
        elif isinstance(node, ast.BoolOp) and child is not node.values[0]:
            way = [*map(id, node.values)].index(id(child))
            test, holds = ast.BoolOp(node.op, node.values[:way]), isinstance(node.op, ast.And)
            yield Branch("arm", place, node, node.lineno, way, test, holds, [child])
        elif isinstance(node, ast.Match) and isinstance(child, ast.match_case):
            yield _case(place, node, child)
        elif isinstance(child, ast.ExceptHandler):
            yield Branch("handler", place, child, child.lineno, own_arm=child.body)
        elif isinstance(node, ast.With) and child in node.body:
            if any(last_name(item.context_expr).endswith("_first") for item in node.items):
                yield Branch("turn", place, node, node.lineno)
        elif isinstance(node, _LOOPS) and child not in node.orelse:
            length = node.test if isinstance(node, ast.While) else node.iter
            yield Branch("loop", place, node, node.lineno, test=length)


def _case(place: Place, node: ast.Match, case: ast.match_case) -> Branch:
    def test_of(each: ast.match_case) -> ast.expr:
        value = getattr(each.pattern, "value", None)
        value = value if isinstance(value, ast.expr) else ast.Name("_")
        equal = ast.Compare(node.subject, [ast.Eq()], [value])
        return ast.BoolOp(ast.And(), [equal, each.guard]) if each.guard else equal

    way = node.cases.index(case)
    is_default = way > 0 and isinstance(case.pattern, ast.MatchAs) and not case.guard
    test = ast.BoolOp(ast.Or(), [*map(test_of, node.cases[:way])]) if is_default else test_of(case)
    others = [statement for each in node.cases if each is not case for statement in each.body]
    return Branch("arm", place, node, node.lineno, way, test, not is_default, case.body, others)


def _catches(place: Place) -> Iterator[Branch]:
    for node, child in pairwise(place.path):
        managers = [item.context_expr for item in getattr(node, "items", ())]
        if child in block(node, "body") and "suppress" in map(last_name, managers):
            yield Branch("catch", place, node, getattr(node, "lineno", 0), 1)
        for handler in block(node, "handlers") if child in block(node, "body") else ():
            last = block(handler, "body")[-1]
            if isinstance(handler, ast.ExceptHandler) and not isinstance(last, ast.Raise):
                jump = last if type(last) in _JUMPS or exits(last) else None
                loop = _loop_of((*place.path[: place.path.index(node) + 1], handler))
                yield Branch("catch", place, handler, handler.lineno, 1, jump=jump, loop=loop)


def _guards(place: Place) -> Iterator[Branch]:
    """Yield the conditions of the jumps that would keep a rank from a place."""
    mine = {branch.node: branch for branch in _around(place, place.path)}
    for path in _jumps(place.path[0]):
        jump, loop = path[-1], _loop_of(path)
        around = list(_around(place, path))
        is_before = getattr(jump, "lineno", 0) < place.frame.line
        if isinstance(jump, (ast.Continue, ast.Break)):
            skips = loop in mine and (is_before or isinstance(jump, ast.Break))
        else:
            skips = is_before or any(each.kind == "loop" and each.node in mine for each in around)
        is_in_other_arm = any(
            each.node in mine and each.way != mine[each.node].way for each in around
        )
        own = [
            each for each in around if each.kind not in ("loop", "turn") and each.node not in mine
        ]
        if skips and own and not is_in_other_arm:
            yield _not_taken(next((each for each in own if each.is_on_rank), own[-1]), jump, loop)


def _not_taken(taken: Branch, jump: ast.AST, loop: ast.AST | None) -> Branch:
    return Branch(
        "catch" if taken.kind == "handler" else "guard",
        taken.place,
        taken.node,
        taken.line,
        way=int(not taken.way),
        test=taken.test,
        holds=None if taken.holds is None else not taken.holds,
        other_arms=taken.own_arm,
        jump=jump,
        loop=loop,
    )


@lru_cache(maxsize=256)
def _jumps(function: ast.AST) -> list[Path]:
    paths = paths_within((function,))
    return [path for path in paths if type(path[-1]) in _JUMPS or exits(path[-1])]


def _loop_of(path: Path) -> ast.AST | None:
    pairs = reversed(list(pairwise(path)))
    return next(
        (node for node, child in pairs if isinstance(node, _LOOPS) and child in node.body), None
    )
