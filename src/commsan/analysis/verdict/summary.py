"""Sums up many jobs by cause, host and GPU."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from commsan.analysis.verdict.action import node_name, points_at_machine
from commsan.model.finding import Finding
from commsan.model.report import Report
from commsan.model.summary import Job, Summary, Tally


def summarise(reports: Sequence[Report]) -> Summary:
    """Each report has its job's path for a scope. An unreadable job's has no command, and a gap."""
    roots = [(report.scope, root) for report in reports if (root := report.root_cause)]
    # A GPU that failed in an earlier attempt is as broken as one that failed in the last.
    blamed = [
        (report.scope, finding)
        for report in reports
        for finding in report.findings
        if finding.certainty != "possible"
        and (finding is report.root_cause or points_at_machine(finding))
    ]
    return Summary(
        jobs=tuple(map(_job, reports)),
        causes=tuple(sorted(_tally(roots, lambda f: [f.cause]), key=lambda t: (-t.count, t.name))),
        hosts=_worst_first(_tally(blamed, _hosts)),
        gpus=_worst_first(_tally(blamed, _gpus)),
    )


def _job(report: Report) -> Job:
    if not report.command:
        return Job(path=report.scope, status="unreadable", summary=report.gaps[0].summary)
    root = report.root_cause
    if report.is_incomplete and report.dry_run and (gap := report.dry_run.gap):
        return Job(
            path=report.scope, status="incomplete", summary=gap.summary, gaps=len(report.gaps)
        )
    if root is None:
        return Job(path=report.scope, status="no-error", gaps=len(report.gaps))
    return Job(
        path=report.scope,
        status="failed",
        cause=root.cause,
        certainty=root.certainty,
        summary=root.summary,
        ranks=root.ranks,
        hosts=root.hosts,
        gpus=root.gpus,
        action=report.action,
        exclude=report.exclude,
        gaps=len(report.gaps),
    )


def _hosts(finding: Finding) -> list[str]:
    return [node_name(host, finding) for host in finding.hosts if host != "localhost"]


def _gpus(finding: Finding) -> list[str]:
    """GPU 3 of one unknown host is not GPU 3 of another."""
    parts = (gpu.partition(":") for gpu in finding.gpus)
    return [f"{node_name(host, finding)}:{gpu}" for host, _, gpu in parts if host and gpu]


def _tally(
    failures: Iterable[tuple[str, Finding]], names: Callable[[Finding], Iterable[str]]
) -> list[Tally]:
    by_name: dict[str, dict[str, list[Finding]]] = {}
    for path, finding in failures:
        for name in names(finding):
            by_name.setdefault(name, {}).setdefault(path, []).append(finding)
    tallies = []
    for name, jobs in by_name.items():
        causes = Counter(c for found in jobs.values() for c in sorted({f.cause for f in found}))
        tallies.append(
            Tally(
                name=name,
                count=len(jobs),
                jobs=tuple(jobs),
                causes=dict(causes.most_common()),
                suspect=sum(any(map(points_at_machine, found)) for found in jobs.values()),
            )
        )
    return tallies


def _worst_first(tallies: list[Tally]) -> tuple[Tally, ...]:
    """A host that merely ran rank 0 of many buggy jobs comes after one that broke twice."""
    return tuple(sorted(tallies, key=lambda tally: (-tally.suspect, -tally.count, tally.name)))
