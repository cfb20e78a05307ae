"""Lowers the findings that a user has accepted to notes."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from commsan.analysis.verdict.action import with_action
from commsan.model.finding import Finding, Site
from commsan.model.report import Report
from commsan.model.suppression import Suppression


def suppress(report: Report, suppressions: Sequence[Suppression]) -> Report:
    """Return the report with matching findings last, as notes, and its action worked out again."""
    findings = tuple(_suppressed(finding, suppressions) for finding in report.findings)
    if findings == report.findings:
        return report
    ordered = tuple(sorted(findings, key=lambda finding: bool(finding.suppressed)))
    return with_action(replace(report, findings=ordered))


def _suppressed(finding: Finding, suppressions: Sequence[Suppression]) -> Finding:
    rule = next((rule for rule in suppressions if _matches(rule, finding)), None)
    if rule is None or finding.suppressed:
        return finding
    return replace(finding, severity="note", suppressed=rule.reason)


def _matches(rule: Suppression, finding: Finding) -> bool:
    if not fnmatchcase(finding.cause, rule.cause):
        return False
    return not (rule.file or rule.function) or any(_covers(rule, site) for site in finding.sites)


def _covers(rule: Suppression, site: Site) -> bool:
    return (
        (not rule.file or _ends_in(site.file, rule.file))
        and rule.line in (None, site.line)
        and rule.function in ("", site.function)
    )


def _ends_in(path: str, pattern: str) -> bool:
    """Compare whole components from the end, since a checkout lies elsewhere on each machine."""
    path, pattern = (text.replace("\\", "/").removeprefix("./") for text in (path, pattern))
    return f"/{path}".endswith(f"/{pattern}") or any(
        fnmatchcase(path, prefix + pattern) for prefix in ("", "*/")
    )
