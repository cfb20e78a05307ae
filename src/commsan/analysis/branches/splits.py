"""Which of the branches on a stack most likely kept other ranks from it."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from commsan.analysis.branches.conditions import Subject
from commsan.analysis.branches.places import calls_in
from commsan.analysis.branches.routes import Branch, Route, route_of, twins_of
from commsan.analysis.describe import distinct
from commsan.model.frames import USER, Frame, owner, path_of
from commsan.model.ops import Op
from commsan.model.python_source import ReadPython, last_name

# How well a branch explains that ranks are in different places.
DECIDED = 100  # the ranks' numbers alone send them different ways
ON_RANK, LEFT_LOOP, PLAUSIBLE, WEAKEST = 80, 75, 45, 20
_BY_SUBJECT: dict[Subject, int] = {
    "rank": ON_RANK + 10,
    "stage": 65,
    "data": 60,
    "unknown": PLAUSIBLE,
    "settings": WEAKEST + 5,
}
_OTHER_ARM, _SEEN = 70, 15  # the least for an `if` with ranks in both arms, and what that adds
_FURTHER_IN, _IN_A_FRAMEWORK = 12, 10  # what a branch loses by where it is
_RANKS_TRIED, _STACKS_RECALLED = 16, 64


@dataclass(frozen=True, eq=False)
class Party:
    """Ranks that are in one place. All else is told of the first of them."""

    read: ReadPython
    ranks: tuple[int, ...]
    frames: tuple[Frame, ...]  # innermost first, and empty where the place is unknown
    ops: Sequence[Op] = ()  # the calls that they make there
    earlier: Sequence[Op] = ()
    has_exited: bool = False

    @property
    def op(self) -> Op | None:
        return self.ops[0] if self.ops else None

    @cached_property
    def route(self) -> Route:
        return route_of(self.read, self.frames)

    @cached_property
    def last_route(self) -> Route:
        return route_of(self.read, self.earlier[-1].frames if self.earlier else ())

    def times_at(self, frames: Sequence[Frame]) -> int:
        """Return how many of its earlier calls came from a stack."""
        lines = path_of(frames)
        return sum(path_of(op.frames) == lines for op in self.earlier) if lines else 0

    def has_left(self, loop: Branch) -> bool:
        """Tell whether its last call came from a loop that it is no longer in."""
        is_outside = loop.kind == "loop" and loop.key not in self.route.keys
        return is_outside and loop.key in self.last_route.keys

    def has_taken(self, branch: Branch) -> bool:
        return branch.key in self._taken

    @cached_property
    def _taken(self) -> set[object]:
        stacks = distinct(op.frames for op in reversed(self.earlier))[:_STACKS_RECALLED]
        return {key for frames in stacks for key in route_of(self.read, frames).keys}


@dataclass(frozen=True)
class Split:
    """A branch that `inside` passed on its way to a call, and at which `outside` turned off."""

    branch: Branch
    inside: Party
    outside: Party
    weight: int
    # Set where `inside` is only the call that `outside` was expected to answer these ranks with.
    waiting: Party | None = None

    @property
    def is_past(self) -> bool:
        """Tell whether `outside` is further down in the branch's function."""
        return _is_past(self.branch, self.outside)

    @property
    def may_have_come_round(self) -> bool:
        """Tell whether `inside` may be a round ahead in an outer loop, and not still in its own."""
        return _is_repeated(self.branch, self.inside, self.outside)

    @property
    def opposite(self) -> Branch | None:
        """The other arm, if `outside` is still in it."""
        return self.outside.route.opposite(self.branch)

    @property
    def is_in_both_arms(self) -> bool:
        """Tell whether each side makes a call in an arm of its own."""
        other = self.opposite
        are_arms = other is not None and not other.is_skip and not self.branch.is_skip
        return are_arms and self.outside.op is not None and self.waiting is None

    @property
    def is_plausible(self) -> bool:
        """A test of the step or of a setting counts too, where the two calls prove a split."""
        is_test = self.branch.kind == "arm" and self.branch.subject == "settings"
        return self.weight >= (_BY_SUBJECT["settings"] if is_test else PLAUSIBLE)

    @property
    def is_decided(self) -> bool:
        return _is_decided(self.branch, self.inside, self.outside)


def splits_between(one: Party, other: Party) -> list[Split]:
    """Return the branches that may have parted two calls, the likeliest first."""
    return best_first([*_splits(one, other), *_splits(other, one)])


def splits_before(inside: Party, outside: Party) -> list[Split]:
    """Return the branches that may have kept `outside` from a call, the likeliest first."""
    return best_first(list(_splits(inside, outside)))


def best_first(splits: list[Split]) -> list[Split]:
    """Of equal ones, the outer comes first, and then the one whose arm has fewer ranks."""

    def key(split: Split) -> tuple[int, bool, int, bool, int]:
        kind, depth = split.branch.kind, split.inside.route.branches[split.branch]
        return -split.weight, kind == "loop", depth, kind != "arm", len(split.inside.ranks)

    return sorted((split for split in splits if split.weight >= WEAKEST), key=key)


def _splits(inside: Party, outside: Party) -> Iterator[Split]:
    mine, theirs = inside.route, outside.route
    fork = mine.fork(theirs)
    starts = {(frame.file, frame.function) for frame in (*mine.frames[:1], *theirs.frames[:1])}
    # Only a stack of the same thread shows that a rank is no longer in some loop or arm.
    is_placed = (bool(theirs.frames) and len(starts) == 1) or outside.has_exited
    has_come_by = _may_have_come_by(inside, outside)
    branches = list(mine.branches)
    left = next((each for each in branches if outside.has_left(each)), None)
    around_left = branches[: branches.index(left)] if left else []
    for branch, depth in mine.branches.items():
        is_shared = branch.key in theirs.keys
        if branch.is_skip:
            weight = _of_skip(branch, inside, outside, is_shared or depth < fork)
        elif is_shared or branch in around_left:
            continue
        elif branch.kind == "loop":
            weight = _of_loop(branch, inside, outside, branch is left)
        else:
            weight = _of_arm(branch, inside, outside)
        is_users = owner(branch.place.frame.file) == USER
        if theirs.opposite(branch):
            # Below the fork, it is the code that both called, and that gives each its role.
            weight = max(weight, _OTHER_ARM) + _SEEN if depth <= fork else 0
        elif weight < DECIDED and not has_come_by and branch.kind != "handler":
            continue
        elif weight < ON_RANK and branch is not left and depth > fork and theirs.frames:
            weight = weight - _FURTHER_IN if is_users else 0
        if is_placed or (branch.subject == "rank" and branch.kind != "loop"):
            yield Split(branch, inside, outside, weight if is_users else weight - _IN_A_FRAMEWORK)


def _may_have_come_by(inside: Party, outside: Party) -> bool:
    """A rank that is further up in the function, or that exited there, never met the branch."""
    mine, theirs = inside.route, outside.route
    fork = mine.fork(theirs)
    loops = [
        at for each, at in mine.branches.items() if each.kind == "loop" and each.key in theirs.keys
    ]
    if loops and (fork in loops or not outside.has_exited):
        return not outside.has_exited
    for own, other in zip(mine.frames[fork:][:1], theirs.frames[fork:], strict=False):
        if (own.file, own.function) == (other.file, other.function):
            return other.line > own.line
    return True


def _is_decided(branch: Branch, inside: Party, outside: Party) -> bool:
    if outside.has_taken(branch):
        return False  # what the condition calls its rank is not the global one
    if branch.kind == "decorator":
        return inside.ranks == (0,)
    turned_off = [branch.admits(rank) is False for rank in outside.ranks[:_RANKS_TRIED]]
    is_let_in = all(branch.admits(rank) is not False for rank in inside.ranks[:_RANKS_TRIED])
    return bool(turned_off) and all(turned_off) and is_let_in


def _of_condition(branch: Branch, inside: Party, outside: Party) -> int:
    if _is_decided(branch, inside, outside):
        return DECIDED
    lets_both_in = all(
        all(branch.admits(rank) for rank in party.ranks[:_RANKS_TRIED])
        for party in (inside, outside)
    )
    return 0 if lets_both_in else _BY_SUBJECT[branch.subject]


def _of_arm(branch: Branch, inside: Party, outside: Party) -> int:
    if branch.kind == "handler":
        return ON_RANK + 5
    if branch.kind == "decorator":
        return 0 if outside.has_taken(branch) else DECIDED + 5
    if branch.kind == "turn":
        is_at_its_start = any(place and branch.node in place.path for place in outside.route.places)
        return DECIDED + 5 if is_at_its_start else 0
    weight = _of_condition(branch, inside, outside)
    if branch.is_on_rank and weight < DECIDED and outside.has_taken(branch):
        return min(weight, _BY_SUBJECT["unknown"])  # their rank has not kept them out before
    if outside.route.opposite(branch):
        return weight
    if counterparts(branch, inside):
        return min(weight, WEAKEST)
    return weight - 15 if calls_in(branch.other_arms) else weight


def counterparts(branch: Branch, party: Party) -> list[int]:
    """Return the lines at which other ranks make their half of a party's call.

    They are in the branch's other arms, or under another test of the rank in its function.
    """
    names = {last_name(call) for call in (party.route.call, branch.place.call) if call}
    if party.op and party.op.is_p2p:
        names = {"recv", "irecv"} if party.op.kind == "send" else {"send", "isend"}
    code = [*branch.other_arms, *twins_of(branch)]
    return sorted({call.lineno for call in calls_in(code) if last_name(call) in names})


def _is_past(branch: Branch, party: Party) -> bool:
    places = (p for p in party.route.places if p and p.path[0] is branch.place.path[0])
    return any(place.frame.line > branch.line for place in places)


def _of_loop(branch: Branch, inside: Party, outside: Party, was_in_it: bool) -> int:
    if branch.subject == "rank":
        return ON_RANK - 2
    if was_in_it and _has_fixed_length(branch):
        return PLAUSIBLE
    if was_in_it:
        # In an outer loop, `inside` may as well have come round again, skipping the other's call.
        return 55 if _is_repeated(branch, inside, outside) else LEFT_LOOP
    return 50 if _is_past(branch, outside) else 30


def _has_fixed_length(loop: Branch) -> bool:
    """In `range(args.steps)`, a `continue` or a `break` is likelier than another length."""
    if not (isinstance(loop.test, ast.Call) and last_name(loop.test) == "range"):
        return False
    is_literal = all(isinstance(each, ast.Constant) for each in loop.test.args)
    return is_literal or loop.subject == "settings"


def _is_repeated(branch: Branch, inside: Party, outside: Party) -> bool:
    """Tell whether both parties are in some loop that leads to a branch again."""
    depth = inside.route.branches[branch]
    return any(
        each.kind == "loop" and each.key in outside.route.keys and at <= depth
        for each, at in inside.route.branches.items()
    )


def _of_skip(branch: Branch, inside: Party, outside: Party, is_passed_by_both: bool) -> int:
    theirs, keyword = outside.route, branch.keyword
    if not theirs.opposite(branch):
        in_same_loop = branch.loop is not None and branch.loop in theirs.by_node
        comes_again = _is_repeated(branch, inside, outside)
        is_in_function = any(p and p.path[0] is branch.place.path[0] for p in theirs.places)
        loops = [each for each in theirs.branches if each.kind == "loop"]
        if keyword == "exit" and theirs.frames:
            return 0
        if keyword == "break" and in_same_loop and loops[0].node is branch.loop:
            return 0
        outer = [each for each in loops if each.place.path[0] is not branch.place.path[0]]
        if keyword == "return" and is_in_function and not outer:
            return 0
        if is_passed_by_both and not comes_again:
            return 0
    if counterparts(branch, inside) and not theirs.opposite(branch):
        return WEAKEST
    weight = 58 if branch.kind == "catch" else _of_condition(branch, inside, outside)
    return weight - 10 * is_passed_by_both if weight else 0
