"""What other analyses ask about a job's branches. Each answer is empty without the source."""

import ast
from collections.abc import Iterable, Sequence

from commsan.analysis.branches.routes import Branch, route_of
from commsan.analysis.branches.splits import (
    PLAUSIBLE,
    Party,
    Split,
    splits_before,
)
from commsan.analysis.describe import distinct_sites
from commsan.analysis.vote import parties_by
from commsan.model.finding import Site
from commsan.model.frames import USER, Frame, owner, path_of
from commsan.model.ops import Op, World
from commsan.model.python_source import exits

_SMALL_PARTIES = 3
_LABELS = {
    "arm": "not every rank takes this branch",
    "decorator": "only some ranks run this function",
    "handler": "only some ranks had the exception",
    "loop": "ranks may run this loop a different number of times",
    "turn": "the other ranks wait until one has run this block",
    "guard": "may skip the call on some ranks",
    "catch": "an exception here skips the call",
}


def party_at(world: World, ops: Sequence[Op], ranks: Iterable[int] = ()) -> Party:
    """Return the ranks that make some calls from one stack, or else the `ranks` that did alike."""
    op = ops[0]
    known = world.ranks[op.rank].ops if op.rank in world.ranks else ()
    earlier = [each for each in known if each.turn < op.turn]
    members = tuple(sorted({*ranks, *(each.rank for each in ops)}))
    return Party(world.read_python, members, op.frames, ops, earlier)


def parties_at(world: World, ops: Sequence[Op]) -> list[Party]:
    """Group calls by their stacks. Of many, return the few smallest parties and the largest."""
    alike = parties_by(sorted(ops, key=lambda op: op.rank), lambda op: path_of(op.frames))
    return [party_at(world, each) for each in (*alike[:-1][:_SMALL_PARTIES], alike[-1])]


def skipping_sites(
    world: World, unreached: Sequence[Frame], rank: int, reached: Sequence[Frame] = ()
) -> tuple[Site, ...]:
    """Return the statements that can have kept a rank from a stack, the likeliest first.

    `reached` is the last stack that it is known to have come to in the same iteration. What
    comes before that line did not stop it. Stacks are innermost first.
    """
    target, passed = (route_of(world.read_python, frames) for frames in (unreached, reached))
    elsewhere = Party(world.read_python, (rank,), (), has_exited=True)
    splits = splits_before(Party(world.read_python, (), tuple(unreached)), elsewhere)

    def is_open(branch: Branch) -> bool:
        if branch.kind == "catch" and branch.node in passed.by_node:
            return branch.line > passed.by_node[branch.node].place.frame.line
        return branch.kind == "loop" or branch.key not in passed.keys or branch.keyword == "break"

    def key(split: Split) -> tuple[bool, bool, int, int, int]:
        branch = split.branch
        is_users = owner(branch.place.frame.file) == USER
        outward = -target.branches[branch], -branch.line
        return not is_users, branch.kind == "loop", -split.weight, *outward

    found = sorted(
        (
            split
            for split in splits
            if split.weight >= PLAUSIBLE or split.branch.kind == "loop"
            if is_open(split.branch)
        ),
        key=key,
    )
    return distinct_sites(site for split in found for site in branch_sites(split.branch, rank))


def is_recovering(world: World, frames: Sequence[Frame]) -> bool:
    """Tell whether a stack is in an `except` block after which its loop goes on."""
    is_in_loop = False
    for branch in route_of(world.read_python, frames).branches:
        is_in_loop |= branch.kind == "loop"
        if branch.kind == "handler" and is_in_loop:
            last = branch.own_arm[-1]
            return not (isinstance(last, (ast.Raise, ast.Break, ast.Return)) or exits(last))
    return False


def branch_sites(branch: Branch, rank: int | None) -> list[Site]:
    """Return a branch's own line, and that of its `continue`, `break` or `return`."""
    sites = [branch.place.frame_at(branch.line).site(rank, _LABELS[branch.kind])]
    if (line := getattr(branch.jump, "lineno", branch.line)) != branch.line:
        sites.append(branch.place.frame_at(line).site(rank, "skips the call"))
    return sites
