"""Reads a few ranks' records where their calls have other lines or subjects, within a budget."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.crossings.search import Crossed, Track, find_crossed
from commsan.analysis.crossings.wording import explain
from commsan.analysis.describe import members_of
from commsan.analysis.recordings.comparison import SHARE_OUT, Fetch, Progress
from commsan.analysis.recordings.site_digests import Baseline, Stretch
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.analysis.verdict.observation import CallPlace, Facts, Kind, Observation, observe
from commsan.model.backends import traits_of
from commsan.model.finding import Finding, Gap
from commsan.model.lanes import LaneKey
from commsan.model.ops import RankState
from commsan.model.recording import Lane

_TRACKS_READ = 8  # in one group
_READS_AT_ONCE, _READS_PER_S = 32.0, 0.5  # of one rank's records, for the whole world
_CONTEXT_OPS, _LONGEST_STRETCH = 256, 20_000
_WARNINGS_KEPT = 4
_STUCK_S = 1.0
_ERROR = "error"  # the name of the one error among what was found


@dataclass
class _Progress(Progress):
    baseline: Baseline = field(default_factory=Baseline)
    parties: int = 0
    reads: int = 0
    is_shifted: bool = False  # so the lines of all later calls differ
    is_unread: bool = False  # subjects differ in calls that were not read

    def is_suspect(self, stretch: Stretch) -> bool:
        return stretch.subjects_differ or (len(stretch.alike) > 1 and not self.is_shifted)


class _Suspect(NamedTuple):
    key: LaneKey
    stretch: Stretch
    counts: tuple[int, ...]  # at which the ranks are stuck, if it is the calls that only some made


class _Found(NamedTuple):
    observation: Observation
    place: CallPlace
    is_whole: bool  # every rank of the group had made the call


class SiteReview:
    """Finds calls that agree in their arguments, and serve other modules or come from other lines.

    Many jobs differ in their lines on purpose, in every call. So one rank is read for all that
    have its digests, a group is read less and less often, and groups that are alike only once.
    """

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._progress: dict[LaneKey, _Progress] = defaultdict(_Progress)
        self._budget, self._counted_at = _READS_AT_ONCE, 0.0
        self._found: dict[object, _Found] = {}

    def observations(self, recorded: RecordedWorld, now: float, final: bool) -> list[Observation]:
        """After the first error the results are wrong already, and nothing more is looked for."""
        earned = _READS_AT_ONCE if final else max(now - self._counted_at, 0) * _READS_PER_S
        self._budget, self._counted_at = min(self._budget + earned, _READS_AT_ONCE), now
        is_settled = _ERROR in self._found and self._found[_ERROR].is_whole
        suspects = [] if is_settled else list(self._suspects(recorded, now, final))
        suspects.sort(key=lambda s: (not s.stretch.subjects_differ, self._progress[s.key].reads))
        seen: set[object] = set()
        for key, stretch, counts in suspects:
            progress = self._progress[key]
            likeness = stretch.start, stretch.end, frozenset(stretch.alike)
            if likeness not in seen:
                if self._budget < min(len(stretch.alike), _TRACKS_READ):
                    progress.is_unread |= final and stretch.subjects_differ and bool(stretch.totals)
                    continue
                seen.add(likeness)
                self._examine(recorded, key, stretch)
            progress.note_examination(counts or progress.examined, now)
            progress.baseline.advance(stretch)
        for key in [key for key in self._progress if key not in recorded.lanes]:
            del self._progress[key]  # its group is long gone
        return [each.observation for each in self._found.values()]

    def gaps(self, recorded: RecordedWorld) -> list[Gap]:
        unread = (key.group for key, progress in self._progress.items() if progress.is_unread)
        groups = [recorded.groups[key] for key in unread if key in recorded.groups]
        ranks = tuple(sorted({rank for group in groups for rank in group.ranks}))
        summary = "may have served different modules, in calls whose records were not read"
        is_gap = ranks and _ERROR not in self._found
        return [Gap(summary=summary, ranks=ranks, remedy=SHARE_OUT)] if is_gap else []

    def _suspects(self, recorded: RecordedWorld, now: float, final: bool) -> Iterator[_Suspect]:
        for key, lanes in recorded.lanes.items():
            if key.direction or len(lanes) < 2 or not any(lane.sites for lane in lanes.values()):
                continue
            if not traits_of(next(iter(lanes.values())).backend).communicates:
                continue
            progress = self._progress[key]
            if progress.parties != len(lanes):
                progress.parties, progress.baseline = len(lanes), Baseline()
            counts = tuple(sorted({lane.count for lane in lanes.values()}))
            if counts[-1] <= progress.baseline.seq:
                continue
            is_complete = _has_everyone(recorded, key)
            is_level = is_complete and len(counts) == 1
            is_stuck = not is_level and (final or _are_all_quiet(recorded, lanes))
            if not (is_complete or is_stuck):
                continue
            stretch = progress.baseline.stretch(lanes)
            if not progress.is_suspect(stretch):
                progress.baseline.advance(stretch)
            elif final or is_stuck or now >= progress.due:
                yield _Suspect(key, stretch, ())
            if is_stuck and counts != progress.examined:
                tail = progress.baseline.tail(lanes, stretch.end)
                if progress.is_suspect(tail):
                    yield _Suspect(key, tail, counts)

    def _examine(self, recorded: RecordedWorld, key: LaneKey, stretch: Stretch) -> None:
        progress = self._progress[key]
        *few, most = sorted(stretch.alike.values(), key=lambda ranks: (len(ranks), -min(ranks)))
        start = stretch.start
        if not stretch.subjects_differ:
            start = max(start, stretch.end - _LONGEST_STRETCH)
        tracks = []
        for ranks in (*few[: _TRACKS_READ - 1], most):
            rank, after = min(ranks), {key: max(start - _CONTEXT_OPS, 0)}
            ops, _ = self._fetch(recorded.nodes[rank], recorded.ranks[rank], after)
            exact = (replace(op, rank=rank) if op.rank != rank else op for op in ops)
            calls = {op.seq or 0: op for op in exact if recorded.has_exact_place(op)}
            is_gone = recorded.is_counted(key.group) and start + 1 not in calls
            progress.is_unread |= is_gone and stretch.subjects_differ and bool(stretch.totals)
            tracks.append(Track(tuple(ranks), calls))
        self._budget -= len(tracks)
        progress.reads += 1
        is_whole = bool(stretch.totals) and _has_everyone(recorded, key)
        for number, crossed in enumerate(find_crossed(recorded.world({}).read_python, tracks)):
            is_wanted = crossed.crossing.way != "order" or number < _WARNINGS_KEPT
            # Beyond the stretch, the ranks that were not read may have done otherwise.
            if is_wanted and crossed.crossing.seq <= stretch.end:
                self._keep(recorded, tracks, crossed, is_whole)

    def _keep(
        self, recorded: RecordedWorld, tracks: list[Track], crossed: Crossed, is_whole: bool
    ) -> None:
        """What was found before all of a group's ranks had come that far is judged again."""
        way, place = crossed.crossing.way, CallPlace.of(crossed.crossing.pair)
        progress = self._progress[LaneKey(place.group)]
        if way != "subjects" and progress.is_shifted:
            return
        progress.is_shifted |= way == "shift" and is_whole
        world = recorded.world(_states(recorded, tracks, place.seq))
        finding = explain(world, crossed, len(members_of(world, place.group) or world.ranks))
        facts = Facts(crossed_at=place, may_stay_crossed=way != "order")
        name = _ERROR if way == "subjects" else _cause_of(finding)
        if known := self._found.get(name):
            is_again = known.place[:2] == place[:2] and not known.is_whole
            is_wanted = is_again or (name == _ERROR and place.is_before(known.place))
        else:
            is_wanted = name == _ERROR or len(self._found) < _WARNINGS_KEPT
        if is_wanted:
            self._found[name] = _Found(observe(finding, Kind.CROSSED_CALLS, facts), place, is_whole)


def _states(recorded: RecordedWorld, tracks: list[Track], seq: int) -> dict[int, RankState]:
    """Only the ranks that were read have the calls that led up to a crossing."""
    states: dict[int, RankState] = {}
    for ranks, calls in tracks:
        states |= {rank: RankState(rank=rank, host=recorded.ranks[rank].host) for rank in ranks}
        ops = tuple(filter(None, map(calls.get, range(seq - _CONTEXT_OPS, seq + 1))))
        states[min(ranks)] = replace(states[min(ranks)], ops=ops)
    return states


def _cause_of(warning: Finding) -> object:
    """Return the statement that parted the ranks if it is known, and else their two lines."""
    lead = [(site.file, site.line) for site in warning.sites[:2]]
    return lead[0] if warning.sites[0].label else frozenset(lead)


def _has_everyone(recorded: RecordedWorld, key: LaneKey) -> bool:
    group = recorded.groups.get(key.group)
    return group is None or len(recorded.lanes[key]) >= len(group.ranks)


def _are_all_quiet(recorded: RecordedWorld, lanes: Mapping[int, Lane]) -> bool:
    return all(recorded.ranks[rank].quiet_s > _STUCK_S for rank in lanes)
