"""The verdict on what `commsan probe` measured."""

from msgspec.structs import replace

from commsan.analysis.probe.agreement import explain_agreement
from commsan.analysis.probe.collectives import explain_bandwidth, explain_collectives
from commsan.analysis.probe.devices import explain_devices
from commsan.analysis.probe.ipc import explain_ipc
from commsan.analysis.probe.links import explain_links
from commsan.analysis.probe.phrases import hosts_of
from commsan.analysis.probe.rendezvous import explain_rendezvous
from commsan.analysis.probe.speed import explain_speed
from commsan.analysis.rank_sets import RankRole, rank_sets
from commsan.analysis.verdict.action import node_name, points_at_machine, with_action
from commsan.analysis.verdict.causality import fold_effects
from commsan.analysis.verdict.observation import Facts, findings_of, observe
from commsan.model.finding import Finding, Gap
from commsan.model.grades import SEVERITIES
from commsan.model.probe import ProbeResults
from commsan.model.report import RankSet, Report
from commsan.model.words import counted


def explain_results(results: ProbeResults) -> Report:
    speed = explain_speed(results)
    parts = (
        explain_rendezvous(results),
        explain_agreement(results),
        explain_devices(results),
        explain_links(results),
        speed,
        explain_collectives(results),
        explain_bandwidth(results),
        explain_ipc(results),
    )
    # The steps run in the order in which a job depends on them, so that order is kept.
    placed = (_with_hosts(results, each) for part in parts for each in part.findings)
    found = (observe(each, facts=Facts(at_start=True)) for each in placed)
    by_severity = sorted(found, key=lambda each: SEVERITIES.index(each.finding.severity))
    findings = findings_of(fold_effects(by_severity))
    gaps = [gap for part in parts for gap in part.gaps]
    if results.interruption:
        gaps.append(Gap(summary=f"the probe ended early: {results.interruption}"))
    hosts = {member.host for member in results.members}
    return Report(
        findings=findings,
        gaps=tuple(gaps),
        scope=f"{counted(len(results.members), 'rank')} on {counted(len(hosts), 'host')}, "
        f"{results.backend}",
        ranks=_roles(results, findings),
        versions=results.members[0].versions,
        settings=results.members[0].variables,
        stages=tuple(stage for part in parts for stage in part.stages),
        links=speed.links,
    )


def with_probe_action(report: Report) -> Report:
    """A fault that a probe pins on some machines is there to stay, unlike one that ends a job."""
    report = with_action(report)
    root = report.root_cause
    if root is None or not points_at_machine(root) or report.action == "exclude":
        return report
    if 0 < 2 * len(root.hosts) < len({ranks.host for ranks in report.ranks}):
        exclude = tuple(sorted(node_name(host, root) for host in root.hosts))
        return replace(report, action="exclude", exclude=exclude)
    return replace(report, action="fix")


def _with_hosts(results: ProbeResults, finding: Finding) -> Finding:
    """A stage names hosts itself only for ranks that never joined."""
    return replace(finding, hosts=finding.hosts or hosts_of(results, finding.ranks))


def _roles(results: ProbeResults, findings: tuple[Finding, ...]) -> tuple[RankSet, ...]:
    blamed = {r: f.cause for f in reversed(findings) if f.severity == "error" for r in f.ranks}
    hosts = {member.rank: member.host for member in results.members}
    roles = {rank: RankRole(host, "finished") for rank, host in hosts.items()}
    for rank, cause in blamed.items():
        roles[rank] = RankRole(hosts.get(rank, ""), "culprit", f"failed with {cause}")
    return rank_sets(roles)
