"""Whether ranks that come to one collective from different lines were meant to meet there."""

import ast
from collections.abc import Sequence
from itertools import takewhile

from commsan.analysis.branches.places import calls_in
from commsan.analysis.branches.routes import Branch
from commsan.analysis.branches.search import party_at
from commsan.analysis.branches.splits import (
    DECIDED,
    PLAUSIBLE,
    Party,
    Split,
    splits_between,
)
from commsan.analysis.describe import distinct
from commsan.model.frames import FRAMEWORK, TORCH, owner, path_of
from commsan.model.ops import ROOTED, Op, World
from commsan.model.python_source import last_name

_CALLS_RECALLED = 32


def are_counterparts(one: Party, other: Party) -> bool:
    """Tell whether two calls are the halves of one, as on a broadcast's root and the rest."""
    calls = one.route.call, other.route.call
    if not (one.op and other.op and one.op.kind == other.op.kind and calls[0] and calls[1]):
        return False
    if last_name(calls[0]) != last_name(calls[1]):
        return False
    for mine in _choices(one, other):
        for theirs in _choices(other, one):
            if mine.node is theirs.node:
                is_crossed = _is_crossed(mine, theirs) or _is_crossed(theirs, mine)
                return not is_crossed and not _are_other_tasks(one, mine, theirs)
            if _are_complementary(mine, theirs):
                return True
    return False


def _choices(party: Party, other: Party) -> list[Branch]:
    """Return the conditions that it meets and the other does not, about where they part."""
    route, fork = party.route, party.route.fork(other.route)
    own = [
        branch
        for branch, depth in route.branches.items()
        if branch.kind in ("arm", "guard") and branch.key not in other.route.keys
        if depth <= fork or (branch.is_on_rank and not other.route.opposite(branch))
    ]
    return sorted(own, key=lambda branch: not other.route.opposite(branch))


def _are_complementary(one: Branch, other: Branch) -> bool:
    """As in `if rank == 0:` and, further on, `if rank != 0:`."""
    if one.is_on_rank and other.is_on_rank:
        return one.subject == other.subject and _variables(one) == _variables(other)
    return bool(_variables(one)) and _variables(one) == _variables(other)


def _variables(branch: Branch) -> set[str]:
    """Return what a condition reads, besides the rank."""
    return branch.condition.variables if branch.condition else set()


def _are_other_tasks(party: Party, mine: Branch, theirs: Branch) -> bool:
    """As in `evaluate()` on rank 0 and `train()` on the rest. A root has a function of its own."""
    callees = {last_name(each.place.call) for each in (mine, theirs) if each.place.call}
    if len(callees) < 2 or not mine.is_on_rank:
        return False
    has_met = party.ops[0].kind in ROOTED or party.has_taken(mine)
    return mine.depends_on_more or not has_met


def _is_crossed(mine: Branch, theirs: Branch) -> bool:
    """Tell whether an arm passes what the other passes here, but in another of its calls."""
    own, other = mine.place.call, theirs.place.call
    if not (own and other and own.args and other.args):
        return False
    wanted = _outline(other.args[0])
    return _outline(own.args[0]) != wanted and any(
        last_name(call) == last_name(other) and _outline(call.args[0]) == wanted
        for call in calls_in(mine.own_arm)
        if call.args
    )


def _outline(expression: ast.expr) -> list[object]:
    """Return what is equal for two expressions that are written alike."""
    return [
        node.value if isinstance(node, ast.Constant) else (type(node), last_name(node))
        for node in ast.walk(expression)
    ]


def come_from_different_places(world: World, one: Party, other: Party) -> bool:
    """Tell whether two calls that clash have nothing to do with each other."""
    mine, theirs = one.route, other.route
    fork = mine.fork(theirs)
    if are_counterparts(one, other) or path_of(one.frames) == path_of(other.frames):
        return False
    if not (mine.frames and theirs.frames) and _both_have_made_it(one, other):
        return True
    if fork == min(len(mine.frames), len(theirs.frames)):
        return any(each.weight >= DECIDED for each in splits_between(one, other))
    if one.times_at(other.frames) or other.times_at(one.frames):
        return True  # a line that both run is nobody's role
    if not (one.op and other.op) or one.op.kind != other.op.kind:
        return True
    met = {(path_of(a.frames), path_of(b.frames)) for a, b in _pairs(world, one.op, other.op.rank)}
    if (path_of(one.frames), path_of(other.frames)) in met:
        return False
    if len({_entry(one), _entry(other)} - {None}) > 1:
        return True
    places = mine.places[fork], theirs.places[fork]
    is_one_function = bool(places[0] and places[1] and places[0].path[0] is places[1].path[0])
    return is_one_function or any(each.weight >= DECIDED for each in splits_between(one, other))


def _both_have_made_it(one: Party, other: Party) -> bool:
    """A dump has no line for a call from autograd's thread, which is known by its tensors."""
    lineless, rest = (other, one) if one.route.frames else (one, other)
    call = lineless.ops[0].kind, lineless.ops[0].inputs
    return any((op.kind, op.inputs) == call and not path_of(op.frames) for op in rest.earlier)


def _entry(party: Party) -> str | None:
    """Return the part of torch that the job called, such as autograd or distributed."""
    inside_torch = list(takewhile(lambda frame: owner(frame.file) > FRAMEWORK, party.frames))
    files = [frame.file for frame in inside_torch if owner(frame.file) == TORCH]
    return files[-1].rpartition("torch/")[2].rpartition("/")[0] if files else None


def earlier_splits(world: World, ops: Sequence[Op], others: Sequence[int]) -> list[Split]:
    """Find the first recent call that put ranks out of step, but was so alike that it matched.

    `ops` are the calls that went wrong later, and `others` the ranks that did not make them.
    """
    found: list[Split] = []
    is_unbroken, ranks = True, distinct(op.rank for op in ops)
    for mine, theirs in reversed(_pairs(world, ops[0], others[0])):
        if path_of(mine.frames) == path_of(theirs.frames):
            is_unbroken = False
            continue
        one, other = party_at(world, [mine], ranks), party_at(world, [theirs], others)
        splits = [] if are_counterparts(one, other) else splits_between(one, other)
        best = splits[0] if splits else None
        if (
            best
            and best.weight >= PLAUSIBLE
            and not best.opposite
            and _is_made_by_both(world, best)
        ):
            # A rank that has joined, in DDP's join(), is rightly outside the loop.
            is_enough = is_unbroken or best.branch.kind != "loop"
            if is_enough and (not found or best.weight >= found[0].weight):
                found = splits
    return found


def _is_made_by_both(world: World, split: Split) -> bool:
    """Tell whether the ranks inside also make the call that their own was paired with."""
    theirs = path_of(split.outside.frames)
    return any(path_of(op.frames) == theirs for op in world.ranks[split.inside.ranks[0]].ops)


def _pairs(world: World, op: Op, other: int) -> list[tuple[Op, Op]]:
    """Return two ranks' parts in the collectives that came before one, the latest last."""
    if op.seq is None or op.is_p2p or not world.ranks.keys() >= {op.rank, other}:
        return []
    mine, theirs = (
        {
            o.seq: o
            for o in world.ranks[rank].ops
            if o.group == op.group and not o.is_p2p and o.frames
        }
        for rank in (op.rank, other)
    )
    seqs = range(op.seq - _CALLS_RECALLED, op.seq)
    return [(mine[seq], theirs[seq]) for seq in seqs if seq in mine and seq in theirs]
