"""Names a node that went silent, supervisor and all, as the reason why the others lost it."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.describe import distinct
from commsan.analysis.rank_sets import with_culprits
from commsan.analysis.recordings.worlds import lost_its_peers
from commsan.analysis.verdict.causality import explains
from commsan.analysis.verdict.observation import Facts, observe
from commsan.model.finding import Fallout, Finding
from commsan.model.ranks import name_ranks
from commsan.model.recording import NodeState
from commsan.model.report import Report

# Where more fall silent at once, it is the scheduler's clearing up, and no host's fault.
_HOSTS_NAMED = 2
_STUCK_S = 5.0


def with_silent_nodes(
    report: Report, nodes: Sequence[NodeState], running: Sequence[NodeState]
) -> Report:
    """Where ranks lost their peers and a node has gone silent, distrust its last records."""
    root = report.root_cause
    if root is None:
        return report
    heard = {node.node for node in running}
    gone = [node for node in nodes if not node.is_finished and node.node not in heard]
    silent = [s for node in gone for s in node.ranks if not (s.ending or s.failure)]
    cut_off = sorted({s.rank for node in nodes for s in node.ranks if lost_its_peers(s)})
    hosts = distinct(summary.host for summary in silent)
    if not (cut_off and 0 < len(hosts) <= _HOSTS_NAMED):
        return report
    ranks = tuple(sorted({summary.rank for summary in silent}))
    lost = Finding(
        cause="peer.lost",
        severity="error",
        certainty="possible",
        summary=f"{name_ranks(ranks)} fell silent on {' and '.join(hosts)}, supervisor and all",
        ranks=ranks,
        hosts=hosts,
        pods=distinct(summary.pod for summary in silent if summary.pod),
        evidence=root.evidence[:1],
        fix=("Ask the scheduler and dmesg whether that host went down, or its job was killed.",),
        fallout=(Fallout(summary="lost the connection", ranks=tuple(cut_off)),),
        attempt=root.attempt,
    )
    moving = frozenset(summary.rank for summary in silent if summary.quiet_s < _STUCK_S)
    if not explains(observe(lost, facts=Facts(unheard=moving)), observe(root)):
        return report
    findings = tuple(lost if finding is root else finding for finding in report.findings)
    return replace(report, findings=findings, ranks=with_culprits(report.ranks, ranks))
