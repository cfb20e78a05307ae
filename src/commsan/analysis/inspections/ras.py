"""What NCCL's RAS reports say: processes that do not answer, and ranks that have fallen behind."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.describe import ProcessName, distinct, name_processes
from commsan.analysis.hangs.observed import ObservedWait, observed_roots
from commsan.analysis.vote import minority, parties_by
from commsan.model.finding import Finding
from commsan.model.inspections import RasCommunicator, RasMember, RasProcess, RasReport

_LOST = ("dead", "unresponsive")
_CAUSED_BY_PEERS = ("remote process error", "timeout")
_UNLISTED = "the majority"  # stands in the graph for the members that a text report leaves out


class _Counted(NamedTuple):
    """A member of one communicator, whose counts of launched collectives are known."""

    communicator: RasCommunicator
    member: RasMember

    @property
    def who(self) -> Hashable:
        return self.member.process or (self.communicator.name, self.member.rank)

    @property
    def lacks(self) -> dict[str, int]:
        """Return by how many calls it is behind the furthest member, for each kind that it is."""
        furthest, counts = self.communicator.furthest, self.member.counts or {}
        return {kind: furthest[kind] - n for kind, n in counts.items() if n < furthest[kind]}


def global_ranks(reports: Sequence[RasReport]) -> dict[RasProcess, int]:
    """Ranks are local to a communicator, and global in one that spans the job."""
    return {
        member.process: member.rank
        for report in reports
        for communicator in report.communicators
        if communicator.size and communicator.size == report.ranks
        for member in communicator.members
        if member.process
    }


def review_ras(
    reports: Sequence[RasReport], by_pid: Mapping[int, int] | None = None
) -> Iterator[Finding]:
    """Explain the last report. The one before it shows whether the counts still grow.

    `by_pid` gives global ranks, which a text report has only if the whole job is out of step.
    """
    if not reports:
        return
    last, ranks = reports[-1], global_ranks(reports)
    members = [member for each in last.communicators for member in each.members]
    for process in (each.process for each in members):
        if by_pid and process and process.pid in by_pid:
            ranks.setdefault(process, by_pid[process.pid])
    if lost := [each for each in (*last.lost, *members) if each.state in _LOST]:
        yield _lost(lost, ranks, last)
    elif failed := [each for each in members if each.state == "failed"]:
        yield _failed(failed, ranks)
    elif uneven := [each for each in last.communicators if _is_uneven(each)]:
        earlier = (
            {c.name: _counts(c) for c in reports[-2].communicators} if len(reports) > 1 else {}
        )
        stuck = [each for each in uneven if earlier.get(each.name) == _counts(each)]
        if stuck or len(reports) == 1:
            yield _out_of_step(stuck or uneven, ranks, confirmed=bool(stuck))


def counts_grow(reports: Sequence[RasReport]) -> bool:
    """Tell whether every listed process launched a collective between the last two reports."""
    if len(reports) < 2:
        return False
    before, after = map(_launched_by_process, reports[-2:])
    return bool(after) and all(count > before.get(who, count) for who, count in after.items())


def _launched_by_process(report: RasReport) -> Counter[Hashable]:
    launched: Counter[Hashable] = Counter()
    for communicator in report.communicators:
        for each in _counted(communicator):
            launched[each.who] += sum((each.member.counts or {}).values())
    return launched


def _counts(communicator: RasCommunicator) -> object:
    return communicator.furthest, [(each.rank, each.counts) for each in communicator.members]


def _counted(communicator: RasCommunicator) -> list[_Counted]:
    return [_Counted(communicator, each) for each in communicator.members if each.counts]


def _is_partial(communicator: RasCommunicator) -> bool:
    """A text report leaves out the majority, which may be the one that is behind."""
    return len(communicator.members) != communicator.size


def _is_uneven(communicator: RasCommunicator) -> bool:
    if communicator.furthest and _is_partial(communicator):
        return True
    return any(each.lacks for each in _counted(communicator))


def _about(
    members: Sequence[RasMember], ranks: Mapping[RasProcess, int], verbs: tuple[str, str], what: str
) -> Finding:
    """Return an error that says `what` of these members, for the caller to complete."""
    processes = distinct(each.process for each in members if each.process)
    known = tuple(sorted(ranks[each] for each in processes if each in ranks))
    names = [ProcessName(ranks.get(each), each.host, each.pid) for each in processes]
    return Finding(
        cause="error.unexplained",
        severity="error",
        certainty="likely",
        summary=f"{name_processes(names, *verbs)} {what}",
        ranks=known,
        hosts=distinct(each.host for each in processes),
        gpus=tuple(f"{each.host}:{each.gpu}" for each in processes if each.gpu is not None),
        evidence=distinct(each.origin for each in members)[:3],
    )


def _lost(lost: list[RasMember], ranks: Mapping[RasProcess, int], report: RasReport) -> Finding:
    # Before NCCL 2.26, a text report lists missing ranks and silent processes apart.
    missing = [
        member.rank
        for each in report.communicators
        for member in each.members
        if each.size == report.ranks and member.state in _LOST and not member.process
    ]
    processes = distinct(each.process for each in lost if each.process)
    if len(set(missing)) == len(processes):
        ranks = {**dict(zip(processes, distinct(missing), strict=True)), **ranks}
    dead = any(each.state == "dead" for each in lost)
    verbs = ("has", "have") if dead else ("does", "do")
    outcome = "not answered NCCL's RAS for a minute" if dead else "not answer NCCL's RAS"
    return replace(
        _about(lost, ranks, verbs, f"{outcome}: dead, stopped or cut off"),
        cause="peer.lost",
        certainty="likely" if dead else "possible",
        fix=("Read the end of that process's log, and dmesg on its host.",),
    )


def _failed(failed: list[RasMember], ranks: Mapping[RasProcess, int]) -> Finding:
    own = [each for each in failed if each.error not in _CAUSED_BY_PEERS]
    # One rank's failure gives many others the same error, so the rarest says the most.
    if parties := parties_by((each for each in own if each.rank >= 0), lambda each: each.error):
        own = [each for each in own if each.error == parties[0][0].error]
    shown = own or failed
    fix = "Read the first NCCL WARN line in that process's log; NCCL_DEBUG=WARN turns it on."
    finding = _about(shown, ranks, ("reports", "report"), f"to NCCL's RAS: {shown[0].error}")
    finding = replace(finding, fix=(fix,))
    return finding if own else replace(finding, cause="peer.lost", ranks=(), hosts=(), gpus=())


def _wait_in(communicator: RasCommunicator) -> ObservedWait[Hashable]:
    """Whoever has launched the most waits for the others to launch as many."""
    counted, furthest = _counted(communicator), sum(communicator.furthest.values())
    issued = {each.who: furthest - sum(each.lacks.values()) for each in counted}
    waiters = [who for who, count in issued.items() if count == furthest]
    if waiters and _is_partial(communicator):
        issued[_UNLISTED] = furthest - 1  # with the furthest count, they would have been listed too
    return ObservedWait(waiters or [_UNLISTED], furthest, issued)


def _out_of_step(
    communicators: Sequence[RasCommunicator], ranks: Mapping[RasProcess, int], confirmed: bool
) -> Finding:
    roots = observed_roots("RAS report", [_wait_in(each) for each in communicators])
    late = [member for each in communicators for member in _counted(each) if member.lacks]
    absent, in_cycle = set(roots.get("absent", ())), set(roots.get("cycle", ()))
    culprits = [each for each in late if each.who in absent]
    if any(map(_is_partial, communicators)):
        # A text report seldom shows who waits, so trust those that are late in most communicators.
        lateness = Counter(each.who for each in culprits)
        most = max(lateness.values(), default=0)
        culprits = [each for each in culprits if lateness[each.who] == most]
    is_likely = confirmed and bool(culprits)
    cause, outcome = "collective.missing-rank", "launched fewer collectives than the others"
    if differing := _made_other_calls(culprits):
        cause, culprits = "collective.op-mismatch", differing
        outcome = "launched other collectives than the rest"
    elif culprits:
        kind, lacking = next(iter(culprits[0].lacks.items()))
        furthest = culprits[0].communicator.furthest[kind]
        outcome = f"launched {furthest - lacking:,} {kind} calls where others have "
        outcome += f"launched {furthest:,}"
    elif culprits := [each for each in late if each.who in in_cycle]:
        cause, outcome = "deadlock.cycle", "fallen behind in one communicator and wait in another"
    shown = culprits[0].communicator if culprits else communicators[0]
    again = "Query RAS again: the counts also differ in a healthy job, but then they grow."
    finding = _about([each.member for each in culprits], ranks, ("has", "have"), outcome)
    return replace(
        finding,
        evidence=finding.evidence or distinct(each.origin for each in shown.members)[:3],
        cause=cause,
        severity="error" if confirmed else "warning",
        certainty="likely" if is_likely else "possible",
        context=(
            f"communicator {shown.name.partition(' ')[0]}"
            + (", unchanged between two reports" * confirmed),
        ),
        fix=("Take that process's stack with py-spy dump." if confirmed else again,),
    )


def _made_other_calls(late: Sequence[_Counted]) -> list[_Counted]:
    """Return the minority, where members have each launched a call that others have not."""
    for communicator in {each.communicator.name: each.communicator for each in late}.values():
        counted, is_partial = _counted(communicator), _is_partial(communicator)
        if not all(each.lacks for each in counted):
            continue
        # A text report gives only the kinds whose counts differ.
        kinds = {
            k for each in counted for k in (communicator.furthest if is_partial else each.lacks)
        }
        # A member that leads in none of them is merely late, and has no vote.
        voters = [e for e in counted if kinds.intersection(e.member.counts or ()) - e.lacks.keys()]
        if voters:
            return voters if is_partial else minority(parties_by(voters, lambda e: tuple(e.lacks)))
    return []
