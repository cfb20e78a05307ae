"""How each rank is drawn: by its role, unless a warning blames it."""

from collections.abc import Iterable
from typing import Literal

from commsan.model.finding import Finding
from commsan.model.report import Report, Role
from commsan.render.phrases import ROLES

Standing = Role | Literal["warned"]

STANDINGS = {"culprit": ROLES["culprit"], "warned": "named in a warning"} | ROLES


def warned_ranks(findings: Iterable[Finding]) -> set[int]:
    return {rank for finding in findings if finding.severity == "warning" for rank in finding.ranks}


def standings(report: Report) -> dict[int, Standing]:
    roles = {rank: each.role for each in report.ranks for rank in each.ranks}
    # A warning about every rank tells none apart, and would hide what an error did to them.
    warned = warned_ranks(
        finding
        for finding in report.findings
        if report.root_cause is None or not roles.keys() <= set(finding.ranks)
    )
    return {
        rank: "warned" if rank in warned and role != "culprit" else role
        for rank, role in roles.items()
    }
