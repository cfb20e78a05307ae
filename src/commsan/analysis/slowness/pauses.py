"""Pauses that come again and again: checkpoints, evaluation and garbage collection."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from itertools import pairwise
from math import comb
from statistics import fmean, median_low

from commsan.analysis.slowness.activities import COLLECTOR, activity_of
from commsan.analysis.slowness.cause import Cause
from commsan.analysis.slowness.lines import awaits_device
from commsan.model.frames import path_of
from commsan.model.hot_lines import Stack
from commsan.model.pace import PAUSES_OF_A_KIND, Pace, Pause
from commsan.model.timing import TimeSource

_Seen = list[tuple[int, Pause]]  # by rank
_LONG_S = 1.0  # two pauses this long at one line are no accident
_PERIOD_ERROR = 0.15
_MOST_CHANCE, _CHANCE_OF_A_LIKE_GAP = 0.05, 0.25


def repeated_pauses(paces: Mapping[int, Pace], source: TimeSource) -> list[Cause]:
    causes: list[Cause] = []
    explained: set[int] = set()
    found = [(seen, _cause(seen, paces, source)) for seen in _by_line(paces)]
    # On a host that runs ahead, the ranks that wait for a pause seem to have one of their own.
    ranked = sorted(
        ((seen, cause) for seen, cause in found if cause),
        key=lambda each: (len(each[1].ranks) * (source == "launch"), -each[1].saved_s),
    )
    for seen, cause in ranked:
        steps = {pause.step for _, pause in seen}
        if len(steps & explained) <= len(steps) / 2:
            causes.append(cause)
            explained |= steps
    return causes


def _by_line(paces: Mapping[int, Pace]) -> list[_Seen]:
    alike: dict[Hashable, _Seen] = defaultdict(list)
    for rank, pace in paces.items():
        for pause in pace.pauses:
            alike[pause.has_collected or path_of(_own(pause))[:1]].append((rank, pause))
    # A short pause can fall between two samples, and a collection that has just missed one too.
    unsampled = alike.pop((), [])
    for rank, pause in unsampled:
        like = (
            seen
            for seen in alike.values()
            if any(r == rank and 0.5 < each.extra_s / pause.extra_s < 2 for r, each in seen)
        )
        (max(like, key=len, default=None) or alike[()]).append((rank, pause))
    return [_with_companions(seen, paces) for seen in alike.values()]


def _with_companions(seen: _Seen, paces: Mapping[int, Pace]) -> _Seen:
    """Each rank takes a pause's branch from its own few samples, so two may differ on one pause."""
    places = {(pause.step, path_of(pause.frames)[-1]) for _, pause in seen if path_of(pause.frames)}
    steps, known = {step for step, _ in places}, {(rank, pause.step) for rank, pause in seen}
    others = ((rank, each) for rank, pace in paces.items() for each in pace.pauses)
    return seen + [
        (rank, pause)
        for rank, pause in others
        if pause.step in steps and (rank, pause.step) not in known
        if any((pause.step, line) in places for line in path_of(pause.frames)[-1:])
    ]


def _own(pause: Pause) -> Stack:
    frames = pause.frames
    return frames[: frames.index(pause.branch) + 1] if pause.branch in frames else ()


def _cause(seen: _Seen, paces: Mapping[int, Pace], source: TimeSource) -> Cause | None:
    costs: dict[int, float] = defaultdict(float)
    for _, pause in seen:
        costs[pause.step] = max(costs[pause.step], pause.extra_s)
    steps = sorted(costs)
    if len(steps) < 2:
        return None
    often = Counter(rank for rank, _ in seen)
    regulars = tuple(sorted(rank for rank, count in often.items() if count >= 0.7 * len(steps)))
    frames = Counter(_own(pause) for _, pause in seen if pause.branch).most_common(1)
    line = frames[0][0] if frames else ()
    is_collector = seen[0][1].has_collected or activity_of(line) == COLLECTOR
    gaps = [later - earlier for earlier, later in pairwise(steps)]
    period, extra = median_low(gaps), fmean(costs.values())
    like_gaps = sum(abs(gap - period) <= _PERIOD_ERROR * period for gap in gaps)
    is_periodic = like_gaps > 0.7 * len(gaps)
    is_minority = 0 < len(regulars) <= len(paces) / 2
    if len(steps) == 2:
        counts = bool(regulars and line) and min(costs.values()) >= _LONG_S and period > 2
    else:
        has_one_source = is_minority and bool(line) and len(steps) > 3
        counts = is_collector or (is_periodic and bool(regulars)) or has_one_source
        if is_minority and not is_collector and not activity_of(line):
            # Where every rank has a long batch now and then, one of them has the most by chance.
            own = len({pause.step for rank, pause in seen if rank in regulars})
            chance = _chance_of(own, len(steps), len(regulars) / len(paces))
            chance *= _CHANCE_OF_A_LIKE_GAP ** (like_gaps - 1) if is_periodic else 1.0
            counts = counts and chance <= _MOST_CHANCE
    # A host that runs ahead catches up with its device wherever the job reads a value.
    if source == "launch" and not is_collector and not activity_of(line):
        counts = counts and is_minority and bool(line) and not awaits_device(line)
    if not counts:
        return None
    now = max(pace.step for pace in paces.values())
    is_cut = max(often.values()) >= PAUSES_OF_A_KIND
    since = steps[0] if is_cut else min(pace.first_step for pace in paces.values())
    rate = min(1 / fmean(gaps), (len(steps) + 1) / max(now - since, 1))
    is_in_turn = not regulars and len(often) > len(paces) / 2
    return Cause(
        "pause",
        tuple(sorted(often)) if is_collector and not is_in_turn else regulars,
        extra * rate,
        extra_s=extra,
        frames=line,
        is_collector=is_collector,
        is_estimate=source == "launch",
        period=period if is_periodic else 0,
        step=None if is_cut else steps[0],
    )


def _chance_of(own: int, count: int, share: float) -> float:
    """Return how likely some `share` of like ranks is to have `own` or more of `count` pauses."""
    ways = (comb(count, n) * share**n * (1 - share) ** (count - n) for n in range(own, count + 1))
    return sum(ways) / share
