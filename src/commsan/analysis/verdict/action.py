"""What a scheduler should do about a verdict: retry, exclude hosts, or wait for a fix."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from commsan.analysis.findings import names_a_branch
from commsan.knowledge.exceptions.remedies import remedy_for
from commsan.knowledge.signatures.classifier import Trait, classify, traits_of
from commsan.knowledge.signatures.tables import named
from commsan.model.finding import Finding
from commsan.model.report import Action, Report

# By cause, or else by its family. Whatever is not here is "unknown".
_ACTIONS: dict[str, Action] = {
    "async": "fix",
    "autograd": "fix",
    "backend": "fix",
    "buffer": "fix",
    "collective": "fix",
    "collective.missing-rank": "unknown",  # a skipped call, or as well a stuck file system
    "config": "fix",
    "deadlock": "fix",
    "device": "fix",
    "device.hardware": "exclude",
    "device.memory-pressure": "unknown",
    "device.stalled": "exclude",
    "group": "fix",
    "host": "fix",
    "input": "fix",
    "network.interface": "fix",
    "network.rdma": "retry",
    "network.unreachable": "retry",
    "p2p": "fix",
    "process.device-oom": "fix",
    "process.exception": "fix",
    "process.host-oom": "fix",
    "process.slow": "retry",
    "process.terminated": "retry",
    "rendezvous.environment": "fix",
    "rendezvous.port-in-use": "retry",
    "replica": "fix",
}

# Where one cause covers failures that call for different things, a trait of the quoted evidence
# decides. The first that it has counts.
_ACTIONS_BY_TRAIT: dict[str, dict[Trait, Action]] = {
    "process.terminated": {"scheduler": "retry", "interrupted": "unknown"},
    "network.rdma": {"rdma-setup": "unknown"},
}

# One such failure says little about the machine. A second on the same host does.
_MACHINE_MAY_CAUSE = frozenset(
    {
        "data.corrupted",
        "device.hardware",
        "device.peer-access",
        "device.stalled",
        "network.rdma",
        "network.unreachable",
        "process.crash",
        "process.slow",
    }
)

# These are the job's mistakes, unless one host has them and the others work.
HOST_SET_UP = ("device.not-visible", "device.driver-mismatch", "network.rdma", "network.interface")
FEWEST_OTHER_HOSTS = 2

# Starts with no dash and holds nothing that a shell or a Slurm host list would interpret.
_HOST_NAME = re.compile(r"(?![0-9.]+$)(?!localhost\b)[A-Za-z0-9][A-Za-z0-9_.-]{0,252}")


def with_action(report: Report) -> Report:
    """Return the report with `action` and `exclude` worked out from its root cause."""
    root = report.root_cause
    if root is None or root.certainty == "possible":
        return replace(report, action="unknown", exclude=())
    broken = _broken_machines(report, root)
    action = "exclude" if broken else _usual_action(root)
    hosts = _nodes(broken) if broken else _repeat_hosts(report, root) or _lone_host(report, root)
    if hosts and not _is_most_of_the_job(hosts, report):
        return replace(report, action="exclude", exclude=tuple(sorted(hosts)))
    if action == "exclude":
        # Another allocation may avoid a broken GPU. A stall may as well be the job's own kernel.
        action = "retry" if root.cause == "device.hardware" else "unknown"
    return replace(report, action=action, exclude=())


def points_at_machine(finding: Finding) -> bool:
    return (
        finding.cause in _MACHINE_MAY_CAUSE
        and finding.certainty != "possible"
        and finding.severity != "note"
    )


def node_name(host: str, finding: Finding) -> str:
    """Slurm knows a node by its short name, and Kubernetes by its whole one."""
    return host if finding.pods or not _HOST_NAME.fullmatch(host) else host.partition(".")[0]


def _usual_action(root: Finding) -> Action:
    if action := _action_of_signatures(root):
        return action
    if names_a_branch(root):
        return "fix"
    quoted = [each.text for each in root.evidence]
    if root.cause == "process.exception" and (remedy := remedy_for(quoted)):
        return remedy.action
    for trait, action in _ACTIONS_BY_TRAIT.get(root.cause, {}).items():
        if any(trait in traits_of(text) for text in quoted):
            return action
    return _ACTIONS.get(root.cause) or _ACTIONS.get(root.cause.partition(".")[0], "unknown")


def _action_of_signatures(finding: Finding) -> Action | None:
    """Return the action that the signature of the first quoted line asks for, if any.

    A GPU is taken to be usable only if every line says so. CUDA calls every memory error
    uncorrectable and only the Xid tells how far it went, so CUDA's line does not count.
    """
    quoted = finding.evidence if finding.cause == "device.hardware" else finding.evidence[:1]
    signatures = [match.signature if (match := classify(each.text)) else None for each in quoted]
    actions = {
        signature.action if signature and signature.cause == finding.cause else None
        for signature in signatures
        if signature is not named("device_hardware", "uncorrectable-ecc")
    }
    return actions.pop() if len(actions) == 1 else None


def _broken_machines(report: Report, root: Finding) -> list[Finding]:
    return [
        finding
        for finding in report.findings
        if (finding.cause, finding.attempt, finding.severity) == (root.cause, root.attempt, "error")
        if _usual_action(finding) == "exclude"
    ]


def _repeat_hosts(report: Report, root: Finding) -> set[str]:
    """Return the one host that this attempt's failure and another's have in common.

    Both ends of a bad link are named each time, and nothing then tells which is at fault.
    """
    repeated = _nodes([root]) & _nodes(f for f in report.findings if f.attempt != root.attempt)
    return repeated if len(repeated) == 1 else set()


def _lone_host(report: Report, root: Finding) -> set[str]:
    """Return a host on which no rank could start, while the other hosts waited for it."""
    if root.cause not in HOST_SET_UP or len(root.hosts) != 1 or len(root.ranks) == 1:
        return set()
    (host,) = root.hosts
    own = (each.role for each in report.ranks if each.host == host)
    is_whole = not root.ranks or all(role == "culprit" for role in own)
    waited = {each.host for each in report.ranks if each.role == "waiting"} - {"", host}
    is_alone = is_whole and len(waited) >= FEWEST_OTHER_HOSTS
    return {node_name(host, root)} if is_alone and _is_node(host, root) else set()


def _is_node(host: str, finding: Finding) -> bool:
    return bool(_HOST_NAME.fullmatch(host)) and host not in finding.pods


def _nodes(findings: Iterable[Finding]) -> set[str]:
    return {
        node_name(host, finding)
        for finding in filter(points_at_machine, findings)
        for host in finding.hosts
        if _is_node(host, finding)
    }


def _is_most_of_the_job(hosts: set[str], report: Report) -> bool:
    """What strikes most of a job's machines at once is not the fault of any of them."""
    known = {ranks.host for ranks in report.ranks if ranks.host}
    return len(hosts) > 2 and len(hosts) <= len(known) < 2 * len(hosts)
