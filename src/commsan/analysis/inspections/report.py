"""The verdict of snapshots, RAS reports and stack dumps, and what they add to Flight Recorder's."""

from collections import defaultdict

from msgspec.structs import replace

from commsan.analysis.inspections import snapshots
from commsan.analysis.inspections.ras import global_ranks, review_ras
from commsan.analysis.inspections.stacks import Process, processes_of, review_stacks
from commsan.analysis.overview import group_stacks
from commsan.analysis.rank_sets import RankRole, rank_sets
from commsan.analysis.verdict.merge import merge_reports
from commsan.analysis.verdict.observation import SourceReport, observe
from commsan.model.finding import Gap
from commsan.model.inspections import Inspections
from commsan.model.ops import World
from commsan.model.report import Report
from commsan.model.words import counted


def explain_inspections(inspected: Inspections) -> SourceReport:
    """Findings count as the latest attempt's, since only a living job can be inspected."""
    parts = [snapshots.explain_snapshots(inspected.snapshots)] if inspected.snapshots else []
    if inspected.samples or inspected.reports:
        parts.append(_explain_without_snapshots(inspected))
    report = with_pods(merge_reports(parts), inspected)
    return SourceReport([*map(observe, report.findings)], report, last_attempt=0)


def with_pods(report: Report, inspected: Inspections) -> Report:
    """Name in each finding the pods that snapshots show its ranks in."""
    if not inspected.snapshots:
        return report
    current = snapshots.chosen_job(inspected.snapshots).snapshots
    return replace(report, findings=tuple(snapshots.with_pods(f, current) for f in report.findings))


def _explain_without_snapshots(inspected: Inspections) -> Report:
    processes = _processes(inspected)
    hosts = _hosts(inspected, processes)
    ranked = {each.rank: each for each in processes if each.rank is not None}
    roles = {rank: RankRole(host, "unknown") for rank, host in hosts.items()}
    for rank, process in ranked.items():
        roles[rank] = RankRole(hosts.get(rank, ""), "waiting" if process.call else "unknown")
    nameless = [each for each in processes if each.rank is None]
    gap = Gap(
        summary=f"{counted(len(nameless), 'stack')} could not be given a rank",
        remedy="Name each file after its rank, as in rank3.txt.",
    )
    counts = {"RAS report": len(inspected.reports), "stack dump": len(inspected.samples)}
    version = next((report.version for report in inspected.reports if report.version), "")
    seen = Report(
        gaps=(gap,) if nameless else (),
        scope=", ".join(counted(count, noun) for noun, count in counts.items() if count),
        ranks=rank_sets(roles),
        stacks=group_stacks({rank: process.stack for rank, process in ranked.items()}),
        versions={"nccl": version} if version else {},
    )
    by_ras = Report(findings=tuple(review_ras(inspected.reports)))
    return merge_reports([by_ras, Report(findings=tuple(review_stacks(processes))), seen])


def with_inspections(world: World, inspected: Inspections) -> World:
    """Give the ranks of a world their hosts and their stacks."""
    processes = _processes(inspected)
    if inspected.snapshots:
        job = snapshots.chosen_job(inspected.snapshots)
        processes += (each.process for each in job.ranks)
        world = snapshots.without_transient_waits(world, job)
    hosts, stacks = _hosts(inspected, processes), {each.rank: each.stack for each in processes}
    ranks = {
        rank: replace(state, host=hosts.get(rank, state.host), stack=stacks.get(rank, state.stack))
        for rank, state in world.ranks.items()
    }
    return replace(world, ranks=ranks)


def _processes(inspected: Inspections) -> list[Process]:
    ranks_by_pid: dict[int, set[int]] = defaultdict(set)
    for process, rank in global_ranks(inspected.reports).items():
        ranks_by_pid[process.pid].add(rank)
    known = {pid: min(ranks) for pid, ranks in ranks_by_pid.items() if len(ranks) == 1}
    return processes_of(inspected.samples, known)


def _hosts(inspected: Inspections, processes: list[Process]) -> dict[int, str]:
    addresses = {rank: process.host for process, rank in global_ranks(inspected.reports).items()}
    return addresses | {
        each.rank: each.host for each in processes if each.host and each.rank is not None
    }
