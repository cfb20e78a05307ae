"""What the rest of a log adds to its root cause: where, after what, and what else failed."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.findings import with_note
from commsan.analysis.logs.calls import ranks_behind
from commsan.analysis.logs.members import explained_by_members
from commsan.analysis.verdict.action import FEWEST_OTHER_HOSTS, HOST_SET_UP
from commsan.model.finding import Finding
from commsan.model.log_signature import ENDINGS, SYMPTOMS, TIMEOUT
from commsan.model.logs import LogEvent, LoggedAttempt
from commsan.model.ranks import name_ranks

_SILENT_RANKS_QUOTED, _FILES_OF_A_HOST = 2, 32
_LONG_SILENCE_S, _MISSED_STEPS, _TIME_ZONE_S = 900, 20, 1800


def with_circumstances(
    finding: Finding, same: Sequence[LogEvent], others: Sequence[LogEvent], attempt: LoggedAttempt
) -> Finding:
    if finding.cause == "collective.missing-rank":
        return _with_last_lines(finding, attempt)
    if not same or finding.cause != same[0].signature.cause:
        return finding
    if finding.cause == "process.terminated":
        return _with_ranks_behind(_with_silence(finding, attempt), attempt)
    if finding.cause == TIMEOUT:
        finding = _with_ranks_behind(finding, attempt)
    if explained := explained_by_members(finding, same, others, attempt):
        return explained
    if same[0].ended_before and finding.severity == "error":
        finding = with_note(finding, "training had ended by then")
    is_about_others = same[0].signature.shared and same[0].signature.role == "cause"
    if finding.cause in SYMPTOMS or finding.cause in ENDINGS or is_about_others:
        return finding
    return _with_lone_host(finding, same, others, attempt)


def _with_last_lines(finding: Finding, attempt: LoggedAttempt) -> Finding:
    ranks = [rank for rank in finding.ranks if rank in attempt.last_lines][:_SILENT_RANKS_QUOTED]
    if not ranks:
        return finding
    lines = (replace(attempt.last_lines[rank], rank=rank) for rank in ranks)
    finding = replace(finding, evidence=(*finding.evidence[:2], *lines))
    return with_note(finding, f"what {name_ranks(ranks)} printed last is quoted last")


def _with_silence(finding: Finding, attempt: LoggedAttempt) -> Finding:
    """Point out a job that had stopped making steps long before it was ended."""
    step = attempt.last_step
    if step is None or step.time is None or not step.pace_s or attempt.stopped_at is None:
        return finding
    silence = attempt.stopped_at - step.time
    # The job and the scheduler may write their times in different zones.
    may_be_zone = (silence + step.pace_s) % _TIME_ZONE_S < 3 * step.pace_s + 60
    if may_be_zone or silence < max(_LONG_SILENCE_S, _MISSED_STEPS * step.pace_s):
        return finding
    note = f"its last step came {silence / 60:,.0f} minutes earlier, so it may have hung"
    return replace(with_note(finding, note), evidence=(*finding.evidence[:2], step.line))


def _with_ranks_behind(finding: Finding, attempt: LoggedAttempt) -> Finding:
    """This blames nobody, as some ranks are behind wherever a healthy job is stopped."""
    behind = ranks_behind(attempt)
    if not 0 < 2 * len(behind) <= len(attempt.hosts):
        return finding
    return with_note(finding, f"{name_ranks(behind)} had called fewer collectives than the others")


def _with_lone_host(
    finding: Finding, same: Sequence[LogEvent], others: Sequence[LogEvent], attempt: LoggedAttempt
) -> Finding:
    """Name a host on which every rank failed, while the other hosts lived to miss them."""
    firsts = {(e.origin.host, e.file, e.section): e for e in same}
    if len(firsts) > _FILES_OF_A_HOST:
        return finding
    hosts = {event.origin.host or _host_of_file(event, others) for event in firsts.values()}
    host = hosts.pop()
    if hosts or not host:
        return finding
    own_ranks = {rank for rank, its in attempt.hosts.items() if its == host}
    waited = {event.origin.host for event in others if event.signature.role != "cause"} - {host, ""}
    ranks = {event.origin.rank for event in same}
    is_whole = (ranks == {None} and len(finding.ranks) != 1) or (
        len(own_ranks) > 1 and own_ranks <= ranks
    )
    if not is_whole or len(waited) < FEWEST_OTHER_HOSTS:
        return finding
    total = len({*attempt.hosts.values(), *waited} - {""})
    compare = f"Compare {host} with a host that works: its devices, driver, mounts and network."
    is_at_fault = finding.cause in HOST_SET_UP and finding.certainty != "possible"
    lead = [f"Resubmit without {host}."] if is_at_fault else []
    return replace(
        with_note(
            finding, f"the ranks on {host} have this, and none on the other {total - 1} hosts"
        ),
        hosts=(host,),
        fix=(*lead, *finding.fix, compare),
    )


def _host_of_file(event: LogEvent, others: Sequence[LogEvent]) -> str:
    """A line without a label is from the host that the rest of its node's log names."""
    hosts = {e.origin.host for e in others if (e.file, e.section) == (event.file, event.section)}
    hosts.discard("")
    return hosts.pop() if len(hosts) == 1 else ""
