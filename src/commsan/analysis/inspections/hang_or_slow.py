"""Whether a watched job is stuck or only slow, and whom it waits for."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.describe import distinct
from commsan.analysis.hangs.observed import ObservedWait, observed_roots
from commsan.analysis.inspections.activity import STUCK_S, JobActivity, RankActivity, is_running
from commsan.analysis.inspections.ras import counts_grow
from commsan.analysis.inspections.stacks import (
    absence_finding,
    name_of,
    ranks_of,
    review_stacks,
    where,
)
from commsan.model.finding import Fallout, Finding
from commsan.model.ranks import name_ranks

_TIMEOUT_S = 600.0  # NCCL's default timeout
_GPU_WAIT_IO_BYTES = 1 << 20  # a host that reads or writes more is not waiting for its GPU
_AGAIN = (
    "Take another snapshot into the same folder in ten minutes: if the others still wait at the "
    "same step, this becomes an error."
)


def is_progressing(job: JobActivity) -> bool:
    """Return whether ranks that are out of step may only be on their way."""
    if any(each.is_stopped for each in job.ranks):
        return False
    return _still_launches(job) or (
        not _is_past_timeout(job) and any(map(_makes_progress, job.ranks))
    )


def _still_launches(job: JobActivity) -> bool:
    """A host that spends each step at one line looks stuck, but NCCL counts its calls."""
    latest = {(each.content.host, each.content.pod): each for each in job.snapshots}
    asked = [each for each in job.snapshots if each.reports and each in latest.values()]
    return bool(asked) and counts_grow(asked[-1].reports)


def may_be_late(job: JobActivity) -> set[int | None]:
    """Return the ranks that may yet arrive: those not seen, and those in one long computation."""
    busy = (each for each in job.ranks if each.is_busy and not each.process.call)
    return set() if _is_past_timeout(job) else {*job.unseen, *(each.process.rank for each in busy)}


def allow_for_late_ranks(finding: Finding, job: JobActivity) -> Finding:
    """Lower a missing rank to a warning while that rank may yet arrive."""
    if finding.cause != "collective.missing-rank" or may_be_late(job).isdisjoint(finding.ranks):
        return finding
    return replace(finding, severity="warning", certainty="possible", fix=(*finding.fix, _AGAIN))


def review_waits(job: JobActivity) -> Finding | None:
    """Ask the graph whom the job waits for, and tell by their activity whether it is hung."""
    waiting = [each for each in job.ranks if each.waits]
    # A stopped process is a fault whether or not anyone is seen to wait for it.
    if stopped := [each for each in job.ranks if each.is_stopped]:
        return _stopped(stopped, waiting)
    if not waiting or _still_launches(job):
        return None if is_progressing(job) else _by_stacks(job)
    roots = observed_roots("stack", [_wait_of(job, waiting)])
    absent = [each for each in roots.get("absent", ()) if isinstance(each, RankActivity)]
    if working := [each for each in absent if _makes_progress(each)]:
        return _slow(job, working, waiting)
    if exited := [each for each in roots.get("exited", ()) if isinstance(each, int)]:
        return _exited(job, exited, waiting)
    return _stuck(job, absent, waiting) if absent else _by_stacks(job)


def _wait_of(job: JobActivity, waiting: Sequence[RankActivity]) -> ObservedWait[RankActivity | int]:
    """Count the waits as one of the whole job. A rank with no process is given by its number."""
    elsewhere = [each for each in job.ranks if each.is_idle or _makes_progress(each)]
    # A rank may leave while the others still destroy their groups.
    is_teardown = all("destroy" in each.process.call for each in waiting)
    exited = () if is_teardown else job.gone
    return ObservedWait(
        waiting, issued=dict.fromkeys(elsewhere, 0), exited=exited, unseen=job.unseen
    )


def _makes_progress(rank: RankActivity) -> bool:
    if rank.record.has_ended:
        return True
    if not rank.process.stack or rank.waits or rank.is_idle:
        return False
    # A host that waits for its GPU spins, at whichever line needed the result.
    return not (rank.record.uses_nccl and rank.still_s >= STUCK_S and _may_wait_for_gpu(rank))


def _may_wait_for_gpu(rank: RankActivity) -> bool:
    first, last = rank.record.samples[0], rank.record.samples[-1]
    return is_running(rank.record.samples) and last.io_bytes - first.io_bytes < _GPU_WAIT_IO_BYTES


def _is_past_timeout(job: JobActivity) -> bool:
    """Return whether the wait has outlasted the default timeout, with no communication going on."""
    # A rank may spend a whole run in a last barrier, while the others communicate.
    if any(each.process.call and not each.waits for each in job.ranks):
        return False
    return any(each.waits and each.still_s >= _TIMEOUT_S for each in job.ranks)


def _absent(absent: Sequence[RankActivity], waiting: Sequence[RankActivity]) -> Finding:
    finding = absence_finding([e.process for e in absent], [e.process for e in waiting], still=True)
    seconds = min(each.still_s for each in waiting)
    return replace(finding, context=(f"the waiting ranks have not moved for {seconds:.0f} s",))


def _stuck(
    job: JobActivity, idle: Sequence[RankActivity], waiting: Sequence[RankActivity]
) -> Finding:
    finding = _absent(idle, waiting)
    who = name_of([each.process for each in idle], "does", "do")
    in_kernel = all(each.record.samples[-1].state == "disk-sleep" for each in idle)
    return replace(
        finding,
        # A rank that was not seen may be the one that these wait for in turn.
        certainty="likely" if job.is_seen_whole else "possible",
        context=(*finding.context, f"{who} no work: next to no CPU time, reading or writing"),
        fix=(
            "Check the file systems and drivers of that host: the process is stuck in the kernel."
            if in_kernel
            else finding.fix[0],
            "If that pause is meant to be so long, another snapshot into the same folder will "
            "show that the job has moved on.",
        ),
    )


def _slow(
    job: JobActivity, working: Sequence[RankActivity], waiting: Sequence[RankActivity]
) -> Finding | None:
    working = [each for each in working if not each.record.has_ended]
    if not working:
        return None
    finding = _absent(working, waiting)
    if _is_past_timeout(job):
        return finding
    who = name_of([each.process for each in working], "is", "are")
    others = name_of([each.process for each in waiting], "waits", "wait")
    return replace(
        finding,
        cause="process.slow",
        severity="warning",
        certainty="possible",
        summary=f"{who} still at work {where(working[0].process)} "
        f"while {others} {where(waiting[0].process)}",
        fix=(_AGAIN,),
        fallout=(),
    )


def _stopped(stopped: Sequence[RankActivity], waiting: Sequence[RankActivity]) -> Finding:
    processes = [each.process for each in stopped]
    finding = absence_finding(
        processes, [each.process for each in waiting] or processes, still=True
    )
    return replace(
        finding,
        certainty="likely" if waiting else "possible",
        summary=f"{name_of(processes, 'is', 'are')} stopped, by a signal or a debugger",
        fix=(
            f"Resume it on {processes[0].host} with kill -CONT {processes[0].pid}, or detach "
            "the debugger.",
        ),
        fallout=finding.fallout if waiting else (),
        sides=finding.sides if waiting else finding.sides[:-1],
    )


def _exited(job: JobActivity, exited: Sequence[int], waiting: Sequence[RankActivity]) -> Finding:
    ranks, first = tuple(sorted(exited)), waiting[0].process
    waiters = [each.process for each in waiting]
    return Finding(
        cause="collective.missing-rank",
        severity="error",
        certainty="likely" if job.is_seen_whole else "possible",
        summary=f"{name_ranks(ranks, 'has', 'have')} exited while "
        f"{name_of(waiters, 'waits', 'wait')} {where(first)}",
        ranks=ranks,
        hosts=distinct(job.gone.values()),
        sites=first.sites,
        evidence=(first.origin,),
        fix=("Pass the job's log to commsan diagnose too: its end says why.",),
        fallout=(Fallout(summary=f"waiting {where(first)}", ranks=ranks_of(waiters)),),
    )


def _by_stacks(job: JobActivity) -> Finding | None:
    """Judge by the stacks alone, where no rank's activity shows that it is elsewhere."""
    seen = [each for each in job.ranks if each.process.stack]
    if not seen or not all(each.still_s >= STUCK_S for each in seen):
        return None
    finding = next(review_stacks([each.process for each in seen]), None) or Finding(
        cause="timeout.unexplained",
        severity="warning",
        certainty="possible",
        summary=f"{name_of([each.process for each in seen], 'has', 'have')} not moved",
        sites=seen[0].process.sites,
        evidence=(seen[0].process.origin,),
        fix=("Find what the line shown waits for.",),
    )
    # Gloo's threads are busy while a large collective is under way.
    in_transit = any(each.is_busy and not each.record.uses_nccl for each in seen)
    may_wait = any(each.waits or each.record.uses_nccl for each in seen)
    is_firm = job.is_seen_whole and may_wait and not in_transit
    seconds = min(each.still_s for each in seen)
    finding = allow_for_late_ranks(finding, job)
    return replace(
        finding,
        severity=finding.severity if is_firm else "warning",
        certainty="possible",
        context=(f"no rank that was seen has moved for {seconds:.0f} s",),
    )
