"""Whether a watched job is stuck or only slow, and whom it waits for."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.describe import distinct
from commsan.analysis.inspections.activity import STUCK_S, Watched, WatchedJob, is_running
from commsan.analysis.inspections.stacks import absence, name_of, review_stacks, where
from commsan.model.finding import Fallout, Finding
from commsan.model.ranks import name_ranks

_HOPELESS_S = 600.0  # NCCL's default timeout
_AGAIN = (
    "Take another snapshot into the same folder in ten minutes: if the others still wait at the "
    "same step, this becomes an error."
)


def goes_on(job: WatchedJob) -> bool:
    """Return whether ranks that are out of step may only be on their way."""
    if _is_hopeless(job) or any(each.is_stopped for each in job.ranks):
        return False
    return any(map(_gets_on, job.ranks))


def may_be_late(job: WatchedJob) -> set[int | None]:
    """Return the ranks that may yet arrive: those not seen, and those in one long computation."""
    busy = (each for each in job.ranks if each.is_busy and not each.process.call)
    return set() if _is_hopeless(job) else {*job.unseen, *(each.process.rank for each in busy)}


def tempered(finding: Finding, job: WatchedJob) -> Finding:
    if finding.cause != "collective.missing-rank" or may_be_late(job).isdisjoint(finding.ranks):
        return finding
    return replace(finding, severity="warning", certainty="possible", fix=(*finding.fix, _AGAIN))


def review_standstill(job: WatchedJob) -> Finding | None:
    waiting = [each for each in job.ranks if each.waits]
    if stopped := [each for each in job.ranks if each.is_stopped]:
        return _stopped(stopped, waiting)
    if not waiting:
        return None if goes_on(job) else _by_numbers(job)
    if working := [each for each in job.ranks if _gets_on(each)]:
        return _slow(job, working, waiting)
    if job.gone and any("destroy" not in each.process.call for each in waiting):
        return _gone(job, waiting)
    if idle := [each for each in job.ranks if each.is_idle]:
        return _stuck(job, idle, waiting)
    return _by_numbers(job)


def _gets_on(rank: Watched) -> bool:
    if rank.record.has_ended:
        return True
    if not rank.process.stack or rank.waits or rank.is_idle:
        return False
    # A host that waits for its GPU spins, at whichever line needed the result.
    return not (rank.record.uses_nccl and rank.still_s >= STUCK_S and _may_wait_for_gpu(rank))


def _may_wait_for_gpu(rank: Watched) -> bool:
    first, last = rank.record.glances[0], rank.record.glances[-1]
    return is_running(rank.record.glances) and last.io_bytes - first.io_bytes < 1 << 20


def _is_hopeless(job: WatchedJob) -> bool:
    """A rank may sit out a whole run, in a last barrier, while the others communicate."""
    if any(each.process.call and not each.waits for each in job.ranks):
        return False
    return any(each.waits and each.still_s >= _HOPELESS_S for each in job.ranks)


def _absent(odd: Sequence[Watched], waiting: Sequence[Watched]) -> Finding:
    finding = absence([e.process for e in odd], [e.process for e in waiting], still=True)
    seconds = min(each.still_s for each in waiting)
    return replace(finding, context=(f"the waiting ranks have not moved for {seconds:.0f} s",))


def _stuck(job: WatchedJob, idle: Sequence[Watched], waiting: Sequence[Watched]) -> Finding:
    finding = _absent(idle, waiting)
    who = name_of([each.process for each in idle], "does", "do")
    in_kernel = all(each.record.glances[-1].state == "disk-sleep" for each in idle)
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
    job: WatchedJob, working: Sequence[Watched], waiting: Sequence[Watched]
) -> Finding | None:
    working = [each for each in working if not each.record.has_ended]
    if not working:
        return None
    finding = _absent(working, waiting)
    if _is_hopeless(job):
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


def _stopped(stopped: Sequence[Watched], waiting: Sequence[Watched]) -> Finding:
    processes = [each.process for each in stopped]
    finding = absence(processes, [each.process for each in waiting] or processes, still=True)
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


def _gone(job: WatchedJob, waiting: Sequence[Watched]) -> Finding:
    ranks, first = tuple(sorted(job.gone)), waiting[0].process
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
        fallout=(
            Fallout(
                summary=f"waiting {where(first)}",
                ranks=tuple(sorted(each.rank for each in waiters if each.rank is not None)),
            ),
        ),
    )


def _by_numbers(job: WatchedJob) -> Finding | None:
    """No rank is plainly elsewhere, so all that can stand out is a minority."""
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
    finding = tempered(finding, job)
    return replace(
        finding,
        severity=finding.severity if is_firm else "warning",
        certainty="possible",
        context=(f"no rank that was seen has moved for {seconds:.0f} s",),
    )
