"""Which side of a split is at fault, and whether the evidence admits another reading."""

from commsan.analysis.branches.splits import Party, Split


def at_fault(split: Split, blamed: tuple[int, ...]) -> tuple[int, ...]:
    """`blamed` are the ranks that the calls alone point to, which may be both sides."""
    is_tie = {*split.inside.ranks, *split.outside.ranks} <= set(blamed)
    party = _by_the_source(split) or (_by_habit(split) if is_tie else None)
    return party.ranks if party else blamed


def _by_the_source(split: Split) -> Party | None:
    branch, inside, outside = split.branch, split.inside, split.outside
    if split.waiting:
        return None if branch.kind == "loop" else outside
    if inside.op and inside.op.is_p2p and branch.kind != "loop":
        return inside  # the message that the other end does not expect
    if branch.kind == "loop" or not (branch.is_on_rank or branch.kind == "handler"):
        return None
    if len(inside.ranks) != len(outside.ranks):
        return min(inside, outside, key=lambda party: len(party.ranks))
    if (admits_most := branch.admits_most()) is not None:
        return outside if admits_most else inside
    if split.opposite and not branch.is_skip:
        return None
    return outside if branch.is_skip else inside


def _by_habit(split: Split) -> Party | None:
    """Of two ranks, the one that has departed from what both did before is at fault."""
    branch, inside, outside = split.branch, split.inside, split.outside
    if branch.kind == "loop":
        return None
    if branch.is_skip:
        return outside
    usual, then = outside.times_at(inside.frames), outside.times_at(outside.frames)
    if usual and usual >= then:
        return outside
    is_new = not usual and not inside.times_at(inside.frames)
    return inside if is_new and inside.times_at(outside.frames) else None


def is_certain(split: Split, ranks: tuple[int, ...]) -> bool:
    """Tell whether the stacks show the split. Elsewhere it is the best of several readings."""
    if split.waiting:
        return False
    if split.branch.kind == "loop":
        return split.outside.has_taken(split.branch) and not split.may_have_come_round
    if split.opposite and split.outside.has_exited:
        return True
    is_vote = len(split.inside.ranks) != len(split.outside.ranks)
    is_singled_out = split.branch.admits_most() is not None
    has_both = {*split.inside.ranks, *split.outside.ranks} <= set(ranks)
    return split.is_decided and (is_vote or is_singled_out or has_both)
