"""Names a rank that keeps arriving last at collectives, and the time that this costs."""

from collections import Counter, defaultdict
from statistics import median_low
from typing import NamedTuple

from commsan.analysis.describe import distinct
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.backends import traits_of
from commsan.model.finding import Fallout, Finding
from commsan.model.lanes import LaneKey
from commsan.model.ranks import name_ranks
from commsan.model.recording import Lane, RankSummary

_NOTICEABLE_NS = 20_000_000  # a shorter delay is jitter
# A straggler has been last this often, has cost this long and this share of the time observed,
# and has caused this share of all the delay in its group.
_LEAST_DELAYS = 5
_LEAST_COST_NS = 1_000_000_000
_LEAST_SHARE = 0.15
_LEAST_CONSISTENCY = 0.8


class _Counted(NamedTuple):
    """The last collective of a lane that has been counted, and when its last rank arrived."""

    seq: int = 0
    until_ns: int = 0


class _Straggler(NamedTuple):
    share: float
    cost_ns: int
    delays: int
    rank: int
    key: LaneKey


class Stragglers:
    """Adds up delays over the arrivals that the ranks publish, so a cost is a lower bound."""

    def __init__(self) -> None:
        self._counted: dict[LaneKey, _Counted] = defaultdict(_Counted)
        self._observed: Counter[LaneKey] = Counter()
        self._costs: dict[LaneKey, Counter[int]] = defaultdict(Counter)
        self._delays: dict[LaneKey, Counter[int]] = defaultdict(Counter)
        self._spans_stages: dict[LaneKey, bool] = {}  # known once a lane has shown a straggler

    def update(self, recorded: RecordedWorld) -> list[Finding]:
        for key, lanes in recorded.lanes.items():
            name, direction, _, _ = key
            group = None if direction else recorded.groups.get(name)
            if group is None or not recorded.is_counted(name) or self._spans_stages.get(key):
                continue
            if len(lanes) != len(group.ranks) or len(lanes) < 2:
                continue
            has_news = next(iter(lanes.values())).count > self._counted[key].seq
            if has_news and not _hands_out_work(recorded.ranks[min(lanes)], name):
                self._count(recorded, key, lanes)
        return self._findings(recorded)

    def _count(self, recorded: RecordedWorld, key: LaneKey, lanes: dict[int, Lane]) -> None:
        offsets = _clock_offsets(recorded, lanes)
        if offsets is None:
            return
        last_seq, covered = self._counted[key]
        arrivals = [(lane.arrivals, offsets[rank]) for rank, lane in lanes.items()]
        ranks = list(lanes)
        for seq in sorted(seq for seq in lanes[ranks[0]].arrivals if seq > last_seq):
            try:
                times = [each[seq] - offset for each, offset in arrivals]
            except KeyError:
                continue
            latest = max(times)
            if covered and latest > covered:
                self._observed[key] += latest - covered
                # A delay that several buckets share is paid once.
                if latest - max(min(times), covered) > _NOTICEABLE_NS:
                    cost = latest - max(median_low(times), covered)
                    if cost > _NOTICEABLE_NS:
                        self._costs[key][ranks[times.index(latest)]] += cost
                        self._delays[key][ranks[times.index(latest)]] += 1
            last_seq, covered = seq, max(covered, latest)
        self._counted[key] = _Counted(last_seq, covered)

    def _findings(self, recorded: RecordedWorld) -> list[Finding]:
        slow = []
        for key, costs in self._costs.items():
            rank, cost = costs.most_common(1)[0]
            delays = self._delays[key][rank]
            share = cost / self._observed[key]
            is_steady = delays >= _LEAST_DELAYS and cost >= _LEAST_CONSISTENCY * costs.total()
            if is_steady and cost >= _LEAST_COST_NS and share >= _LEAST_SHARE:
                slow.append(_Straggler(share, cost, delays, rank, key))
        # Stages of one pipeline do different work at different times, and so wait by design.
        if new := [each.key for each in slow if each.key not in self._spans_stages]:
            pipelines = _pipelines(recorded)
            for key in new:
                numbers = [pipelines[rank] for rank in recorded.lanes[key] if rank in pipelines]
                self._spans_stages[key] = len(set(numbers)) < len(numbers)
        slow = [each for each in slow if not self._spans_stages[each.key]]
        # A rank that is late because it waited for a slow one elsewhere is not slow itself.
        waiting = {r for each in slow for r in recorded.lanes[each.key] if r != each.rank}
        slow = [each for each in slow if each.rank not in waiting]
        if not slow:
            return []
        share, cost, delays, rank, key = max(slow)
        ranks = tuple(sorted({each.rank for each in slow}))
        runs_ahead = traits_of(recorded.lanes[key][rank].backend).runs_ahead
        verb, whom = "wait" if len(waiting) > 1 else "waits", name_ranks(ranks)
        return [
            Finding(
                cause="process.slow",
                severity="warning",
                certainty="possible" if runs_ahead else "likely",
                summary=f"{name_ranks(ranks, 'keeps', 'keep')} the others waiting, "
                f"for {share:.0%} of the time",
                ranks=ranks,
                hosts=distinct(recorded.ranks[rank].host for rank in ranks),
                context=(f"rank {rank} came last {delays} times, {cost / 1e9:.1f} s late in all",),
                fix=(
                    "Compare its data loading, its extra work and its host's load with a peer's.",
                ),
                fallout=(Fallout(summary=f"{verb} for {whom}", ranks=tuple(sorted(waiting))),),
                attempt=recorded.attempt,
            )
        ]


def _hands_out_work(summary: RankSummary, group: str) -> bool:
    """A server's workers wait in a broadcast for each request, and nobody is late."""
    return {op.kind for op in summary.recent if op.group == group} == {"broadcast"}


def _pipelines(recorded: RecordedWorld) -> dict[int, int]:
    """Number the sets of ranks that messages link, and return the number of each linked rank."""
    links = [
        (rank, peer)
        for (_, direction, peer, _), lanes in recorded.lanes.items()
        if direction == "send"
        for rank in lanes
    ]
    if not links:
        return {}
    import networkx  # slow to import, and needed only once a rank looks slow

    pipelines = networkx.connected_components(networkx.Graph(links))
    return {rank: number for number, ranks in enumerate(pipelines) for rank in ranks}


def _clock_offsets(recorded: RecordedWorld, lanes: dict[int, Lane]) -> dict[int, int] | None:
    """Align hosts' clocks on a moment that all of them shared, or give up."""
    if len({recorded.ranks[rank].host for rank in lanes}) == 1:
        return dict.fromkeys(lanes, 0)
    if any(traits_of(lane.backend).runs_ahead for lane in lanes.values()):
        return None  # its hosts share no moment, as none of them waits
    for candidates in (lanes, recorded.lanes.get(LaneKey("@init"), {})):
        departures = [candidates[rank].departure if rank in candidates else None for rank in lanes]
        moments = list(filter(None, departures))
        if len(moments) == len(lanes) and len({seq for seq, _ in moments}) == 1:
            times = {rank: time for rank, (_, time) in zip(lanes, moments, strict=True)}
            first = times[min(times)]
            return {rank: time - first for rank, time in times.items()}
    return None
