"""Finds the causes of a job's slowness, and lists them by what it would gain without each."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace as with_fields
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.slowness.cause import Cause
from commsan.analysis.slowness.choice import excess_work
from commsan.analysis.slowness.heavy_stage import heavy_stage
from commsan.analysis.slowness.history import StepHistory, pace_of, recent_work
from commsan.analysis.slowness.launches import late_host
from commsan.analysis.slowness.lines import line_since
from commsan.analysis.slowness.links import slow_link
from commsan.analysis.slowness.onset import ordinary_steps, slowed
from commsan.analysis.slowness.overview import timing_of, transfer_times
from commsan.analysis.slowness.pauses import repeated_pauses
from commsan.analysis.slowness.preparation import Prepared, prepare
from commsan.analysis.slowness.replay import Replay
from commsan.analysis.slowness.slow_ranks import slow_rank_causes, slow_ranks
from commsan.analysis.slowness.uneven import slowdown_of, uneven_work
from commsan.analysis.slowness.window import Window
from commsan.analysis.slowness.wording import Setting, finding_of
from commsan.model.finding import Finding
from commsan.model.pace import Pace
from commsan.model.timing import Slowness, Timing
from commsan.model.tracks import Timeline

LEAST_GAIN = 1.1
# Before it has cost this long, a cause may be a part of starting up, or chance.
LEAST_LOST_S = 1.0
_LEAST_LOST_BY_KIND_S = {"stage": 2.0, "uneven": 2.0, "pause": 2.0, "slowed": 2.0}
_LEAST_LOST_IF_STARVED_S = 10.0  # other processes come and go
_SHORTEST_SHARE = 0.001  # of a step, that is left when a cause is gone


class SlownessVerdict(NamedTuple):
    findings: list[Finding]
    timing: Timing | None
    steps: range = range(0)  # those that were replayed
    transfers: Mapping[int, float] = {}


def explain_slowness(
    timeline: Timeline, paces: Mapping[int, Pace] | None = None
) -> SlownessVerdict:
    """`paces` cover the whole run and all ranks. Without them, only the tracks are known."""
    prepared = prepare(timeline)
    timeline, source = prepared.timeline, timeline.source
    hides_waits = any(pace.hides_waits for pace in (paces or {}).values())
    if prepared.is_inferred or not any(pace.totals for pace in (paces or {}).values()):
        paces = {r: pace_of(track, source != "device") for r, track in timeline.tracks.items()}
    history = StepHistory(paces or {})
    if not history.size:
        return SlownessVerdict([], None)
    pauses = repeated_pauses(history.paces, source)
    onset, since = slowed(history, source != "launch") or (None, 0)
    first_step = history.first_step_of(since)
    replay = prepared.replay(first_step)
    window, pauses = _window(prepared, replay, pauses) if replay else (None, pauses)
    steady = _steady_causes(window, prepared, history, hides_waits) if window else []
    if onset:
        steady = _with_onset(steady, onset, window)

    # The replayed steps stand for the job as it now runs, pauses apart.
    usual_s = window.step_s if window else fmean(ordinary_steps(history)[since:][-16:])
    step_s = usual_s + sum(pause.saved_s for pause in pauses)
    paused = min(sum(pause.saved_s / pause.extra_s for pause in pauses), 1.0)
    for cause in steady:
        cause.saved_s += paused * (min(cause.saved_if_paused_s, cause.saved_s) - cause.saved_s)
    steps, all_steps = (history.step - first + 1 for first in (first_step, history.first))
    setting = Setting(timeline, step_s, prepared.is_inferred, window, hides_waits)
    findings = [
        finding_of(_as_host(cause, timeline), _cost(cause, step_s), setting)
        for cause in sorted([*pauses, *steady], key=lambda cause: -cause.saved_s)
        if _matters(cause, step_s, all_steps if cause in pauses else steps)
    ]
    is_split = window and source != "launch" and len(window.timeline.tracks) > 1
    transfers = transfer_times(window) if window and is_split else {}
    timing = timing_of(history.paces, source, transfers)
    slowdown = round(slowdown_of(window), 3) if window and is_split else None
    timing = timing and replace(timing, is_inferred=prepared.is_inferred, slowdown=slowdown)
    return SlownessVerdict(findings, timing, replay.steps if replay else range(0), transfers)


def _window(prepared: Prepared, replay: Replay, pauses: list[Cause]) -> tuple[Window, list[Cause]]:
    """Return the window, and the pauses that are not a part of something that it shows better."""

    def window_with(some: list[Cause]) -> Window:
        lengths = [pause.extra_s for pause in some]
        return Window(prepared.timeline, replay, lengths, prepared.is_inferred)

    if prepared.timeline.source == "launch":
        return window_with(pauses), pauses
    # Collections that come in most steps stand out in few, so only a replay counts them all.
    if (others := [pause for pause in pauses if not pause.is_collector]) != pauses:
        window = window_with(others)
        if (uneven := uneven_work(window, ())) and uneven.is_collector:
            return window, others
    window = window_with(pauses)
    # A slow rank's worst steps, at the line where it is always slow, are no second cause.
    if irregular := [pause for pause in pauses if pause.frames and not pause.period]:
        slow = {(c.ranks, c.frames[:1]) for c in slow_rank_causes(window, slow_ranks(window))}
        if same := [pause for pause in irregular if (pause.ranks, pause.frames[:1]) in slow]:
            pauses = [pause for pause in pauses if pause not in same]
            window = window_with(pauses)
    return window, pauses


def _steady_causes(
    window: Window, prepared: Prepared, history: StepHistory, hides_waits: bool
) -> list[Cause]:
    found: list[Cause | None] = []
    if window.timeline.source != "launch":
        slow = slow_ranks(window)
        found += (_with_the_rest(c, window, history) for c in slow_rank_causes(window, slow))
        found += heavy_stage(window, slow), uneven_work(window, slow)
        found.append(slow_link(window))
    causes = [cause for cause in found if cause]
    for cause in causes:
        if cause.work and window.may_overlap:
            cause.extra_s = min(cause.extra_s, window.taken_s(cause.work))
    _look_behind(window, [cause for cause in causes if cause.work])
    is_explained = any(_gain(cause.saved_s, window.step_s) >= LEAST_GAIN for cause in causes)
    if window.timeline.source == "launch" or (hides_waits and not is_explained):
        causes += filter(None, [late_host(window, prepared.matched, prepared.offsets)])
    return causes


def _look_behind(window: Window, causes: list[Cause]) -> None:
    """Of two causes at once, each may gain nothing for as long as the other stays."""

    def step_without(some: list[Cause]) -> float:
        works = zip(window.events, *(cause.work for cause in some), strict=True)
        less = [max(e.work + sum(own) - len(own) * e.work, 0.0) for e, *own in works]
        return window.step_s - window.saved(less)[0]

    for cause in causes:
        if len(causes) > 1 and _gain(cause.saved_s, window.step_s) < LEAST_GAIN:
            step_s = step_without([other for other in causes if other is not cause])
            cause.behind = step_s, step_s - step_without(causes)


def _with_the_rest(cause: Cause, window: Window, history: StepHistory) -> Cause:
    """Add the ranks that were not replayed, and are as slow."""
    if history.paces.keys() <= window.timeline.tracks.keys():
        return cause
    work = {r: each for r, each in recent_work(history.paces).items() if r in window.stage_of}
    alike = {
        rank
        for rank, excess in excess_work(work, window.stage_of).items()
        if excess and rank not in window.timeline.tracks
        if sorted(excess)[len(excess) // 4] >= cause.extra_s / 2
    }
    return with_fields(cause, ranks=tuple(sorted({*cause.ranks, *alike})))


def _with_onset(steady: list[Cause], onset: Cause, window: Window | None) -> list[Cause]:
    """Make one cause of the slowing and of what has been slow since, if that accounts for it."""
    for cause in sorted(steady, key=lambda cause: -cause.saved_s):
        is_same = bool(set(cause.ranks) & set(onset.ranks)) if onset.ranks else cause.is_estimate
        is_same = is_same or (not onset.ranks and cause.kind in ("link", "uneven"))
        # What costs far more than the slowing did was there before it.
        if is_same and onset.saved_s / 2 <= cause.saved_s <= 2 * onset.saved_s:
            onset = with_fields(onset, within=cause, frames=cause.frames, late_at=cause.late_at)
            onset.ranks = onset.ranks or cause.ranks
            onset.is_starved = cause.is_starved
            return [onset, *(each for each in steady if each is not cause)]
    if window and onset.step:
        onset.frames = line_since(window, onset.ranks, onset.step)
    return [onset, *steady]


def _as_host(cause: Cause, timeline: Timeline) -> Cause:
    """A host is slow where all its ranks are, and other hosts' are not."""
    cause = with_fields(cause, within=cause.within and _as_host(cause.within, timeline))
    on_host = defaultdict(set)
    for rank, host in (timeline.hosts or {r: t.host for r, t in timeline.tracks.items()}).items():
        on_host[host].add(rank)
    hit = [ranks for ranks in on_host.values() if not ranks.isdisjoint(cause.ranks)]
    is_whole = (
        "" not in on_host and len(hit) < len(on_host) and set().union(*hit) == set(cause.ranks)
    )
    if cause.kind == "rank" and is_whole and (cause.is_starved or len(cause.ranks) > len(hit)):
        cause.kind = "host"
    return cause


def _matters(cause: Cause, step_s: float, steps: int) -> bool:
    saved = cause.saved_s
    # Moving layers to other stages makes those longer, and is all that most jobs can do.
    attainable = cause.balanced_s if cause.kind == "stage" else saved
    if cause.behind:
        step_s, saved = cause.behind
        attainable = saved / 2 if cause.kind == "stage" else saved
    least = _LEAST_LOST_BY_KIND_S.get(cause.kind, LEAST_LOST_S)
    least = _LEAST_LOST_IF_STARVED_S if cause.is_starved else least
    return _gain(attainable, step_s) >= LEAST_GAIN and saved * steps >= least


def _cost(cause: Cause, step_s: float) -> Slowness:
    gain = round(_gain(cause.saved_s, step_s), 3)
    return Slowness(kind=cause.kind, gain=gain, step_s=round(cause.saved_s, 6))


def _gain(saved_s: float, step_s: float) -> float:
    return step_s / max(step_s - saved_s, _SHORTEST_SHARE * step_s) if step_s > 0 else 1.0
