"""Pair the ranks' operations, and report each fault in which they disagree once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from itertools import pairwise

from commsan.analysis.describe import description_of, payload, site_of
from commsan.analysis.grouping import grouped_by
from commsan.analysis.matching.mismatches import Mismatch, compare_collective, compare_message
from commsan.analysis.matching.strides import explain_strides
from commsan.analysis.matching.wording import explain
from commsan.model.finding import Finding
from commsan.model.frames import path_of
from commsan.model.ops import Channel, Op, World

Collectives = dict[str, dict[int, list[Op]]]

_VOTING_GROUPS = 64  # how many groups of one mesh dimension are asked to break a tie


def find_mismatches(world: World) -> list[Finding]:
    """Return the faults in which ranks disagree on an operation, in order of cause and effect."""
    return [
        (explain_strides if mismatches[0].aspect == "strides" else explain)(world, mismatches)
        for mismatches in find_faults(world)
    ]


def find_faults(world: World) -> list[list[Mismatch]]:
    """Return each fault as the mismatches that show it, leaving out those that merely follow."""
    faults: dict[Hashable, list[Mismatch]] = {}
    involved: set[int] = set()
    out_of_step: set[int] = set()
    channels: set[Channel] = set()
    for mismatch in _in_causal_order(list(_mismatches(world))):
        ranks = {op.rank for op in mismatch.ops}
        identity, shifts = _identity(world, mismatch), _shifts_calls(mismatch)
        channel = mismatch.first.channel
        if not ranks.isdisjoint(out_of_step):
            out_of_step |= ranks
            continue
        follows = channel in channels or (shifts and not ranks.isdisjoint(involved))
        if identity in faults or not follows:
            faults.setdefault(identity, []).append(mismatch)
        if mismatch.aspect not in ("view", "strides"):
            involved |= ranks
            out_of_step |= ranks if shifts else set()
            channels |= {channel} if channel else set()
    return sorted(faults.values(), key=lambda mismatches: mismatches[0].aspect == "view")


def _mismatches(world: World) -> Iterator[Mismatch]:
    collectives: Collectives = defaultdict(lambda: defaultdict(list))
    ends: dict[tuple[Channel, int], dict[str, Op]] = defaultdict(dict)
    for rank in sorted(world.ranks):
        for op in world.ranks[rank].ops:
            if op.seq is None:
                continue
            if not op.is_p2p:
                collectives[op.group][op.seq].append(op)
            elif channel := op.channel:
                ends[channel, op.seq][op.kind] = op

    siblings = grouped_by(collectives, lambda key: description_of(world, key))
    siblings[""] = []
    for key, by_seq in collectives.items():
        for seq in sorted(by_seq):
            if len(by_seq[seq]) > 1 and (mismatch := compare_collective(world, by_seq[seq])):
                others = siblings[description_of(world, key)][:_VOTING_GROUPS]
                _break_tie(mismatch, [collectives[k].get(seq, []) for k in others if k != key])
                yield mismatch
                if mismatch.aspect in ("kind", "members"):
                    break
    for pair in ends.values():
        is_pair = len(pair) == 2 and pair["send"].tag == pair["recv"].tag
        if is_pair and (mismatch := compare_message(pair["send"], pair["recv"])):
            yield mismatch


def _break_tie(mismatch: Mismatch, elsewhere: list[list[Op]]) -> None:
    """Let groups of the same mesh dimension vote, where they all did what one party did."""
    if mismatch.key is None or len(mismatch.culprits) < len(mismatch.ops):
        return
    votes = {mismatch.key(op) for ops in elsewhere for op in ops} - {None}
    for party in mismatch.parties:
        if votes == {mismatch.key(party[0])}:
            mismatch.parties = [*(other for other in mismatch.parties if other is not party), party]
            mismatch.culprits -= {op.rank for op in party}
            mismatch.certainty = "likely"
            mismatch.note = f"other groups of this kind did as rank {party[0].rank} did"
            return


def _in_causal_order(mismatches: list[Mismatch]) -> list[Mismatch]:
    """Sort by each rank's own order, and by the clocks only where that says nothing."""
    by_rank: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for number, mismatch in enumerate(mismatches):
        for op in mismatch.ops:
            by_rank[op.rank].append((op.index, number))
    sorter: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(range(len(mismatches)), ()))
    for history in by_rank.values():
        for (_, before), (_, after) in pairwise(sorted(history)):
            if before != after:
                sorter.add(after, before)
    # Ranks may have issued two operations in opposite orders. The rest can still be sorted.
    with suppress(CycleError):
        sorter.prepare()
    times = [max(op.time_ns or 0 for op in mismatch.ops) for mismatch in mismatches]
    ready: list[tuple[int, int]] = []
    order = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heappush(ready, (times[number], number))
        _, earliest = heappop(ready)
        order.append(earliest)
        sorter.done(earliest)
    unordered = sorted(set(range(len(mismatches))) - set(order), key=lambda n: (times[n], n))
    return [mismatches[number] for number in (*order, *unordered)]


def _lines(mismatch: Mismatch) -> frozenset[tuple[str, int]]:
    sites = (site_of(party[0]) for party in mismatch.parties)
    return frozenset((site.file, site.line) for site in sites if site)


def _shifts_calls(mismatch: Mismatch) -> bool:
    """Return whether later calls may be paired wrongly too, because the ranks are out of step."""
    if mismatch.first.is_p2p or mismatch.aspect in ("view", "strides"):
        return False
    return mismatch.aspect in ("kind", "members") or len(_lines(mismatch)) != 1


def are_different_calls(mismatch: Mismatch) -> bool:
    """Tell calls that were not meant to meet from one call with wrong arguments."""
    ops = [party[0] for party in mismatch.parties]
    meanings = {(op.kind, op.subject, path_of(op.frames)) for op in ops}
    return not mismatch.first.is_p2p and mismatch.aspect != "view" and len(meanings) > 1


def _identity(world: World, mismatch: Mismatch) -> Hashable:
    behaviours = frozenset((party[0].kind, payload(party[0])) for party in mismatch.parties)
    group = description_of(world, mismatch.first.group)
    return mismatch.aspect, _lines(mismatch) or (group, behaviours)
