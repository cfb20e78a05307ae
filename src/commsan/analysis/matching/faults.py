"""Pair the ranks' operations, and report each fault in which they disagree once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from heapq import heapify, heappop, heappush
from itertools import pairwise

from commsan.analysis.describe import description_of, payload, site_of
from commsan.analysis.matching.mismatches import Clash, compare_collective, compare_message
from commsan.analysis.matching.wording import explain
from commsan.model.finding import Finding
from commsan.model.ops import Channel, Op, World

Collectives = dict[str, dict[int, list[Op]]]


def find_mismatches(world: World) -> list[Finding]:
    """Return the faults in which ranks disagree on an operation, causally first first."""
    return [explain(world, clashes) for clashes in find_faults(world)]


def find_faults(world: World) -> list[list[Clash]]:
    """Return each fault as the clashes that show it, leaving out those that merely follow."""
    faults: dict[Hashable, list[Clash]] = {}
    troubled: set[int] = set()
    derailed: set[int] = set()
    channels: set[Channel] = set()
    for clash in _in_causal_order(list(_clashes(world))):
        ranks = {op.rank for op in clash.ops}
        identity, derails = _identity(world, clash), _derails(clash)
        channel = clash.first.channel
        if not ranks.isdisjoint(derailed):
            derailed |= ranks
            continue
        follows = channel in channels or (derails and not ranks.isdisjoint(troubled))
        if identity in faults or not follows:
            faults.setdefault(identity, []).append(clash)
        if clash.aspect != "view":
            troubled |= ranks
            derailed |= ranks if derails else set()
            channels |= {channel} if channel else set()
    return sorted(faults.values(), key=lambda clashes: clashes[0].aspect == "view")


def _clashes(world: World) -> Iterator[Clash]:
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

    siblings: dict[str, list[str]] = defaultdict(list)
    for key in collectives:
        siblings[description_of(world, key)].append(key)
    siblings[""] = []
    for key, by_seq in collectives.items():
        for seq in sorted(by_seq):
            if len(by_seq[seq]) > 1 and (clash := compare_collective(world, by_seq[seq])):
                others = siblings[description_of(world, key)][:64]
                _break_tie(clash, [collectives[k].get(seq, []) for k in others if k != key])
                yield clash
                if clash.aspect in ("kind", "members"):
                    break
    for pair in ends.values():
        is_pair = len(pair) == 2 and pair["send"].tag == pair["recv"].tag
        if is_pair and (clash := compare_message(pair["send"], pair["recv"])):
            yield clash


def _break_tie(clash: Clash, elsewhere: list[list[Op]]) -> None:
    """Let groups of the same mesh dimension vote, where they all did what one party did."""
    if clash.key is None or len(clash.culprits) < len(clash.ops):
        return
    votes = {clash.key(op) for ops in elsewhere for op in ops} - {None}
    for party in clash.parties:
        if votes == {clash.key(party[0])}:
            clash.parties = [*(other for other in clash.parties if other is not party), party]
            clash.culprits -= {op.rank for op in party}
            clash.certainty = "likely"
            clash.note = f"other groups of this kind did as rank {party[0].rank} did"
            return


def _in_causal_order(clashes: list[Clash]) -> list[Clash]:
    """Sort by each rank's own order, and by the clocks only where that says nothing."""
    by_rank: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for number, clash in enumerate(clashes):
        for op in clash.ops:
            by_rank[op.rank].append((op.index, number))
    later: list[set[int]] = [set() for _ in clashes]
    earlier = [0] * len(clashes)
    for history in by_rank.values():
        for (_, before), (_, after) in pairwise(sorted(history)):
            if before != after and after not in later[before]:
                later[before].add(after)
                earlier[after] += 1
    when = [(max(op.time_ns or 0 for op in c.ops), n) for n, c in enumerate(clashes)]
    ready = [when[number] for number, count in enumerate(earlier) if not count]
    heapify(ready)
    order = []
    while ready:
        order.append(number := heappop(ready)[1])
        for after in later[number]:
            earlier[after] -= 1
            if not earlier[after]:
                heappush(ready, when[after])
    unordered = sorted(when[number] for number, count in enumerate(earlier) if count)
    return [clashes[number] for number in [*order, *(number for _, number in unordered)]]


def _lines(clash: Clash) -> frozenset[tuple[str, int]]:
    sites = (site_of(party[0]) for party in clash.parties)
    return frozenset((site.file, site.line) for site in sites if site)


def _derails(clash: Clash) -> bool:
    """Return whether the ranks may be out of step from here on, as against in step but wrong."""
    if clash.first.is_p2p or clash.aspect == "view":
        return False
    return clash.aspect in ("kind", "members") or len(_lines(clash)) != 1


def _identity(world: World, clash: Clash) -> Hashable:
    behaviours = frozenset((party[0].kind, payload(party[0])) for party in clash.parties)
    return clash.aspect, _lines(clash) or (description_of(world, clash.first.group), behaviours)
