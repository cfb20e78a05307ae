"""Adds what dumps' timings show to a report whose errors are already decided."""

from msgspec.structs import replace

from commsan.analysis.verdict.observation import Kind, kind_of
from commsan.model.collector import without_collector
from commsan.model.dumped import DumpTimes
from commsan.model.finding import Finding, Gap
from commsan.model.grades import SEVERITIES
from commsan.model.report import Report


def with_slowness(
    report: Report, times: DumpTimes | Gap | None, attempt: int, is_alone: bool = False
) -> Report:
    """`is_alone` says that the dumps are all the evidence, so that their silence needs a reason."""
    # Ranks that are out of step pair calls that have nothing to do with one another.
    if times is None or any(kind_of(finding) is Kind.MISMATCH for finding in report.findings):
        return report
    with without_collector():
        found = times if isinstance(times, Gap) else _explain(times)
    if isinstance(found, Gap):
        is_wanted = is_alone and not report.findings
        return replace(report, gaps=(*report.gaps, found)) if is_wanted else report
    findings = list(report.findings)
    for finding in found.findings:
        # A recording's launches only estimate the same cause, but its samples know the line.
        for estimate in [
            each for each in report.findings if each in findings and _is_same(each, finding)
        ]:
            findings.remove(estimate)
            finding = replace(finding, sites=estimate.sites or finding.sites, hosts=estimate.hosts)
        findings.append(replace(finding, attempt=attempt))
    findings.sort(key=lambda each: SEVERITIES.index(each.severity))
    return replace(report, findings=tuple(findings), timing=report.timing or found.timing)


def _is_same(one: Finding, other: Finding) -> bool:
    if not one.slowness or not other.slowness or one.ranks != other.ranks:
        return False
    return (one.slowness.kind == "pause") == (other.slowness.kind == "pause")


def _explain(times: DumpTimes) -> Report | Gap:
    # Most dumps have no timings, and should not pay for loading these.
    from commsan.analysis.dump_times.doubts import trustworthy
    from commsan.analysis.dump_times.kernels import place_kernels
    from commsan.analysis.slowness.choice import MOST_CALLS, ranks_to_replay
    from commsan.analysis.slowness.verdict import explain_slowness

    timeline = times.read(ranks_to_replay(times.work, times.groups, times.messages), MOST_CALLS)
    if isinstance(timeline, Gap):
        return timeline
    if times.poll_ns:
        place_kernels(timeline, times.poll_ns)
    verdict = explain_slowness(timeline)
    if not verdict.steps or not verdict.timing:
        summary = "the dumps hold too few rounds of repeating calls to look for slowness"
        return Gap(summary=summary, remedy="Raise TORCH_FR_BUFFER_SIZE, or dump later.")
    findings = trustworthy(verdict.findings, timeline, times.poll_ns)
    return Report(findings=tuple(findings), timing=verdict.timing)
