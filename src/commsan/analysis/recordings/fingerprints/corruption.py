"""Finds the operations whose ranks do not hold the same values afterwards."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from heapq import merge
from itertools import groupby

from commsan.analysis.describe import hosts_of, location, sites_for
from commsan.analysis.recordings.comparison import SHARE_OUT, Progress, SequenceKey, sequences
from commsan.analysis.recordings.fingerprints.wording import message, side
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.analysis.vote import lead_of, minority, parties_by
from commsan.model.backends import traits_of
from commsan.model.digest import MODULUS
from commsan.model.finding import Finding, Gap
from commsan.model.fingerprints import SAME_RESULT_KINDS, FingerprintedOp, LaneFingerprints
from commsan.model.lanes import LaneKey
from commsan.model.ops import World
from commsan.model.ranks import name_ranks
from commsan.model.recording import NodeState, RankSummary
from commsan.model.words import counted

# A rank's operations after the given sequence numbers in the given lanes; all of them for None.
FetchFingerprints = Callable[
    [NodeState, RankSummary, Mapping[LaneKey, int] | None], Iterator[FingerprintedOp]
]

_RANKS_READ = 16
_LONGEST_DELAY = 4096  # a result that is this many operations late will not come
_ROUNDING = 1e-2

Parties = dict[int, LaneFingerprints]


@dataclass
class _Progress(Progress):
    first: list[FingerprintedOp] = field(default_factory=list)  # the first that differs, by rank
    corrupted: int = 0
    unread: tuple[int, ...] = ()  # the ranks, where they differ in records that are gone


class CorruptionSearch:
    """Follows one world, reading full records only where the ranks' digests differ."""

    def __init__(self, fetch: FetchFingerprints) -> None:
        self._fetch = fetch
        self._progress: dict[SequenceKey, _Progress] = defaultdict(_Progress)

    def findings(
        self, recorded: RecordedWorld, world: World, now: float, final: bool
    ) -> list[Finding]:
        lanes = {
            (rank, lane.key): lane
            for rank, summary in recorded.fingerprints.items()
            for lane in summary.lanes
        }
        corrupted = []
        for name, members in sequences(recorded):
            parties = {r: lanes[r, m.key] for r, m in members.items() if (r, m.key) in lanes}
            if len(parties) > 1 and not any(lane.is_unordered for lane in parties.values()):
                group = recorded.groups.get(name.lane.group)
                is_whole = name.sender is not None or not group or len(parties) == len(group.ranks)
                progress = self._progress[name]
                if is_whole or final:
                    self._update(recorded, progress, parties, now, final)
                corrupted += [progress] if progress.first else []
        if not corrupted:
            return []
        first = min(corrupted, key=lambda each: each.first[0].op.time_ns or 0).first
        return [_finding(recorded, world, first, sum(each.corrupted for each in corrupted))]

    def gaps(self) -> list[Gap]:
        return [
            Gap(
                summary="may hold different data after operations whose records are gone",
                ranks=progress.unread,
                remedy=SHARE_OUT,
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
        last_seqs = tuple(lane.last_seq for lane in parties.values())
        if min(last_seqs) <= progress.checked:
            return
        classes, end = _by_digest(parties, progress.checked)
        if len(classes) == 1:
            progress.checked = max(progress.checked, end)
            if not final or end == min(last_seqs):
                return
        if final or (last_seqs != progress.examined and now >= progress.due):
            progress.note_examination(last_seqs, now)
            read = {rank: parties[rank] for rank in _sample(classes)}
            self._examine(recorded, progress, read, min(last_seqs), final)

    def _examine(
        self,
        recorded: RecordedWorld,
        progress: _Progress,
        parties: Parties,
        last_seq: int,
        final: bool,
    ) -> None:
        streams = [
            self._fetch(recorded.nodes[rank], recorded.ranks[rank], {lane.key: progress.checked})
            for rank, lane in parties.items()
        ]
        for seq, found in groupby(merge(*streams, key=_seq), key=_seq):
            calls = list(found)
            is_late = any(
                each.op.kind in SAME_RESULT_KINDS and not each.is_closed for each in calls
            )
            is_late |= len(calls) < len(parties)
            if seq > last_seq or (is_late and not final and last_seq - seq < _LONGEST_DELAY):
                return
            if seq > progress.checked + 1 or len(calls) < 2:
                progress.unread = tuple(parties)
            progress.checked = seq
            if known := _disagreeing(calls):
                progress.first = progress.first or known
                progress.corrupted += 1
        if final and progress.checked < last_seq:
            progress.unread = tuple(parties)


def _seq(each: FingerprintedOp) -> int:
    return each.op.seq or 0


def _by_digest(parties: Parties, checked: int) -> tuple[list[list[int]], int]:
    """Group ranks by their digests after `checked`, and return where those digests end."""
    common = set.intersection(*(set(lane.digests) for lane in parties.values()))
    start, end = max((p for p in common if p <= checked), default=0), max(common, default=0)

    def span(rank: int) -> int:
        return (parties[rank].digests.get(end, 0) - parties[rank].digests.get(start, 0)) % MODULUS

    return parties_by(parties, span), end


def _sample(classes: list[list[int]]) -> list[int]:
    """Read everybody in a small group; else the minority, and enough others to outvote it."""
    ranks = [rank for same in classes for rank in same]
    if len(ranks) <= _RANKS_READ:
        return ranks
    few = ranks[: _RANKS_READ // 4]
    return few + ranks[len(few) - _RANKS_READ :]


def _disagreeing(calls: list[FingerprintedOp]) -> list[FingerprintedOp]:
    """Return the ranks' calls if their values differ in a way that no backend allows."""
    known = [each for each in calls if each.op.kind in SAME_RESULT_KINDS and each.shared_value]
    values = [each.shared_value for each in known if each.shared_value]
    if len({value.hash for value in values}) < 2 or len(set(map(_layout, known))) > 1:
        return []  # calls that do not fit each other are the matcher's to report
    op = known[0].op
    if op.kind == "all_reduce":
        # NaN has many bit patterns, and other libraries let each rank add up in its own order.
        if len({value.non_finite for value in values}) == 1 and values[0].has_nan:
            return []
        is_close = all(math.isclose(c.norm, values[0].norm, rel_tol=_ROUNDING) for c in values)
        if is_close and not traits_of(op.backend).has_known_arithmetic:
            return []
    return sorted(known, key=lambda each: (each.op.kind != "send", each.op.rank))


def _layout(each: FingerprintedOp) -> object:
    op = each.op
    tensors = op.inputs if op.kind == "send" else op.outputs
    call = None if op.is_p2p else (op.kind, op.peer, op.reduce_op)
    return call, tuple((tensor.dtype, tensor.numel) for tensor in tensors or ())


def _finding(
    recorded: RecordedWorld, world: World, calls: list[FingerprintedOp], count: int
) -> Finding:
    op = calls[0].op
    classes = parties_by(calls, lambda each: each.shared_value and each.shared_value.hash)
    odd = calls
    if op.is_p2p:
        summary = f"{message(op)} arrived with other values than were sent"
    elif lead_of(classes):
        odd = minority(classes)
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
        step=op.step or None,
        context=(location(world, op), *others),
        sites=sites_for([each.op for each in (*odd, *calls)]),
        sides=tuple(
            side(same[0].op, same[0].shared_value, ranks=tuple(each.op.rank for each in same))
            for same in classes
        ),
        fix=(
            "Look for anything that writes, frees or reuses these buffers between the call and "
            "its wait: `.data`, NumPy, another thread or another stream.",
            "Run with `--protect`: if that cures it, a send buffer is at fault.",
            "If it stays with one host or link whatever the job, test that with `commsan probe`.",
        ),
    )
