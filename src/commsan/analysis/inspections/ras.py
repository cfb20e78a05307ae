"""What NCCL's RAS reports say: processes that do not answer, and ranks that have fallen behind."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.describe import distinct
from commsan.model.finding import Finding
from commsan.model.inspections import RasCommunicator, RasMember, RasProcess, RasReport
from commsan.model.ranks import name_process, name_ranks

_LOST = ("dead", "unresponsive")
_SUFFERED = ("remote process error", "timeout")


class _Seat(NamedTuple):
    communicator: RasCommunicator
    member: RasMember

    @property
    def behind(self) -> list[str]:
        furthest = self.communicator.furthest
        return [kind for kind, n in (self.member.counts or {}).items() if n < furthest[kind]]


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


def review_ras(reports: Sequence[RasReport]) -> Iterator[Finding]:
    if not reports:
        return
    last, ranks = reports[-1], global_ranks(reports)
    seats = [_Seat(each, member) for each in last.communicators for member in each.members]
    if lost := [m for m in (*last.lost, *(s.member for s in seats)) if m.state in _LOST]:
        yield _lost(lost, ranks, last)
    elif failed := [seat.member for seat in seats if seat.member.state == "failed"]:
        yield _failed(failed, ranks)
    elif uneven := [each for each in last.communicators if _is_uneven(each)]:
        earlier = (
            {c.name: _counts(c) for c in reports[-2].communicators} if len(reports) > 1 else {}
        )
        stuck = [each for each in uneven if earlier.get(each.name) == _counts(each)]
        if stuck or len(reports) == 1:
            yield _out_of_step(stuck or uneven, ranks, confirmed=bool(stuck))


def _counts(communicator: RasCommunicator) -> object:
    return communicator.furthest, [(each.rank, each.counts) for each in communicator.members]


def _is_uneven(communicator: RasCommunicator) -> bool:
    counted = [_Seat(communicator, each) for each in communicator.members if each.counts]
    # A text report is silent on the majority, which may be the one that is behind.
    partial = bool(communicator.furthest) and len(communicator.members) != communicator.size
    return partial or any(seat.behind for seat in counted)


def _about(
    members: Sequence[RasMember], ranks: Mapping[RasProcess, int], verbs: tuple[str, str]
) -> Finding:
    """Return a finding that names these members, for the caller to complete."""
    processes = distinct(each.process for each in members if each.process)
    known = tuple(sorted(ranks[each] for each in processes if each in ranks))
    if known and len(known) == len(processes):
        who = name_ranks(known, *verbs)
    elif len(processes) == 1:
        who = f"{name_process(where=processes[0].host, pid=processes[0].pid)} {verbs[0]}"
    else:
        who = f"{len(processes) or 'some'} processes {verbs[1]}"
    return Finding(
        cause="error.unexplained",
        severity="error",
        certainty="likely",
        summary=who,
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
    finding = _about(lost, ranks, ("has", "have") if dead else ("does", "do"))
    outcome = "not answered NCCL's RAS for a minute" if dead else "not answer NCCL's RAS"
    return replace(
        finding,
        cause="peer.lost",
        certainty="likely" if dead else "possible",
        summary=f"{finding.summary} {outcome}: dead, stopped or cut off",
        fix=("Read the end of that process's log, and dmesg on its host.",),
    )


def _failed(failed: list[RasMember], ranks: Mapping[RasProcess, int]) -> Finding:
    own = [each for each in failed if each.error not in _SUFFERED]
    # One rank's failure gives many others the same error, so the rarest says the most.
    listed = Counter(each.error for each in own if each.rank >= 0)
    if listed:
        rarest = min(listed, key=listed.__getitem__)
        own = [each for each in own if each.error == rarest]
    finding = _about(own or failed, ranks, ("reports", "report"))
    finding = replace(
        finding,
        summary=f"{finding.summary} to NCCL's RAS: {(own or failed)[0].error}",
        fix=("Read the first NCCL WARN line in that process's log; NCCL_DEBUG=WARN turns it on.",),
    )
    return finding if own else replace(finding, cause="peer.lost", ranks=(), hosts=(), gpus=())


def _out_of_step(
    communicators: Sequence[RasCommunicator], ranks: Mapping[RasProcess, int], confirmed: bool
) -> Finding:
    seats = [_Seat(each, m) for each in communicators for m in each.members if m.counts]
    # Whoever is ahead in one communicator waits there, and so is late in others for a reason.
    ahead = {seat.member.process for seat in seats if not seat.behind}
    late = [seat for seat in seats if seat.behind]
    roots = [seat for seat in late if seat.member.process not in ahead]
    if any(len(each.members) != each.size for each in communicators):
        lateness = Counter(seat.member.process for seat in roots)
        most = max(lateness.values(), default=0)
        roots = [seat for seat in roots if lateness[seat.member.process] == most]
    cause, outcome = "collective.missing-rank", "launched fewer collectives than the others"
    if roots and (differing := _made_other_calls(roots)):
        cause, roots = "collective.op-mismatch", differing
        outcome = "launched other collectives than the rest"
    elif roots:
        communicator, member = roots[0]
        kind = roots[0].behind[0]
        outcome = f"launched {(member.counts or {})[kind]:,} {kind} calls where others have "
        outcome += f"launched {communicator.furthest[kind]:,}"
    elif late:
        cause, outcome = "deadlock.cycle", "fallen behind in one communicator and wait in another"
    finding = _about([seat.member for seat in roots or late], ranks, ("has", "have"))
    shown = next((seat.communicator for seat in roots or late), communicators[0])
    again = "Query RAS again: the counts also differ in a healthy job, but then they grow."
    return replace(
        finding,
        cause=cause,
        severity="error" if confirmed else "warning",
        certainty="likely" if confirmed and roots else "possible",
        summary=f"{finding.summary} {outcome}",
        context=(
            f"communicator {shown.name.partition(' ')[0]}"
            + (", unchanged between two reports" * confirmed),
        ),
        fix=("Take that process's stack with py-spy dump." if confirmed else again,),
    )


def _made_other_calls(late: Sequence[_Seat]) -> list[_Seat]:
    """Return the minority, where every listed member of a communicator lacks some call."""
    for communicator in {seat.communicator.name: seat.communicator for seat in late}.values():
        seats = [_Seat(communicator, each) for each in communicator.members if each.counts]
        if len(communicator.furthest) > 1 and all(seat.behind for seat in seats):
            votes = Counter(tuple(seat.behind) for seat in seats)
            led = any(len(seat.behind) < len(seat.member.counts or {}) for seat in seats)
            if led and (len(votes) > 1 or len(seats) != communicator.size):
                fewest = min(votes.values())
                return [seat for seat in seats if votes[tuple(seat.behind)] == fewest]
    return []
