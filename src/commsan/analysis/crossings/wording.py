"""A crossing as a finding: what each side meant, the line that parted them, and what to change."""

import ast
from collections.abc import Sequence

from commsan.analysis import describe
from commsan.analysis.branches.routes import Branch, route_of
from commsan.analysis.branches.search import branch_sites, party_at
from commsan.analysis.branches.splits import Split, splits_between
from commsan.analysis.branches.wording import led_by_split
from commsan.analysis.crossings.lines import words_in
from commsan.analysis.crossings.search import Camp, Crossed
from commsan.analysis.crossings.subjects import admits_no_other_reading
from commsan.analysis.findings import with_note
from commsan.analysis.vote import lead_of, minority
from commsan.model.finding import Finding, Side, Site
from commsan.model.frames import USER, Frame, owner, path_of
from commsan.model.ops import Op, World
from commsan.model.python_source import quoted
from commsan.model.ranks import name_ranks

CAUSE = "collective.site-mismatch"

_SHOWN_CAMPS, _LONGEST_CALL = 4, 48
_MODULES_FIX = (
    "Run the same modules in the same order on every rank: give an empty batch to one that has no "
    "input on this rank, or draw the choice from a seed that all ranks share."
)
_UNIT_FIX = (
    "Or shard the modules that a rank may skip as one unit, such as the layer that has them."
)
_MODELS_FIX = "Run the models in the same order on every rank, forward and backward."
_PARAMETERS_FIX = (
    "Go through the same parameters in the same order on every rank: sort their names, and pass "
    "zeros for a gradient that is None."
)
_REGISTRATION_FIX = (
    "Register modules and parameters in one order on every rank, such as by sorted name: DDP pairs "
    "them by position, and a set's order differs from one process to the next."
)
_ORDER_FIX = (
    "Make these calls in one order on every rank, or stack the values and pass them in one call. "
    "Collectives are paired by their order alone."
)
_SHIFT_FIX = (
    "Make the call on every rank or on none, and keep only the use of its result under the "
    "condition. Until then, each later call is combined with a different one."
)


def explain(world: World, crossed: Crossed, size: int) -> Finding:
    """`size` is that of the group, some of whose ranks may be in no camp."""
    crossing, camps = crossed
    one, other = camps[0], camps[-1]
    voters = [camp.ranks for camp in camps]
    split = _split(world, one, other)
    culprits = sorted(minority(voters))
    unseen = size - sum(map(len, voters))
    is_certain = admits_no_other_reading(crossing.pair) and (not unseen or lead_of(voters) > unseen)
    shown = camps if len(camps) <= _SHOWN_CAMPS else [*camps[: _SHOWN_CAMPS - 1], other]
    is_error = crossing.way == "subjects"
    forks = () if is_error else _forks(world, one.op, other.op)
    summary, fix = _of_subjects(one, other) if is_error else _of_lines(world, crossed, forks)
    leading = (
        branch_sites(split.branch, split.inside.ranks[0]) if split else _chooser(world, one.op)
    )
    parted = [frame.site(camp.op.rank) for frame, camp in zip(forks, (one, other), strict=False)]
    calls = describe.sites_for([camp.op for camp in shown])
    step = min((camp.op for camp in camps), key=lambda op: op.step or float("inf"))
    finding = Finding(
        cause=CAUSE,
        severity="error" if is_error else "warning",
        certainty="proven" if is_certain else "likely",
        summary=", ".join(filter(None, (summary, describe.when(step)))),
        ranks=tuple(culprits),
        hosts=describe.hosts_of(world, culprits),
        sites=describe.distinct_sites([*leading, *parted, *calls]),
        fix=fix,
        attempt=world.attempt,
        context=(describe.location(world, one.op),),
        sides=tuple(_side(camp, parted) for camp in shown),
        step=step.step or None,
    )
    if crossing.way == "shift" and split:
        return with_note(led_by_split(world, finding, [split], CAUSE), summary)
    return finding


def _split(world: World, one: Camp, other: Camp) -> Split | None:
    if path_of(one.op.frames) == path_of(other.op.frames):
        return None
    parties = (party_at(world, [camp.op], camp.ranks) for camp in (one, other))
    return next(iter(splits_between(*parties)), None)


def _chooser(world: World, op: Op) -> list[Site]:
    """Return what lets one line come to different things: its loop, or the conditions in that."""
    branches = list(route_of(world.read_python, op.frames).branches)
    loops = [at for at, branch in enumerate(branches) if branch.kind == "loop"]
    if not loops:
        return []
    loop = branches[loops[-1]]
    inner = [each for each in branches[loops[-1] + 1 :] if _may_skip_an_item(each, loop)]
    if inner or not _goes_through(loop, op):
        return [site for branch in inner[:2] for site in branch_sites(branch, None)]
    return [loop.place.frame_at(loop.line).site(None, "its order may differ between ranks")]


def _goes_through(loop: Branch, op: Op) -> bool:
    """Tell a loop whose item chooses the module or the function from the training loop."""
    call = loop.place.call
    if not isinstance(loop.node, ast.For) or call is None or owner(loop.place.frame.file) != USER:
        return False
    is_passed = op.identity is not None and op.identity.kind in ("tensor", "dtensor")
    return not words_in(loop.node.target).isdisjoint(words_in(call if is_passed else call.func))


def _may_skip_an_item(branch: Branch, loop: Branch) -> bool:
    is_before = branch.place is loop.place and branch.line < loop.line
    is_users = owner(branch.place.frame.file) == USER
    return is_users and not is_before and branch.subject != "settings"


def _of_subjects(one: Camp, other: Camp) -> tuple[str, tuple[str, ...]]:
    mine, theirs = one.op.identity, other.op.identity
    assert mine and theirs
    first, last = name_ranks(one.ranks), name_ranks(other.ranks)
    if mine.kind == "replica" and mine.key != theirs.key and mine.scope == theirs.scope:
        differing = [(a, b) for a, b in zip(mine.parts, theirs.parts, strict=False) if a != b]
        ours, others = differing[0] if differing else ("the parameters", "others")
        return f"DDP pairs {ours} on {first} with {others} on {last}", (_REGISTRATION_FIX,)
    summary = f"{one.op.kind} mixes {one.op.subject} on {first} with {other.op.subject} on {last}"
    if mine.kind == "replica" or (
        mine.key == theirs.key and "#" in one.op.subject + other.op.subject
    ):
        return summary, (_MODELS_FIX,)
    if mine.kind == "unit":
        return summary, (_MODULES_FIX, _UNIT_FIX)
    return summary, (_MODULES_FIX if mine.kind == "module" else _PARAMETERS_FIX,)


def _of_lines(
    world: World, crossed: Crossed, forks: Sequence[Frame]
) -> tuple[str, tuple[str, ...]]:
    one, other = crossed.camps[0], crossed.camps[-1]
    first, last = (
        f"{_call_at(world, camp.op, frame)} on {name_ranks(camp.ranks)}"
        for camp, frame in zip((one, other), forks, strict=True)
    )
    if crossed.crossing.way == "order":
        return f"calls in different orders pair {first} with {last}", (_ORDER_FIX,)
    return f"ranks are out of step, so that {first} is paired with {last}", (_SHIFT_FIX,)


def _forks(world: World, *ops: Op) -> tuple[Frame, ...]:
    """Return the innermost line of each call at which their stacks differ."""
    routes = [route_of(world.read_python, op.frames) for op in ops]
    paths = list(zip(*(reversed(path_of(op.frames)) for op in ops), strict=False))
    depth = -1 - next((depth for depth, (a, b) in enumerate(paths) if a != b), len(paths) - 1)
    return tuple(
        place.frame_at(place.frame.line) if (place := route.places[depth]) else route.frames[depth]
        for route in routes
    )


def _call_at(world: World, op: Op, frame: Frame) -> str:
    places = filter(None, route_of(world.read_python, op.frames).places)
    calls = (p.call for p in places if (p.frame.file, p.frame.line) == (frame.file, frame.line))
    text = quoted(ast.unparse(call)) if (call := next(calls, None)) else ""
    if 0 < len(text) <= _LONGEST_CALL:
        return f"`{text}`"
    return f"the {op.kind} at {frame.file.rpartition('/')[2]}:{frame.line}"


def _side(camp: Camp, parted: Sequence[Site]) -> Side:
    op = camp.op
    own = (site for site in parted if site.rank == op.rank)
    return Side(
        ranks=camp.ranks,
        action=describe.with_subject(op.kind, op),
        payload=describe.payload(op),
        site=next(own, None) or describe.site_of(op),
    )
