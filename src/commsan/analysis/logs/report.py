"""A report on a job's logs, which leads with its last attempt."""

from collections.abc import Mapping

from msgspec.structs import replace

from commsan.analysis.describe import distinct
from commsan.analysis.findings import at_most_warning
from commsan.analysis.logs.attempt import explain_attempt
from commsan.analysis.logs.calls import groups_of
from commsan.analysis.logs.sequels import as_consequence
from commsan.analysis.logs.setups import config_of, other_device, values
from commsan.analysis.rank_sets import RankRole, rank_sets
from commsan.analysis.settings.review import review_settings
from commsan.analysis.verdict.observation import SourceReport, first_error, observe
from commsan.knowledge.other_devices import advice_for
from commsan.model.collector import without_collector
from commsan.model.finding import Fallout, Finding, Gap
from commsan.model.log_signature import SYMPTOMS
from commsan.model.logs import JobLogs, LoggedAttempt
from commsan.model.report import RankSet, Report, Role
from commsan.model.words import counted

_EARLIER_SHOWN, _GROUPS_SHOWN = 3, 1000


@without_collector()
def explain_logs(logged: JobLogs, versions: Mapping[str, str] | None = None) -> SourceReport:
    """`versions` are those that another source knows, so that no advice is for older ones."""
    attempts = list(logged.attempts)
    results = [explain_attempt(attempt, versions or {}) for attempt in attempts]
    # A restart that has got nowhere yet does not make the failure before it history.
    while len(attempts) > 1 and not first_error(results[-1]) and not attempts[-1].progressed:
        del attempts[-1], results[-1]
    sequels = []
    while len(attempts) > 1 and first_error(results[-2]):
        if not (sequel := as_consequence(attempts[-2], attempts[-1], first_error(results[-1]))):
            break
        sequels.append(Fallout(summary=sequel))
        del attempts[-1], results[-1]
    last, found = attempts[-1], results[-1]
    earlier = [each.finding for result in reversed(results[:-1]) if (each := first_error(result))]
    root = None
    if error := first_error(found):
        root = _with_history(error.finding, earlier)
        root = replace(root, fallout=distinct([*root.fallout, *sequels]))
        found[found.index(error)] = replace(error, finding=root)
    # Settings seen in a log may be any process's, so they never outrank what happened.
    known = {each.finding.cause for each in found} & {"config.known-bug"}
    reviewed = [
        replace(at_most_warning(f), attempt=last.number)
        for f in review_settings(config_of(last))
        if f.cause not in known
    ]
    overview = Report(
        groups=groups_of(last)[:_GROUPS_SHOWN],
        gaps=_gaps(last, root),
        scope=_scope(logged, last) + ("" if root else _ending(last)),
        ranks=_rank_sets(last, root),
        versions=values(last, "version"),
        settings=values(last, "variable"),
    )
    found += map(observe, _history(root, earlier))
    if device := other_device(last):
        found = [each.amended(fix=advice_for(device, each.finding.fix)) for each in found]
    return SourceReport([*found, *map(observe, reviewed)], overview)


def _with_history(root: Finding, earlier: list[Finding]) -> Finding:
    total = len(earlier) + 1
    notes = []
    for host in root.hosts[:2]:
        if times := sum(host in finding.hosts for finding in earlier):
            notes.append(f"{host} was at fault in {times + 1} of {total} failed attempts")
    if not notes and (times := sum(finding.summary == root.summary for finding in earlier)):
        notes.append(f"the same happened in {times + 1} of {total} failed attempts")
    return replace(root, context=(*root.context, *notes))


def _history(root: Finding | None, earlier: list[Finding]) -> list[Finding]:
    """Return earlier attempts' causes as warnings, leaving out the program's own repeats."""
    repeats = root and root.cause in ("process.exception", "process.device-oom") and root.summary
    return [
        replace(f, severity="warning", fallout=(), context=("this ended an earlier attempt",))
        for f in earlier
        if f.summary != repeats
    ][:_EARLIER_SHOWN]


def _gaps(attempt: LoggedAttempt, root: Finding | None) -> tuple[Gap, ...]:
    if root is None or root.cause not in (*SYMPTOMS, "p2p.size-mismatch") or not attempt.size:
        return ()
    absent = tuple(rank for rank in range(attempt.size) if rank not in attempt.hosts)
    if not absent or not attempt.hosts:
        return ()
    return (Gap(summary="printed nothing here", ranks=absent, remedy="Pass every node's log."),)


def _scope(logged: JobLogs, last: LoggedAttempt) -> str:
    parts = [counted(logged.files, "log"), counted(logged.lines, "line")]
    if last.hosts:
        parts.append(counted(len(last.hosts), "rank"))
    if len(logged.attempts) > 1:
        parts.append(counted(len(logged.attempts), "attempt"))
    return ", ".join(parts)


def _ending(attempt: LoggedAttempt) -> str:
    """Say how far a job without an error got, as a log also ends where its job was killed."""
    if attempt.has_ended:
        return "; training ended"
    return "; steps, and no word that training ended" if attempt.last_step else ""


def _rank_sets(attempt: LoggedAttempt, root: Finding | None) -> tuple[RankSet, ...]:
    roles: dict[int, tuple[Role, str]] = {}
    if root:
        for each in root.fallout:
            roles |= dict.fromkeys(each.ranks, ("waiting", each.summary))
        for event in attempt.events:
            if event.signature.cause == root.cause in SYMPTOMS and event.origin.rank is not None:
                roles.setdefault(event.origin.rank, ("waiting", ""))
        roles |= dict.fromkeys(root.ranks, ("culprit", ""))
    return rank_sets(
        {
            rank: RankRole(attempt.hosts.get(rank, ""), *roles.get(rank, ("unknown", "")))
            for rank in {*attempt.hosts, *roles}
        }
    )
