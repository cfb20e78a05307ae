"""A split as a finding: the branch first, then where each side went, and how to mend it."""

import ast
import re
from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis import describe
from commsan.analysis.branches.blame import at_fault, is_certain
from commsan.analysis.branches.places import dotted
from commsan.analysis.branches.routes import Branch
from commsan.analysis.branches.search import branch_sites
from commsan.analysis.branches.splits import DECIDED, PLAUSIBLE, Party, Split
from commsan.analysis.findings import at_most_likely
from commsan.model.finding import Finding, Side, Site
from commsan.model.frames import USER, Frame, owner, user_frames
from commsan.model.ops import CREATIONS, Op, World
from commsan.model.python_source import last_name
from commsan.model.ranks import name_ranks

_OTHER_BRANCHES = 2
_LONGEST_TEST, _DEEPEST_INDENT = 48, 12  # characters
_DIFFERENT_PLACES_FIX = (
    "These are different calls, so their arguments need not agree. Find why one rank made a call "
    "that the other skipped: a branch, an early exit, or a loop whose length differs by rank."
)
_LOOP_FIX = (
    "Give this loop the same number of iterations on every rank: cut the shards to one length, as "
    "DistributedSampler's drop_last does, or run it under DDP's join()."
)
_EXCEPTION_FIX = (
    "An exception strikes only some ranks, so the others must learn of it. Either let it end the "
    "job, or all_reduce a flag for it before the next collective, and act on that on every rank."
)
_ARMS_FIX = (
    "Make both arms issue the same collectives in the same order, on tensors of the same size and "
    "type, or move the calls that communicate out of them."
)
_SAVES = re.compile("save|state_dict|checkpoint")


def led_by_split(world: World, finding: Finding, splits: Sequence[Split], cause: str) -> Finding:
    """Reword a finding, so that it leads with the first of `splits`."""
    split = splits[0]
    ranks = at_fault(split, finding.ranks)
    blames_outside = set(ranks) <= set(split.outside.ranks)
    others = _other_branches(splits)
    sides = _sides(split)
    if blames_outside:
        sides.reverse()
    waiting = split.waiting or split.inside
    inside, rank = split.inside, (split.inside.ranks or split.outside.ranks)[0]
    sites = [
        *branch_sites(split.branch, split.outside.ranks[0] if split.branch.is_skip else rank),
        *(site for each in others for site in branch_sites(each, None)),
        *(side.site and replace(side.site, code=side.site.code.strip()) for side in sides),
        *(frame.site(rank, "communicates here") for frame in user_frames(inside.frames)[:1]),
        *(site for site in finding.sites if not site.label),
    ]
    if owner(split.branch.place.frame.file) != USER:
        sites[:0] = (site for site in finding.sites[:2] if owner(site.file) == USER)
    is_creation = waiting.op is not None and waiting.op.kind in CREATIONS
    op = waiting.op
    summary, when = _summary(split, blames_outside), describe.when(op) if op else ""
    reworded = replace(
        finding,
        cause=cause,
        summary=f"{summary}{',' * summary.endswith('communicates')} {when}" if when else summary,
        ranks=ranks,
        hosts=describe.hosts_of(world, ranks),
        sites=describe.distinct_sites(sites),
        fix=finding.fix if is_creation else _fixes(split, others),
        context=(_location(world, op),) if op else finding.context,
        sides=tuple(sides),
        step=describe.step_of(waiting.ops) or describe.step_of(split.outside.ops),
    )
    return reworded if is_certain(split, ranks) and not others else at_most_likely(reworded)


def from_different_places(finding: Finding, one: Party, other: Party) -> Finding:
    """Reword a clash of arguments between two calls that were never meant to meet."""
    fork = one.route.fork(other.route)
    origins = (
        (each.ranks, next(map(_short, each.route.frames[fork:]), "one of torch's threads"))
        for each in (one, other)
    )
    first, last = (f"{name_ranks(ranks, 'comes', 'come')} from {where}" for ranks, where in origins)
    summary = f"different calls meet as one {one.ops[0].kind}: {first}, {last}"
    reworded = replace(finding, summary=summary, fix=(_DIFFERENT_PLACES_FIX,))
    # Only the source shows that the lines are not two arms of one `if`.
    return reworded if any(one.route.places[fork:][:1]) else at_most_likely(reworded)


def _location(world: World, op: Op) -> str:
    """The summary has the step, which says more than a collective's number."""
    is_dated = op.step and not op.is_p2p
    return describe.location(world, replace(op, step=0, seq=None) if is_dated else op)


def _other_branches(splits: Sequence[Split]) -> list[Branch]:
    """Where the first is not certain, return the job's other statements that fit."""
    first = splits[0]
    if first.weight >= DECIDED or first.opposite:
        return []
    fitting = {
        each.branch.node: each.branch
        for each in splits
        if each.branch.node is not first.branch.node and _also_fits(each, first)
        if owner(each.branch.place.frame.file) == USER
    }
    return list(fitting.values())[:_OTHER_BRANCHES]


def _also_fits(split: Split, first: Split) -> bool:
    if split.branch.kind == "loop":
        may_differ = split.weight > PLAUSIBLE or split.branch.subject == "settings"
        return may_differ and first.branch.kind != "loop" and split.outside.has_left(split.branch)
    return split.weight > PLAUSIBLE or (split.branch.is_skip and split.inside is first.inside)


def _short(frame: Frame) -> str:
    return f"{frame.file.rpartition('/')[2]}:{frame.line}"


def _where(branch: Branch) -> str:
    return _short(branch.place.frame_at(branch.line))


def _callee(split: Split) -> str:
    """Name what only some ranks call. A wrapper's `fn(*args)` is named by where it leads."""
    branch, route = split.branch, split.inside.route
    call, inner = branch.place.call, route.frames[route.branches[branch] + 1 :]
    if branch.kind == "decorator":
        return f"{branch.place.frame.function}()"
    if call and inner and any(isinstance(each, ast.Starred) for each in call.args):
        return f"{inner[0].function}()"
    name = (dotted(call.func) or last_name(call)) if call else ""
    if name:
        return f"{name.removeprefix('self.')}()"
    return split.inside.op.kind if split.inside.op else "this line"


def _summary(split: Split, blames_outside: bool) -> str:
    branch, inside, outside = split.branch, split.inside.ranks, split.outside.ranks
    if branch.kind == "loop":
        was_in_it = split.outside.has_taken(branch)
        verbs = ("has left", "have left") if was_in_it else ("is outside", "are outside")
        staying = name_ranks((split.waiting or split.inside).ranks, "is", "are")
        return f"{name_ranks(outside, *verbs)} the loop at {_where(branch)} while {staying} in it"
    if split.is_in_both_arms:
        both = f"{name_ranks(inside)} and {name_ranks(outside)}"
        return f"{both} take different arms at {_where(branch)}"
    callee, op = _callee(split), split.inside.op
    if split.outside.has_exited and split.opposite and branch.is_skip:
        return f"{name_ranks(outside, 'exits', 'exit')} before {callee}"
    call = callee if op is None or op.kind in callee else f"{callee}, which communicates"
    reason = "on an exception, " if branch.kind in ("catch", "handler") else ""
    if blames_outside:
        return f"{reason}{name_ranks(outside, 'skips', 'skip')} {call}"
    return f"{reason}only {name_ranks(inside, 'calls', 'call')} {call}"


def _test(branch: Branch) -> str:
    """Quote a condition as it is written, if it is short."""
    text = branch.condition.text if branch.condition else ""
    return f"`{text}`" if 0 < len(text) <= _LONGEST_TEST else f"the condition at {_where(branch)}"


def _fixes(split: Split, others: Sequence[Branch]) -> tuple[str, ...]:
    fixes = [_fix(split.branch, split)]
    for branch in others[:1]:
        fixes.append(f"Or else {_where(branch)} has parted them. {_fix(branch, split)}")
    return tuple(fixes)


def _fix(branch: Branch, split: Split) -> str:
    callee, op = _callee(split), split.inside.op
    if isinstance(branch.node, ast.While):
        return f"End this loop on all ranks at once: all_reduce {_test(branch)} as a flag."
    if branch.kind == "loop":
        return _LOOP_FIX
    if branch.kind in ("catch", "handler"):
        return _EXCEPTION_FIX
    if branch.kind == "turn":
        return f"Move {callee} out of this block, which the ranks run one after another."
    if branch.kind == "decorator":
        return (
            f"Remove @{last_name(branch.node)} from {callee}, and test the rank inside it, around "
            "only the work that does not communicate."
        )
    if split.waiting:
        waiters = name_ranks(split.waiting.ranks, "waits", "wait")
        return f"Call {callee} whatever {_test(branch)} is, or test the same where {waiters}."
    if op and op.is_p2p and not split.is_decided:
        peers = name_ranks(split.outside.ranks)
        return f"Answer {callee} on {peers} under the same condition, or leave it out."
    if split.is_in_both_arms and branch is split.branch:
        return _ARMS_FIX
    if branch.is_on_rank:
        return _fix_for_rank_test(branch, callee)
    action = f"{branch.keyword} on all or on none" if branch.is_skip else "all take the same arm"
    return f"Let the ranks agree on {_test(branch)}: all_reduce it as a flag, and {action}."


def _fix_for_rank_test(branch: Branch, callee: str) -> str:
    if branch.keyword in ("break", "exit"):
        return f"Make every rank {branch.keyword} at the same point, whatever its rank."
    if branch.is_skip:
        return f"Call {callee} on every rank, before the `{branch.keyword}` that only some take."
    test = branch.condition.rank_text if branch.condition and branch.holds else ""
    under = f"`{test}`" if 0 < len(test) <= _LONGEST_TEST else "the test of the rank"
    if "barrier" in callee:
        return f"Move {callee} out from under {under}, or remove it."
    work = "the write" if _SAVES.search(callee) else "the use of its result"
    return f"Call {callee} on every rank, and keep only {work} under {under}."


def _sides(split: Split) -> list[Side]:
    branch, inside, outside, opposite = split.branch, split.inside, split.outside, split.opposite
    if split.waiting:
        lines = [*_header(branch), *([] if branch.is_skip else [branch.place.frame.line])]
        waiting = _side(split.waiting, _beside(split.waiting, branch, outside))
        return [waiting, _side(outside, _beside(outside, branch, split.waiting), branch, lines)]
    here = branch.place.frame_at(branch.place.frame.line)
    own = _side(inside, here, branch, [] if branch.is_skip else _header(branch))
    if opposite and not opposite.is_skip:
        return [own, _side(outside, opposite.place.frame, opposite, _header(opposite))]
    lines = _header(branch) if branch.is_skip else []
    return [own, _side(outside, _beside(outside, branch, inside), branch, lines)]


def _beside(party: Party, branch: Branch, other: Party) -> Frame | None:
    """Return a party's line in the branch's function, or else where it parts from another."""
    places = party.route.places
    near = [place for place in places if place and place.path[0] is branch.place.path[0]]
    later = [place for place in places[party.route.fork(other.route) :] if place]
    for place in (*near, *(each for each in later if owner(each.frame.file) == USER), *later):
        return place.frame_at(place.frame.line)
    return next(iter(user_frames(party.frames)), None)


def _header(branch: Branch) -> list[int]:
    """Return the lines that show a branch: `if`, and its `else`, `case` or `continue`."""
    node, source = branch.node, branch.place.source
    second = getattr(branch.jump, "lineno", None)
    if branch.kind == "decorator":
        second = getattr(branch.place.path[0], "lineno", None)
    elif isinstance(node, ast.Match):
        second = node.cases[branch.way].pattern.lineno if not branch.is_skip else second
    elif isinstance(node, ast.If) and branch.kind == "arm" and branch.way:
        between = range(node.body[-1].end_lineno or 0, node.orelse[0].lineno + 1)
        second = next(
            (n for n in between if source.line(n).lstrip().startswith(("else", "elif"))), None
        )
    return list(dict.fromkeys(filter(None, [branch.line, second])))


def _side(
    party: Party, frame: Frame | None, branch: Branch | None = None, lines: Sequence[int] = ()
) -> Side:
    """Show `lines` of the branch's function, and then `frame`."""
    op, rank = party.op, party.ranks[0]
    site = frame.site(rank) if frame else None
    path = [_indented(branch, line, rank) for line in lines] if branch else []
    if branch and frame and lines and frame.line == branch.place.frame.line and not branch.is_skip:
        site = _indented(branch, branch.place.frame.line, rank)
    where = "exited" if party.has_exited else "elsewhere" if frame else "no call"
    return Side(
        ranks=party.ranks,
        action=_action(op) if op else where,
        payload=describe.payload(op) if op else "",
        size=describe.size(op) if op else "",
        site=site,
        path=tuple(path),
    )


def _indented(branch: Branch, line: int, rank: int) -> Site:
    """Quote a line with its indentation, relative to the branch."""
    source, site = branch.place.source, branch.place.frame_at(line).site(rank)
    depth = _indentation(source.line(line)) - _indentation(source.line(branch.line))
    return replace(site, code=" " * min(depth, _DEEPEST_INDENT) + site.code)


def _action(op: Op) -> str:
    return describe.operation(op) if op.is_p2p else op.kind


def _indentation(line: str) -> int:
    text = line.expandtabs(4)
    return len(text) - len(text.lstrip())
