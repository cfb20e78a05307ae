"""Keeps out of a dry run's findings whatever is about this machine or its speed."""

from collections.abc import Sequence

from commsan.analysis.recordings.failures import has_timed_out
from commsan.analysis.verdict.observation import HANGS
from commsan.model.finding import Finding, Gap
from commsan.model.recording import RankSummary

_OF_THE_MACHINE = (
    *("host.", "network.", "rendezvous.", "peer.lost", "timeout."),
    *("process.host-oom", "process.terminated", "process.slow", "process.frozen"),
    "data.",  # a loss that is not finite, say, which was computed from made-up values
)
_LONGER_TIMEOUT = "Ranks take turns on this machine's cores. Give the groups a longer timeout."


def jobs_own(
    findings: Sequence[Finding], ranks: Sequence[RankSummary]
) -> tuple[list[Finding], list[Gap]]:
    """Return the findings that would hold on a cluster, and a gap for each other error."""
    timed_out = any(map(has_timed_out, ranks))
    kept, gaps = [], []
    for finding in findings:
        is_error = finding.severity == "error"
        if is_error and timed_out and finding.cause in HANGS and finding.certainty != "proven":
            summary = f"a timeout ran out, and the wait may have ended: {finding.summary}"
            gaps.append(Gap(summary=summary, remedy=_LONGER_TIMEOUT))
        elif is_error and (not ranks or finding.cause.startswith(_OF_THE_MACHINE)):
            start = "the job failed on this machine" if ranks else "no rank started"
            gaps.append(
                Gap(summary=f"{start}: {finding.summary}", remedy=" ".join(finding.fix[:1]))
            )
        elif is_error or not finding.cause.startswith(("config.", *_OF_THE_MACHINE)):
            kept.append(finding)
    return kept, gaps
