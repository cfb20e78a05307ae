"""A finding on a job's settings, together with which settings it is about."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from commsan.model.config import Setting
from commsan.model.finding import Certainty, Evidence, Finding, Severity
from commsan.model.launch import is_tentative, lines_of


class SettingFault(NamedTuple):
    """What a review finds. A name may be a pattern, as in a known bug, and need not be set."""

    finding: Finding
    variables: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # with hyphens for underscores, and no leading dashes
    packages: tuple[str, ...] = ()  # whose version matters

    def has_variable(self, name: str) -> bool:
        return any(re.fullmatch(pattern, name) for pattern in self.variables)

    def has_flag(self, name: str) -> bool:
        return any(re.fullmatch(pattern, name) for pattern in self.flags)


def make_fault(
    cause: str,
    severity: Severity,
    certainty: Certainty,
    summary: str,
    *,
    at: Sequence[Setting],
    consequence: str,
    fix: Sequence[str],
    sources: Sequence[str],
    hints: Sequence[Setting] = (),
    variables: Sequence[str] = (),
) -> SettingFault:
    """Build a finding on the settings `at`. One that may not apply is neither error nor proven."""
    if any(map(is_tentative, at)):
        severity = "warning" if severity == "error" else severity
        certainty = "likely" if certainty == "proven" else certainty
    sites = lines_of(*at)
    quoted = [site for site in lines_of(*hints) if site not in sites]
    finding = Finding(
        cause=cause,
        severity=severity,
        certainty=certainty,
        summary=summary,
        context=(consequence,),
        sites=sites,
        evidence=tuple(Evidence(file=s.file, line=s.line, text=s.code) for s in quoted[:2]),
        fix=tuple(fix),
        references=tuple(sources),
    )
    return SettingFault(finding, tuple(variables))
