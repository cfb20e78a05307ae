"""What the lines on which ranks join NCCL's communicators add to an error that names nobody."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.describe import ProcessName, distinct, name_processes
from commsan.analysis.findings import at_most_likely, with_note
from commsan.analysis.grouping import grouped_by
from commsan.analysis.logs.wording import ranks_of
from commsan.analysis.vote import lead_of, minority, parties_by
from commsan.model.finding import Finding
from commsan.model.log_signature import LOST
from commsan.model.logs import LogEvent, LoggedAttempt, LoggedCommunicator
from commsan.model.ranks import name_ranks

Members = list[LoggedCommunicator]


def explained_by_members(
    finding: Finding, same: Sequence[LogEvent], others: Sequence[LogEvent], attempt: LoggedAttempt
) -> Finding | None:
    if finding.cause == "network.unreachable":
        return _refused_within_host(finding, same, others, attempt)
    compare = {"rendezvous.environment": _odd_place, "device.duplicate": _shared_gpu}
    if finding.cause not in compare or finding.ranks:
        return None
    named = grouped_by((each for each in attempt.communicators if each.name), lambda c: c.name)
    found = (compare[finding.cause](finding, members) for members in named.values())
    return next(filter(None, found), None)


def _odd_place(finding: Finding, members: Members) -> Finding | None:
    parties = parties_by(members, lambda each: each.size)
    if len(parties) > 1 and lead_of(parties):
        odd = minority(parties)
        sizes = " or ".join(distinct(str(each.size) for each in odd))
        return _naming(
            finding, odd, f"NCCL {sizes} ranks, where the rest give {parties[-1][0].size}"
        )
    rivals = parties_by(members, lambda each: each.group_rank)[-1]
    if len(_processes(rivals)) < 2:
        return None
    return _naming(finding, rivals, f"NCCL the same rank, {rivals[0].group_rank}")


def _shared_gpu(finding: Finding, members: Members) -> Finding | None:
    placed = (each for each in members if each.bus and each.origin.host)
    parties = parties_by(placed, lambda each: (each.origin.host, each.bus))
    sharing = [each for party in parties if len(party) > 1 for each in party]
    if len(_processes(sharing)) < 2:
        return None
    return _naming(finding, sharing, "NCCL a GPU that is not theirs alone")


def _processes(members: Members) -> tuple[ProcessName, ...]:
    origins = (each.origin for each in members)
    return distinct(ProcessName(each.rank, each.host, each.pid) for each in origins)


def _naming(finding: Finding, members: Members, what: str) -> Finding:
    origins = [each.origin for each in members]
    if any(each.assumed for each in origins):
        finding = at_most_likely(finding)
    return replace(
        with_note(finding, f"{name_processes(_processes(members), 'gives', 'give')} {what}"),
        ranks=tuple(sorted({each.rank for each in origins if each.rank is not None})),
        hosts=distinct(each.host for each in origins if each.host),
    )


def _refused_within_host(
    finding: Finding, same: Sequence[LogEvent], others: Sequence[LogEvent], attempt: LoggedAttempt
) -> Finding | None:
    """No network lies between the ranks of one host, so a port that refuses has lost its rank."""
    hosts = set(attempt.hosts.values())
    is_one_host = len(attempt.hosts) == attempt.size and len(hosts) == 1 and all(hosts)
    if not is_one_host or "NCCL WARN" not in same[0].text:
        return None
    if not all("Connection refused" in event.text for event in same):
        return None
    refused = ranks_of(same)
    silent = set(attempt.hosts).difference(refused, ranks_of(others))
    gone = tuple(silent) if len(silent) == 1 else ()
    who = name_ranks(gone) if gone else "a rank"
    return replace(
        finding,
        cause=LOST,
        summary=f"{who} is gone: NCCL was refused a connection within the job's only host",
        ranks=gone,
        fix=(
            "Read the end of that rank's log. If it says nothing, check dmesg for the OOM killer.",
        ),
    )
