"""The verdict of snapshots, from any number of nodes and moments."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.describe import distinct
from commsan.analysis.grouping import grouped_by
from commsan.analysis.inspections.activity import JobActivity, RankActivity, current_jobs
from commsan.analysis.inspections.driver import review_driver
from commsan.analysis.inspections.hang_or_slow import (
    allow_for_late_ranks,
    is_progressing,
    may_be_late,
    review_waits,
)
from commsan.analysis.inspections.ras import review_ras
from commsan.analysis.overview import group_stacks
from commsan.analysis.rank_sets import RankRole, rank_sets
from commsan.analysis.verdict.merge import merge_reports
from commsan.model.config import JobConfig, Setting
from commsan.model.finding import Finding, Gap
from commsan.model.inspections import StoredSnapshot
from commsan.model.ops import World
from commsan.model.report import RankSet, Report, Role
from commsan.model.words import counted

_DUMPS_FOLLOW_S = 60.0


def chosen_job(snapshots: Sequence[StoredSnapshot]) -> JobActivity:
    """Of jobs that ran side by side, the hung one is what the snapshot was taken for."""
    jobs = current_jobs(snapshots)
    hung = (job for job in jobs if not is_progressing(job) and review_waits(job))
    return next(hung, jobs[0])


def explain_snapshots(snapshots: Sequence[StoredSnapshot]) -> Report:
    from commsan.analysis.settings.review import review_settings  # slow to import

    job = chosen_job(snapshots)
    latest = list({(each.content.host, each.content.pod): each for each in job.snapshots}.values())
    hang, is_hung = review_waits(job), not is_progressing(job)
    reports = next((each.reports for each in reversed(latest) if each.reports), ())
    # The counts of a slow job stand still too, and a rank that has finished does not answer.
    reviewed = review_ras(reports, _ranks_by_pid(job)) if is_hung else ()
    by_ras = [allow_for_late_ranks(_with_host_names(each, job), job) for each in reviewed]
    by_driver = [finding for each in latest for finding in review_driver(each, is_hung)]
    first = min(latest, key=lambda each: [p.rank or 0 for p in each.content.processes]).content
    config = JobConfig(
        variables={name: Setting(value) for name, value in first.variables.items()},
        versions={name: Setting(value) for name, value in first.versions.items()},
    )
    seen = Report(
        findings=tuple(review_settings(config)),
        gaps=_gaps(job, latest, len(snapshots) - len(job.snapshots)),
        scope=f"{counted(len(job.snapshots), 'snapshot')} of {counted(len(job.ranks), 'rank')}",
        ranks=_rank_sets(job),
        stacks=group_stacks(
            {e.process.rank: e.process.stack for e in job.ranks if e.process.rank is not None}
        ),
        versions=first.versions,
        settings=first.variables,
    )
    parts = [by_driver, [hang] if hang else [], by_ras]
    return merge_reports([*(Report(findings=tuple(part)) for part in parts), seen])


def without_transient_waits(world: World, job: JobActivity) -> World:
    """A dump on request catches a job in mid-step, so its waits count only if the job is stuck."""
    newest_ns = max((op.time_ns or 0 for s in world.ranks.values() for op in s.ops[-1:]), default=0)
    if newest_ns / 1e9 > job.snapshots[-1].content.time_s + _DUMPS_FOLLOW_S:
        return world  # these are of a later timeout
    blocked = {rank for rank, state in world.ranks.items() if state.blocked_in}
    dumped_unseen = world.ranks.keys() & set(job.unseen)
    if not is_progressing(job) and not may_be_late(job) - blocked - dumped_unseen:
        return world
    free = {rank: replace(state, blocked_in=()) for rank, state in world.ranks.items()}
    return replace(world, ranks=free)


def with_pods(finding: Finding, snapshots: Sequence[StoredSnapshot]) -> Finding:
    """Name the pods of a finding's ranks, or else of the processes that it quotes."""
    ranks, quoted = set(finding.ranks), {each.file for each in finding.evidence[:1]}
    pods = (
        each.content.pod
        for each in snapshots
        if ranks.intersection((*each.content.gone, *(p.rank for p in each.content.processes)))
        or (not ranks and each.file in quoted and each.content.host in finding.hosts)
    )
    return replace(finding, pods=distinct([*finding.pods, *filter(None, pods)]))


def _ranks_by_pid(job: JobActivity) -> dict[int, int]:
    """Hosts' process ids repeat, so one tells a rank only if all ranks were seen with others."""
    if job.unseen or job.gone:
        return {}
    alike = grouped_by(job.ranks, lambda each: each.record.pid)
    return {
        pid: rank
        for pid, found in alike.items()
        if len(found) == 1 and (rank := found[0].process.rank) is not None
    }


def _with_host_names(finding: Finding, job: JobActivity) -> Finding:
    """RAS knows a host only by its address."""
    hosts = {each.process.rank: each.process.host for each in job.ranks}
    names = distinct(hosts.get(rank) or job.gone.get(rank, "") for rank in finding.ranks)
    if not names or not all(names):
        return finding
    gpus = (f"{names[0]}:{gpu.rpartition(':')[2]}" for gpu in finding.gpus if len(names) == 1)
    return replace(finding, hosts=names, gpus=tuple(gpus))


def _gaps(job: JobActivity, latest: Sequence[StoredSnapshot], set_aside: int) -> tuple[Gap, ...]:
    gaps = [gap for each in latest for gap in each.content.gaps]
    if job.unseen:
        remedy = "Run commsan snapshot on every node of the job."
        gaps.insert(0, Gap(summary="left no snapshot", ranks=job.unseen, remedy=remedy))
    if set_aside:
        summary = f"{counted(set_aside, 'snapshot')} of another job or attempt went unused"
        gaps.append(Gap(summary=summary, remedy="Give each job a folder of its own."))
    return tuple(gaps)


def _rank_sets(job: JobActivity) -> tuple[RankSet, ...]:
    roles = dict.fromkeys(job.unseen, RankRole("", "unknown", "left no snapshot"))
    roles |= {rank: RankRole(host, "finished", "has exited") for rank, host in job.gone.items()}
    for each in job.ranks:
        if each.process.rank is not None:
            roles[each.process.rank] = RankRole(each.process.host, *_role(each))
    return rank_sets(roles)


def _role(rank: RankActivity) -> tuple[Role, str]:
    if rank.record.has_ended:
        return "finished", "ended while it was watched"
    if rank.waits:
        return "waiting", f"in {rank.process.call}"
    if rank.is_stopped or not rank.process.stack:
        return "unknown", "is stopped" if rank.is_stopped else "gave no stack"
    return "running", ""
