"""How a run stands: the leader's findings, and the nodes' states for all that changes faster."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.describe import distinct, is_setup
from commsan.analysis.dry_run.coverage import coverage_of
from commsan.analysis.dry_run.states import without_side_effects
from commsan.analysis.findings import errors_in, with_note
from commsan.analysis.overview import overview
from commsan.analysis.recordings.call_states import CallStates
from commsan.analysis.recordings.direct_calls import with_direct_calls
from commsan.analysis.recordings.slowness import latest_timing
from commsan.analysis.recordings.standstill import standstill
from commsan.analysis.recordings.states import world_of
from commsan.analysis.recordings.waiting import is_stuck
from commsan.analysis.recordings.worlds import (
    RecordedWorld,
    has_ended_well,
    left_behind,
    recorded_worlds,
)
from commsan.model.finding import Finding, Gap
from commsan.model.news import RunNews
from commsan.model.ops import World
from commsan.model.progress import ENDED, Phase, Progress
from commsan.model.recording import ANY_TAG, NodeState, RankSummary
from commsan.model.report import Report
from commsan.model.words import counted

_EARLIER = "This was in an earlier attempt, and the ranks have been restarted since."
_UNANALYSED = Gap(summary="no findings have been published yet, so nothing has been checked")


def status_of(news: RunNews) -> Report:
    """Of a job that has ended, the report is the leader's last, which may be missing."""
    worlds = recorded_worlds(with_direct_calls(without_side_effects(news.nodes)))
    recorded = max(reversed(worlds), key=_prominence, default=None)
    progress = _counted(news, recorded)
    told = replace(news.report or Report(), findings=news.message.findings if news.message else ())
    gaps = (*news.gaps, *([_UNANALYSED] if worlds and not news.message else []))
    if ending := _ending(news, worlds):
        phase, detail, status = ending
        progress = replace(progress, phase=phase, detail=detail, no_news_s=None)
        return replace(told, progress=progress, job_status=status, gaps=(*gaps, *told.gaps))
    if recorded is None:
        progress = replace(progress, detail="no rank has called init_process_group yet")
        stalls = [f for f in told.findings if f.cause == "rendezvous.incomplete"]
        phase = "unknown" if not news.is_live else "stalled" if stalls else "starting"
        return replace(told, progress=replace(progress, phase=phase), gaps=gaps)
    world = world_of(recorded)
    own = [finding for finding in told.findings if finding.attempt == recorded.attempt]
    seen = overview(world, own, CallStates(recorded, world).of)
    # The leader's report pictures the attempt that failed.
    has_failed_before = not errors_in(own) and bool(errors_in(told.findings))
    # Ranks that have left no recording yet are told of in `progress`.
    missing = {gap.summary for gap in seen.gaps}
    gaps = distinct((*gaps, *(gap for gap in told.gaps if gap.summary not in missing)))
    return replace(
        seen,
        findings=tuple(
            with_note(each, _EARLIER) if each.attempt < recorded.attempt and each.ranks else each
            for each in told.findings
        ),
        gaps=gaps,
        versions=told.versions,
        settings=told.settings,
        recorder=told.recorder,
        recorder_reason=told.recorder_reason,
        timing=latest_timing(recorded, None if has_failed_before else told.timing),
        dry_run=coverage_of(news.nodes[0], state) if (state := news.nodes[0].dry_run) else None,
        progress=_under_way(progress, news, recorded, world, own) if news.is_live else progress,
    )


def has_ended(report: Report) -> bool:
    return report.progress is not None and report.progress.phase in ENDED


def _prominence(recorded: RecordedWorld) -> tuple[int, int, bool]:
    """A helper process may make a world of itself alone, and a script several in turn."""
    is_alive = any(not summary.ending for summary in recorded.ranks.values())
    return recorded.attempt, recorded.size, is_alive


def _counted(news: RunNews, recorded: RecordedWorld | None) -> Progress:
    progress = Progress(
        phase="unknown",
        folder=news.folder,
        run=news.run,
        no_news_s=min((silence.seconds for silence in news.silences.values()), default=None),
    )
    if recorded is None:
        return progress
    summaries = recorded.ranks.values()
    steps = [summary.steps_ended for summary in summaries if summary.steps]
    silent = {node: each.seconds for node, each in news.silences.items() if each.is_long}
    unheard = {r: silent[n.node] for r, n in recorded.nodes.items() if n.node in silent}
    return replace(
        progress,
        size=recorded.size,
        hosts=len({summary.host for summary in summaries}),
        attempt=recorded.attempt,
        step=min(steps) if any(steps) else None,
        calls=max(map(_calls, summaries)),
        unheard=tuple(sorted(unheard)),
        unheard_s=min(unheard.values(), default=0.0),
    )


def _calls(summary: RankSummary) -> int:
    lanes = (lane for lane in summary.lanes if lane.key.tag != ANY_TAG)
    return sum(lane.count for lane in lanes if not is_setup(lane.key.group))


def _ending(news: RunNews, worlds: Sequence[RecordedWorld]) -> tuple[Phase, str, int | None] | None:
    """Only supervisors' own last words end a job. Silence never does."""
    gone = left_behind(worlds)
    finished = [node for node in news.nodes if node.is_finished and node.node not in gone]
    if news.is_live or not finished:
        return None
    status = next((node.status for node in finished if node.status), None)
    was_stopped = any(node.status is None for node in finished)
    is_lost = (status or was_stopped) and not any(map(_may_be_replaced, finished))
    if news.silences.keys() - gone and not (is_lost and news.is_concluded):
        return None
    if signal := next((node.signal for node in finished if node.signal), ""):
        return "stopped", f"by {signal}", status
    if finished[0].dry_run and finished[0].dry_run.has_reached_limit:
        return "finished", "at --steps", 0
    if was_stopped:
        return "stopped", "by commsan", None
    return ("failed", f"with exit status {status}", status) if status else ("finished", "", 0)


def _may_be_replaced(node: NodeState) -> bool:
    return any(summary.restart < summary.max_restarts for summary in node.ranks[-1:])


def _under_way(
    progress: Progress,
    news: RunNews,
    recorded: RecordedWorld,
    world: World,
    findings: Sequence[Finding],
) -> Progress:
    unheard = set(progress.unheard)
    living = [s for r, s in recorded.ranks.items() if not s.ending and r not in unheard]
    if not living and not unheard:
        how = "ended" if has_ended_well(recorded) else "ended, not all of them well"
        return replace(progress, phase="idle", detail=f"the ranks have {how}; the command has not")
    blocked, awaited = standstill(recorded, world, unheard)
    # A rank may freeze outside any call.
    is_stalled = bool(news.message and news.message.stalled) and any(s.frozen_s for s in living)
    is_stalled |= any(news.nodes[0].limits.is_stall(each.waited_s) for each in blocked)
    is_stalled |= bool(blocked and errors_in(findings)) and is_stuck(recorded, world)
    phase: Phase = "stalled" if is_stalled else "running" if progress.calls else "starting"
    detail = "" if progress.calls or blocked else "no rank has communicated yet"
    if len(recorded.ranks) < recorded.size:
        detail = f"{len(recorded.ranks):,} of {counted(recorded.size, 'rank')} seen in this folder"
    return replace(
        progress,
        phase=phase,
        detail=detail,
        quiet_s=min((summary.quiet_s for summary in living), default=None),
        blocked=blocked,
        awaited=awaited,
    )
