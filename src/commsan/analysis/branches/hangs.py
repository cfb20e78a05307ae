"""Waits for a rank that took another branch, and so will never make the call."""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from commsan.analysis.branches.collectives import earlier_splits
from commsan.analysis.branches.messages import extra_messages, usual_answer
from commsan.analysis.branches.places import calls_in
from commsan.analysis.branches.routes import Branch, twins_of
from commsan.analysis.branches.search import parties_at, party_at
from commsan.analysis.branches.splits import (
    DECIDED,
    LEFT_LOOP,
    PLAUSIBLE,
    Party,
    Split,
    best_first,
    counterparts,
    splits_before,
)
from commsan.analysis.branches.wording import led_by_split
from commsan.analysis.describe import distinct, distinct_sites
from commsan.analysis.grouping import grouped_by
from commsan.analysis.hangs.fallout import fallout
from commsan.analysis.hangs.graph import BlockedOp, WaitGraph
from commsan.model.finding import Finding
from commsan.model.frames import USER, owner
from commsan.model.lanes import CONNECT
from commsan.model.ops import CREATIONS, RankState, World

_CAUSES = ("collective.missing-rank", "p2p.unmatched", "deadlock.cycle", "group.creation-mismatch")
_PLACES_TRIED = 3
_OF_A_CYCLE = 55  # each rank of a cycle is in code of its own, so a vague condition says little


def with_branch(world: World, finding: Finding) -> Finding:
    """Reword a hang, if a branch or a loop has kept the awaited ranks from the call."""
    if finding.severity != "error" or finding.cause not in _CAUSES:
        return finding
    if not any(world.read_python(site.file) for site in finding.sites):
        return finding
    graph = WaitGraph(world)
    shown = (side.ranks[0] for side in finding.sides if side.ranks)
    waits = distinct(blocked for rank in shown for blocked in graph.waits_in.get(rank, ()))
    pairs = [pair for blocked in waits[: 2 * _PLACES_TRIED] for pair in _pairs(graph, blocked)]
    splits = best_first([split for pair in pairs for split in _splits(world, *pair)])
    if not splits:
        return _with_roles(finding, pairs)
    waiting = splits[0].waiting or splits[0].inside
    cause = finding.cause
    if cause == "deadlock.cycle" and waiting.op:
        cause = "p2p.unmatched" if waiting.op.is_p2p else "collective.missing-rank"
    reworded = led_by_split(world, finding, splits, cause)
    if reworded.ranks == finding.ranks:
        return reworded
    return structs.replace(reworded, fallout=fallout(graph, reworded.ranks))


def _pairs(graph: WaitGraph, blocked: BlockedOp) -> Iterator[tuple[Party, Party]]:
    """Yield the ranks that wait in a call, with each set of absent ranks that are in one place."""
    world = graph.world
    states = [world.ranks[rank] for rank in blocked.absent]
    if any(state.status == "died" or state.is_frozen for state in states) or blocked.takes_any:
        return
    places = grouped_by(states, lambda s: next((op.frames for op in s.blocked_in), s.stack))
    largest_first = sorted(places.values(), key=len, reverse=True)
    for alike in largest_first[:_PLACES_TRIED]:
        absent = _absent(world, alike[0])
        # Ranks that still run are seen at any line, but none of them has ended where these have.
        members = alike if absent.op or absent.has_exited else states
        ranks = tuple(sorted(state.rank for state in members))
        yield parties_at(world, blocked.ops)[-1], replace(absent, ranks=ranks)


def _absent(world: World, state: RankState) -> Party:
    if state.blocked_in:
        return party_at(world, state.blocked_in[:1])
    has_exited = state.status == "exited"
    return Party(world.read_python, (state.rank,), state.stack, (), state.ops, has_exited)


def _splits(world: World, waiting: Party, absent: Party) -> list[Split]:
    op = waiting.ops[0]
    if not (absent.op or absent.has_exited):
        return [] if op.is_p2p else _while_it_runs(waiting, absent)
    if op.is_p2p:
        return extra_messages(world, waiting, absent) or _unanswered(waiting, absent)
    if earlier := earlier_splits(world, waiting.ops, absent.ranks):
        return earlier
    splits = splits_before(waiting, absent)
    # Where both arms of an `if` communicate and the ranks are stuck in them, the order is wrong.
    if absent.op and splits and splits[0].opposite and splits[0].branch.kind == "arm":
        return []
    least = _OF_A_CYCLE if absent.op and op.kind not in (*CREATIONS, CONNECT) else PLAUSIBLE
    if splits and splits[0].weight >= least:
        return splits
    return _unanswered(waiting, absent)


def _while_it_runs(waiting: Party, absent: Party) -> list[Split]:
    """The absent ranks may only be slow, so it takes a call that they can never come to."""
    splits = splits_before(waiting, absent)
    if not splits:
        return []
    best, branch = splits[0], splits[0].branch
    if branch.kind == "loop":
        return splits if best.weight == LEFT_LOOP and best.is_past else []
    has_role = any(each.is_on_rank for each in absent.route.branches if each.kind == "arm")
    has_role |= bool(calls_in(twins_of(branch)))  # which they may be yet to come to
    has_met = waiting.times_at(waiting.frames) > 0
    is_lone = best.weight >= DECIDED and branch.admits_most() is False
    return splits[:1] if is_lone and not has_role and not has_met else []


def _unanswered(waiting: Party, absent: Party) -> list[Split]:
    """Find the call with which the absent ranks were to answer, and what kept them from it."""
    answer = usual_answer(waiting, absent)
    frames = answer.frames if answer else ()
    for branch in reversed(waiting.route.branches):
        if not frames and len(lines := counterparts(branch, waiting)) == 1:
            outer = waiting.route.frames[: waiting.route.branches[branch]]
            frames = (branch.place.frame_at(lines[0]), *reversed(outer))
    expected = Party(absent.read, (), frames, (answer,) if answer else ())
    splits = [
        replace(split, waiting=waiting)
        for split in splits_before(expected, absent)
        if split.is_plausible and not _is_role(split, waiting)
    ]
    return splits if frames else []


def _is_role(split: Split, waiting: Party) -> bool:
    """Tell whether a branch is what makes the absent ranks the other end of the call."""
    branch = split.branch
    if branch.kind == "loop":
        return branch.key not in waiting.route.keys or not split.outside.has_taken(branch)
    is_fixed = branch.is_on_rank and branch.admits(split.outside.ranks[0]) is not False
    return bool(waiting.route.opposite(branch)) or (is_fixed and not branch.depends_on_more)


def _with_roles(finding: Finding, pairs: list[tuple[Party, Party]]) -> Finding:
    """Point out the test of the rank that put the absent ranks where they are."""
    for waiting, absent in pairs:
        for branch in filter(_is_users_test, absent.route.branches):
            if branch.key not in waiting.route.keys and not waiting.ops[0].is_p2p:
                frame = branch.place.frame_at(branch.line)
                site = frame.site(absent.ranks[0], "the ranks part here")
                sites = distinct_sites([*finding.sites[:1], site, *finding.sites[1:]])
                return structs.replace(finding, sites=sites)
    return finding


def _is_users_test(branch: Branch) -> bool:
    is_choice = branch.kind in ("arm", "decorator")
    return is_choice and branch.is_on_rank and owner(branch.place.frame.file) == USER
