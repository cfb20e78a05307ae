"""What is wrong with a job's settings: bad values and names, conflicts, and known bugs."""

from collections.abc import Iterable

from msgspec.structs import replace

from commsan.analysis.settings.combinations import review_combinations
from commsan.analysis.settings.launchers import review_launcher
from commsan.analysis.settings.names import review_names
from commsan.analysis.settings.resources import review_resources
from commsan.analysis.settings.values import review_values
from commsan.analysis.settings.view import JobView
from commsan.model.config import JobConfig
from commsan.model.finding import Finding
from commsan.model.grades import SEVERITIES
from commsan.model.launch import JobSpec


def review_settings(config: JobConfig) -> list[Finding]:
    """Review a job that has started. What it did is the verdict, so none of these is an error."""
    return [
        replace(finding, severity="warning") if finding.severity == "error" else finding
        for finding in review_jobs([JobSpec(config=config)])
    ]


def review_jobs(jobs: Iterable[JobSpec]) -> list[Finding]:
    """Review launches. A fault that several of them share is one finding."""
    reviews = (review_values, review_names, review_combinations, review_launcher, review_resources)
    found = [one for view in map(JobView, jobs) for review in reviews for one in review(view)]
    distinct: dict[object, Finding] = {}
    for finding in in_order(found):
        distinct.setdefault((finding.summary, finding.sites[:1]), finding)
    return list(distinct.values())


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Put the gravest first, and equals in the order of their lines."""
    return sorted(
        findings,
        key=lambda f: (SEVERITIES.index(f.severity), [(s.file, s.line) for s in f.sites[:1]]),
    )
