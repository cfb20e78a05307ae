"""Says which recorder ran in a world."""

from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from commsan.model.ranks import name_ranks
from commsan.model.recording import RankSummary
from commsan.model.report import Report

_REASONS_SHOWN = 3
_NEITHER = "plugin"  # the rank has no world of torch's, and the NCCL plugin records its calls


def with_recorder(report: Report, summaries: Collection[RankSummary]) -> Report:
    """It is "native" only if every rank's was. Recordings that do not say were made in Python."""
    if summaries and all(summary.recorder == _NEITHER for summary in summaries):
        return report
    stated = [summary for summary in summaries if summary.recorder not in ("", _NEITHER)]
    ranks_by_reason = defaultdict(list)
    for summary in sorted(stated, key=lambda summary: summary.rank):
        if summary.recorder != "native":
            ranks_by_reason[summary.recorder_reason].append(summary.rank)
    reasons = [
        reason if len(ranks) == len(stated) else f"on {name_ranks(ranks)}, {reason}"
        for reason, ranks in ranks_by_reason.items()
    ]
    if rest := [rank for ranks in [*ranks_by_reason.values()][_REASONS_SHOWN:] for rank in ranks]:
        reasons[_REASONS_SHOWN:] = [f"other reasons on {name_ranks(rest)}"]
    is_native = stated and not reasons
    return replace(
        report, recorder="native" if is_native else "python", recorder_reason="; ".join(reasons)
    )
