"""Finds the branch behind a message that one end makes and the other does not expect.

A send and its receive always come from different lines, mostly under a test of the rank. So a
branch counts only if it does more than give a rank its role.
"""

import ast
from collections.abc import Sequence
from dataclasses import replace

from commsan.analysis.branches.search import party_at
from commsan.analysis.branches.splits import (
    DECIDED,
    Party,
    Split,
    splits_before,
    splits_between,
)
from commsan.analysis.describe import distinct
from commsan.model.collectives import kind_of
from commsan.model.frames import path_of
from commsan.model.ops import Op, World
from commsan.model.python_source import last_name

_STACKS_TRIED = 8


def extra_messages(world: World, party: Party, peer: Party) -> list[Split]:
    """Return the branch in which a rank sends or receives out of turn, now or just before."""
    ops = [op for op in party.earlier if op.is_p2p and op.peer in peer.ranks]
    latest = {op.frames: op for op in ops}
    earlier = [party_at(world, [op]) for op in list(latest.values())[-_STACKS_TRIED:]]
    for each in (party, *reversed(earlier)):
        for split in splits_before(each, peer):
            # A call that has gone well before is at fault only if it is not made in every round.
            is_occasional = split.branch.admits(party.ranks[0]) is None
            if _is_more_than_a_role(split) and (is_occasional or not _is_routine(each, party)):
                return [split]
    return []


def _is_routine(each: Party, now: Party) -> bool:
    return each is not now or now.times_at(now.frames) > 0


def _is_more_than_a_role(split: Split) -> bool:
    branch, mine, theirs = split.branch, split.inside.route, split.outside.route
    if split.weight < DECIDED or split.opposite or _is_message(branch.place.call):
        return False
    depth, fork = mine.branches[branch], mine.fork(theirs)
    if any(
        each.is_on_rank and each.kind == "arm" and not each.other_arms and at <= fork
        for each, at in theirs.branches.items()
        if each.key not in mine.keys
    ):
        return False  # the peer has a role of its own, beside this one
    has_role = any(each.is_on_rank and at > depth for each, at in mine.branches.items())
    return has_role or (mine.call is not None and not _is_message(mine.call))


def _is_message(call: ast.Call | None) -> bool:
    name = last_name(call) if call else ""
    return kind_of(name) in ("send", "recv") or "receive" in name


def unusual_messages(world: World, party: Party, peer: Party) -> list[Split]:
    """Compare a call with those that the peer's line has met before, in a loop that both run."""
    if not (party.op and peer.op):
        return []
    met = {op.seq for op in _in_channel(peer.earlier, peer.op) if op.frames == peer.frames}
    usual = [op for op in _in_channel(party.earlier, party.op) if op.seq in met]
    loops = [branch for branch in peer.route.branches if branch.kind == "loop"]
    if not usual or path_of(party.frames) in distinct(path_of(op.frames) for op in usual):
        return []
    if not loops or loops[-1].key not in party.route.keys:
        return []
    before = party_at(world, usual[-1:])
    fork = party.route.fork(before.route)
    for split in splits_between(party, before):
        is_near = split.inside.route.branches[split.branch] <= fork
        if split.is_plausible and is_near and not split.opposite:
            if split.inside is party:
                return [replace(split, outside=peer)]
            return [replace(split, inside=replace(before, ranks=()), waiting=peer)]
    return []


def usual_answer(waiting: Party, absent: Party) -> Op | None:
    """Return the call with which an absent rank has answered this line before."""
    if waiting.op is None:
        return None
    met = {op.seq for op in _in_channel(waiting.earlier, waiting.op) if op.frames == waiting.frames}
    answers = [op for op in _in_channel(absent.earlier, waiting.op) if op.seq in met]
    return answers[-1] if answers else None


def _in_channel(ops: Sequence[Op], like: Op) -> list[Op]:
    return [op for op in ops if op.channel and op.channel == like.channel]
