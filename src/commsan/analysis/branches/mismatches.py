"""Calls that clash because they come from different places: then the place is the fault."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.branches.collectives import (
    come_from_different_places,
    earlier_splits,
)
from commsan.analysis.branches.messages import extra_messages, unusual_messages
from commsan.analysis.branches.search import parties_at, party_at
from commsan.analysis.branches.splits import DECIDED, Party, Split, best_first, splits_between
from commsan.analysis.branches.wording import from_different_places, led_by_split
from commsan.analysis.matching.mismatches import Mismatch
from commsan.model.finding import Finding
from commsan.model.ops import CREATIONS, Op, World


def with_branch(world: World, finding: Finding, mismatches: Sequence[Mismatch]) -> Finding:
    """Reword the finding of some mismatches, if a branch or a loop put the ranks out of step."""
    first = mismatches[0]
    if finding.severity != "error":
        return finding
    if first.first.is_p2p:
        splits = _of_message(world, *(party_at(world, ops) for ops in first.parties))
        return led_by_split(world, finding, splits, "p2p.unmatched") if splits else finding
    cause = "collective.op-mismatch"
    if any(party[0].kind in CREATIONS for party in first.parties):
        cause = finding.cause
    *few, most = parties_at(world, _first_of_each_rank(mismatches))
    apart = [each for each in few if _clash(first, each, most)]
    strangers = [each for each in apart if come_from_different_places(world, each, most)]
    splits = best_first([split for each in strangers for split in splits_between(each, most)])
    splits = splits if splits and splits[0].is_plausible else []
    odd = (strangers or apart or [party_at(world, first.parties[0])])[0]
    others = most.ranks if apart else tuple(op.rank for op in first.parties[-1])
    earlier = earlier_splits(world, odd.ops, others)
    if earlier and not (splits and earlier[0].weight < DECIDED <= splits[0].weight):
        splits = earlier
    if splits:
        return led_by_split(world, finding, splits, cause)
    if strangers and finding.cause != cause:
        return replace(from_different_places(finding, strangers[0], most), cause=cause)
    return finding


def _first_of_each_rank(mismatches: Sequence[Mismatch]) -> list[Op]:
    """The same fault may show in each group of one kind."""
    ops = (op for mismatch in reversed(mismatches) for op in mismatch.ops)
    return list({op.rank: op for op in ops}.values())


def _clash(mismatch: Mismatch, one: Party, other: Party) -> bool:
    """A broadcast's root has a line of its own, also where it agrees with most of the others."""
    key = mismatch.key
    return key is None or {key(op) for op in one.ops} != {key(op) for op in other.ops}


def _of_message(world: World, sender: Party, receiver: Party) -> list[Split]:
    for search in (extra_messages, unusual_messages):
        if splits := search(world, sender, receiver) or search(world, receiver, sender):
            return splits
    return []
