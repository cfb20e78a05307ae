"""Finds the operations whose parties do not hold the same values afterwards."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from heapq import merge
from itertools import groupby

from commsan.analysis.describe import hosts_of, place, sites_for
from commsan.analysis.recordings.comparison import sequences
from commsan.analysis.recordings.fingerprints.wording import message, side
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.backends import traits_of
from commsan.model.digest import MODULUS
from commsan.model.finding import Finding, Gap
from commsan.model.fingerprints import AGREED, FingerprintedOp, LaneFingerprints
from commsan.model.ops import World
from commsan.model.ranks import name_ranks
from commsan.model.recording import LaneKey, NodeState, RankSummary
from commsan.model.words import counted

# A rank's operations past the given places in the given lanes; all of them for None.
FetchFingerprints = Callable[
    [NodeState, RankSummary, Mapping[LaneKey, int] | None], Iterator[FingerprintedOp]
]

_RANKS_READ = 16
_LONGEST_REST_S = 30.0
_LONGEST_FLIGHT = 4096  # a result that is this many operations late will not come
_ROUNDING = 1e-2

Parties = dict[int, LaneFingerprints]


@dataclass
class _Progress:
    settled: int = 0  # up to this place all parties agree, or have been examined
    examined: tuple[int, ...] = ()
    rest_s: float = 0.5
    due: float = 0.0
    first: list[FingerprintedOp] = field(default_factory=list)
    spoiled: int = 0
    unread: tuple[int, ...] = ()  # the ranks, where they differ in records that are gone


class Corruptions:
    """Follows one world, reading full records only where the ranks' digests differ."""

    def __init__(self, fetch: FetchFingerprints) -> None:
        self._fetch = fetch
        self._progress: dict[tuple[LaneKey, int], _Progress] = defaultdict(_Progress)

    def findings(
        self, recorded: RecordedWorld, world: World, now: float, final: bool
    ) -> list[Finding]:
        lanes = {
            (rank, lane.key): lane
            for rank, summary in recorded.ranks.items()
            for lane in (summary.fingerprints.lanes if summary.fingerprints else ())
        }
        spoiled = []
        for name, members in sequences(recorded):
            parties = {r: lanes[r, m.key] for r, m in members.items() if (r, m.key) in lanes}
            if len(parties) > 1 and not any(lane.is_unordered for lane in parties.values()):
                group = recorded.groups.get(name[0][0])
                is_whole = name[0][1] or final or not group or len(parties) == len(group.ranks)
                progress = self._progress[name]
                if is_whole:
                    self._update(recorded, progress, parties, now, final)
                spoiled += [progress] if progress.first else []
        if not spoiled:
            return []
        first = min(spoiled, key=lambda each: each.first[0].op.time_ns or 0).first
        return [_finding(recorded, world, first, sum(each.spoiled for each in spoiled))]

    def gaps(self) -> list[Gap]:
        return [
            Gap(
                summary="may hold different data after operations whose records are gone",
                ranks=progress.unread,
                remedy="Give every node the same --out, so that a difference is seen as it occurs.",
            )
            for progress in self._progress.values()
            if progress.unread and not progress.first
        ]

    def _update(
        self,
        recorded: RecordedWorld,
        progress: _Progress,
        parties: Parties,
        now: float,
        final: bool,
    ) -> None:
        reaches = tuple(lane.reach for lane in parties.values())
        if min(reaches) <= progress.settled:
            return
        camps, end = _camps(parties, progress.settled)
        if len(camps) == 1:
            progress.settled = max(progress.settled, end)
            if not final or end == min(reaches):
                return
        if final or (reaches != progress.examined and now >= progress.due):
            progress.examined, progress.due = reaches, now + progress.rest_s
            progress.rest_s = min(2 * progress.rest_s, _LONGEST_REST_S)
            read = {rank: parties[rank] for rank in _sample(camps)}
            self._examine(recorded, progress, read, min(reaches), final)

    def _examine(
        self,
        recorded: RecordedWorld,
        progress: _Progress,
        parties: Parties,
        reach: int,
        final: bool,
    ) -> None:
        streams = [
            self._fetch(recorded.nodes[rank], recorded.ranks[rank], {lane.key: progress.settled})
            for rank, lane in parties.items()
        ]
        for position, found in groupby(merge(*streams, key=_place), key=_place):
            calls = list(found)
            is_late = any(each.op.kind in AGREED and not each.is_closed for each in calls)
            is_late |= len(calls) < len(parties)
            if position > reach or (is_late and not final and reach - position < _LONGEST_FLIGHT):
                return
            if position > progress.settled + 1 or len(calls) < 2:
                progress.unread = tuple(parties)
            progress.settled = position
            if claimants := _disagreeing(calls):
                progress.first = progress.first or claimants
                progress.spoiled += 1
        if final and progress.settled < reach:
            progress.unread = tuple(parties)


def _place(each: FingerprintedOp) -> int:
    return each.op.seq or 0


def _camps(parties: Parties, settled: int) -> tuple[list[list[int]], int]:
    """Sort ranks by their digests past `settled`, and say how far those reach."""
    common = set.intersection(*(set(lane.digests) for lane in parties.values()))
    start, end = max((p for p in common if p <= settled), default=0), max(common, default=0)
    camps: dict[int, list[int]] = defaultdict(list)
    for rank, lane in parties.items():
        camps[(lane.digests.get(end, 0) - lane.digests.get(start, 0)) % MODULUS].append(rank)
    return sorted(camps.values(), key=len), end


def _sample(camps: list[list[int]]) -> list[int]:
    """Read everybody in a small group; else the minority, and enough others to outvote it."""
    ranks = [rank for camp in camps for rank in camp]
    if len(ranks) <= _RANKS_READ:
        return ranks
    few = ranks[: _RANKS_READ // 4]
    return few + ranks[len(few) - _RANKS_READ :]


def _disagreeing(calls: list[FingerprintedOp]) -> list[FingerprintedOp]:
    """Return the parties with a claim, if those differ in a way that no backend's may."""
    claimants = [each for each in calls if each.op.kind in AGREED and each.claim]
    claims = [each.claim for each in claimants if each.claim]
    if len({claim.hash for claim in claims}) < 2 or len(set(map(_layout, claimants))) > 1:
        return []  # calls that do not fit each other are the matcher's to report
    op = claimants[0].op
    if op.kind == "all_reduce":
        # NaN has many spellings, and other libraries let each rank add up in its own order.
        if len({claim.non_finite for claim in claims}) == 1 and claims[0].has_nan:
            return []
        is_close = all(math.isclose(c.norm, claims[0].norm, rel_tol=_ROUNDING) for c in claims)
        if is_close and not traits_of(op.backend).has_known_arithmetic:
            return []
    return sorted(claimants, key=lambda each: (each.op.kind != "send", each.op.rank))


def _layout(each: FingerprintedOp) -> object:
    op = each.op
    tensors = op.inputs if op.kind == "send" else op.outputs
    call = None if op.is_p2p else (op.kind, op.peer, op.reduce_op)
    return call, tuple((tensor.dtype, tensor.numel) for tensor in tensors or ())


def _finding(
    recorded: RecordedWorld, world: World, calls: list[FingerprintedOp], count: int
) -> Finding:
    op = calls[0].op
    alike: dict[str, list[FingerprintedOp]] = defaultdict(list)
    for each in calls:
        alike[each.claim.hash if each.claim else ""].append(each)
    camps = sorted(alike.values(), key=len)
    odd = calls
    if op.is_p2p:
        summary = f"{message(op)} arrived with other values than were sent"
    elif len(camps[-1]) > len(camps[-2]):
        odd = [each for camp in camps[:-1] for each in camp]
        who = name_ranks((each.op.rank for each in odd), "holds", "hold")
        summary = f"{who} another result of {message(op)} than the other ranks"
    else:
        summary = f"{name_ranks(e.op.rank for e in odd)} disagree on the result of {message(op)}"
    ranks = tuple(sorted({each.op.rank for each in odd}))
    # Traffic that we do not see could shift the order, and a device's streams are the job's own.
    traits = traits_of(op.backend)
    is_sure = (
        traits.has_known_arithmetic
        and not traits.runs_ahead
        and not any(recorded.ranks[e.op.rank].unseen for e in calls)
    )
    others = [f"it is the first of {counted(count, 'such operation')}"] if count > 1 else []
    return Finding(
        cause="data.corrupted",
        severity="error",
        certainty="proven" if is_sure else "likely",
        summary=summary,
        ranks=ranks,
        hosts=hosts_of(world, ranks),
        attempt=recorded.attempt,
        context=(place(world, op), *others),
        sites=sites_for([each.op for each in (*odd, *calls)]),
        sides=tuple(
            side(camp[0].op, camp[0].claim, ranks=tuple(each.op.rank for each in camp))
            for camp in camps
        ),
        fix=(
            "Look for anything that writes, frees or reuses these buffers between the call and "
            "its wait: `.data`, NumPy, another thread or another stream.",
            "Run with `--protect`: if that cures it, a send buffer is at fault.",
            "If it stays with one host or link whatever the job, test that with `commsan probe`.",
        ),
    )
