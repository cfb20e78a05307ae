"""Says what a dry run has covered, and names the gap where that is too little for a verdict."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.describe import distinct
from commsan.analysis.dry_run.cuts import cuts_of
from commsan.analysis.dry_run.findings import jobs_own
from commsan.analysis.rank_sets import with_culprits
from commsan.analysis.recordings.gaps import NO_RANKS
from commsan.analysis.recordings.worlds import RecordedWorld, recorded_worlds
from commsan.model.backends import traits_of
from commsan.model.dry_run import Cut, DryRun, DryRunEnding, DryRunState
from commsan.model.finding import Gap
from commsan.model.frames import sites_of
from commsan.model.recording import ANY_TAG, Lane, NodeState, RankSummary
from commsan.model.report import Report
from commsan.model.words import counted

_LAUNCH = "Give the job's own launcher, or use --ranks, and see that it chooses NCCL."
_ONLY_GLOO = Gap(
    summary="the job communicated only on Gloo, so NCCL's rules were not applied",
    remedy="If it uses NCCL on GPUs, look at how it chooses its backend.",
)
_UNWATCHED = Gap(summary="its supervisor did not see it to the end")


def with_coverage(report: Report, nodes: Sequence[NodeState], final: bool) -> Report:
    """Return any other run's report as it is. A dry run has one node."""
    node = nodes[0]
    if node.dry_run is None:
        return report
    findings, failures = jobs_own(report.findings, node.ranks)
    report = replace(report, findings=tuple(findings))
    known = with_cuts(report, cuts := cuts_of(node)).dry_run or DryRun(ending="running")
    root, covered = (
        report.root_cause,
        replace(coverage_of(node, node.dry_run), branches=known.branches),
    )
    gaps = [cut.gap for cut in cuts] or ([known.gap] if known.gap else failures)
    if final and not node.is_finished:
        gaps.append(_UNWATCHED)
    ending = "cut-short" if gaps else _ending(node, node.dry_run)
    if ending == "failed" and not root:
        when = "though no rank did" if node.ranks else "before any rank started"
        summary = f"the command failed with status {node.status} {when}"
        gaps.append(Gap(summary=summary, remedy="Read what it printed."))
    if ending in ("finished", "step-limit"):
        gaps += filter(None, [_too_little(covered, node)])
    backends = {lane.backend for each in recorded_worlds(nodes) for lane in _traffic(each)}
    others = [_ONLY_GLOO] if final and backends == {"gloo"} else []
    others += (gap for gap in report.gaps if gap != NO_RANKS)
    return replace(
        report,
        dry_run=replace(covered, ending=ending, gap=next(iter(gaps), None), sites=known.sites),
        gaps=distinct([*gaps, *others]),
        stages=(),  # of --check-training, which made-up weights rule out
        ranks=with_culprits(report.ranks, root.ranks if root else ()),
    )


def with_cuts(report: Report, cuts: Sequence[Cut]) -> Report:
    """Add their gaps, and make the first the reason why the run is incomplete."""
    if not cuts:
        return report
    sites = sites_of(cuts[0].frames, min(cuts[0].ranks, default=None))
    dry_run = replace(report.dry_run or DryRun(ending="running"), gap=cuts[0].gap, sites=sites)
    return replace(report, dry_run=dry_run, gaps=(*(cut.gap for cut in cuts), *report.gaps))


def coverage_of(node: NodeState, state: DryRunState) -> DryRun:
    """Return the counts so far. Steps past the limit may be unfinished on the devices."""
    worlds = recorded_worlds([node])
    widest = max(worlds, key=lambda each: (each.size, each.attempt), default=None)
    if widest is None:
        return DryRun(ending="running")
    summaries = [summary for summary in widest.ranks.values() if not summary.broken]
    steps = min(filter(None, (summary.steps_ended for summary in summaries)), default=0)
    latest = (each for each in worlds if each.attempt == widest.attempt)
    return DryRun(
        ending="running",
        size=widest.size,
        ranks=len(summaries),
        steps=min(steps, state.step_limit or steps),
        calls=sum(lane.count for each in latest for lane in _traffic(each)),
    )


def _traffic(recorded: RecordedWorld) -> list[Lane]:
    """Return the lanes in which ranks really meet."""
    return [
        lane
        for key, lanes in recorded.lanes.items()
        if key.tag != ANY_TAG and (group := recorded.groups.get(key.group)) and len(group.ranks) > 1
        for lane in lanes.values()
        if lane.count and lane.backend and traits_of(lane.backend).communicates
    ]


def _ending(node: NodeState, state: DryRunState) -> DryRunEnding:
    if state.has_reached_limit:
        return "step-limit"
    if not node.is_finished:
        return "running"
    return "stopped" if node.status is None else "failed" if node.status else "finished"


def _too_little(covered: DryRun, node: NodeState) -> Gap | None:
    if not node.ranks:
        return replace(NO_RANKS, remedy=_LAUNCH)
    if not covered.calls:
        return Gap(summary="no rank communicated with another", remedy=_LAUNCH)
    if covered.ranks < covered.size:
        return Gap(summary=f"only {covered.ranks:,} of {counted(covered.size, 'rank')} took part")
    if covered.steps > 1 and not any(map(_has_called_in_training, node.ranks)):
        summary = "each rank trained alone: none communicated once its first step had begun"
        return Gap(summary=summary, remedy="See that the job wraps or shards its model here too.")
    return None


def _has_called_in_training(summary: RankSummary) -> bool:
    return any(op.step for op in summary.recent)
