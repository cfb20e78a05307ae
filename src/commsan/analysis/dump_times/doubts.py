"""Which causes of slowness can be believed from dumps, which have no steps and coarse times.

A ring that holds only a few steps still has repeating calls: those of layers and microbatches.
Between such rounds, the rest of a step looks like a pause.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median_low

from commsan.analysis.slowness.rounds import inferred_step_ends
from commsan.model.finding import Finding
from commsan.model.tracks import Timeline

_LEAST_POLLS = {"pause": 6, "slowed": 12}  # that such a cause must have cost in all
_FEW_ODD_CALLS = 0.05


def trustworthy(findings: Sequence[Finding], timeline: Timeline, poll_ns: int) -> list[Finding]:
    counts = _calls_by_round(timeline) if findings else []
    usual = median_low(counts or [0])
    odd = sum(abs(count - usual) for count in counts)

    def holds(finding: Finding) -> bool:
        cost = finding.slowness
        # These compare ranks within the same rounds, by the kernels' exact lengths.
        if cost is None or cost.kind in ("rank", "host", "link"):
            return True
        if cost.step_s * len(counts) * 1e9 < _LEAST_POLLS.get(cost.kind, 0) * poll_ns:
            return False
        if cost.kind not in _LEAST_POLLS or 0 < len(finding.ranks) <= len(timeline.tracks) / 2:
            return odd <= _FEW_ODD_CALLS * sum(counts)
        return not odd and usual > 1

    return list(filter(holds, findings))


def _calls_by_round(timeline: Timeline) -> list[int]:
    """The first round is left out, as DDP sorts its buckets after it."""
    for rank, track in sorted(timeline.tracks.items()):
        if found := inferred_step_ends(replace(timeline, tracks={rank: track}), {rank: 0}):
            issues = sorted(call.issued for call in track.calls)
            edges = [bisect_left(issues, end) for end in found[rank].values()]
            return [two - one for one, two in pairwise(edges[1:])]
    return []
