"""What is wrong with a job's settings: bad values and names, conflicts, and known bugs."""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from commsan.analysis.settings.combinations import review_combinations
from commsan.analysis.settings.faults import SettingFault
from commsan.analysis.settings.launchers import review_launcher
from commsan.analysis.settings.layouts.review import review_layout
from commsan.analysis.settings.names import review_names
from commsan.analysis.settings.processes import review_processes
from commsan.analysis.settings.resources import review_resources
from commsan.analysis.settings.values import review_values
from commsan.analysis.settings.view import JobView
from commsan.model.config import JobConfig
from commsan.model.finding import Finding
from commsan.model.grades import SEVERITIES
from commsan.model.launch import JobSpec

_Review = Callable[[JobView], Iterable[SettingFault]]
_ALWAYS = (
    review_values,
    review_names,
    review_combinations,
    review_launcher,
    review_processes,
    review_resources,
)
# A job that has started was judged by its framework, whose own word is in the log.
_BEFORE_START = (*_ALWAYS, review_layout)


def review_settings(config: JobConfig) -> list[Finding]:
    return [fault.finding for fault in faults_of_started_job(config)]


def faults_of_started_job(config: JobConfig) -> list[SettingFault]:
    """What the job went on to do decides the verdict, so none of these is an error."""
    return [
        fault._replace(finding=replace(fault.finding, severity="warning"))
        if fault.finding.severity == "error"
        else fault
        for fault in find_faults([JobSpec(config=config)], _ALWAYS)
    ]


def find_faults(
    jobs: Iterable[JobSpec], reviews: Sequence[_Review] = _BEFORE_START
) -> list[SettingFault]:
    """Review launches. A fault that several of them share is given once."""
    found = [one for view in map(JobView, jobs) for review in reviews for one in review(view)]
    distinct: dict[object, SettingFault] = {}
    for fault in sorted(found, key=lambda fault: _order(fault.finding)):
        distinct.setdefault((fault.finding.summary, fault.finding.sites[:1]), fault)
    return list(distinct.values())


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Put the most severe first, and equals in the order of their lines."""
    return sorted(findings, key=_order)


def _order(finding: Finding) -> tuple[int, list[tuple[str, int]]]:
    return SEVERITIES.index(finding.severity), [(s.file, s.line) for s in finding.sites[:1]]
