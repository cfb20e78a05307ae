"""Picks and amends findings, whichever source they come from."""

from collections.abc import Iterable

from msgspec.structs import replace

from commsan.model.finding import Finding


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def names_a_branch(finding: Finding) -> bool:
    """Tell whether it shows the statement in the job that sent the ranks different ways."""
    return any(side.path for side in finding.sides)


def with_note(finding: Finding, note: str) -> Finding:
    return replace(finding, context=(*finding.context, note))


def at_most_likely(finding: Finding) -> Finding:
    return replace(finding, certainty="likely") if finding.certainty == "proven" else finding


def at_most_warning(finding: Finding) -> Finding:
    return replace(finding, severity="warning") if finding.severity == "error" else finding
