"""Why a dry run ended early, where that is not the job's fault."""

from collections.abc import Sequence

from commsan.analysis.recordings.worlds import has_failed
from commsan.model.dry_run import Cut
from commsan.model.finding import Gap
from commsan.model.ranks import name_ranks
from commsan.model.recording import NodeState, RankSummary

LESS_MEMORY = "Run fewer ranks, or use a machine with more memory."


def cuts_of(node: NodeState) -> list[Cut]:
    """Return those that the supervisor was told of, and those that the records show."""
    if node.dry_run is None:
        return []
    cuts = list(node.dry_run.cuts)
    if node.signal:
        cuts.append(Cut(gap=Gap(summary=f"it was stopped from outside by {node.signal}")))
    explained = {rank for cut in cuts for rank in cut.ranks}
    failed = [s for s in node.ranks if has_failed(s) and s.rank not in explained]
    return [*cuts, *_killed([s for s in failed if s.pid not in node.dry_run.self_killed])]


def _killed(failed: Sequence[RankSummary]) -> list[Cut]:
    """A job may kill a helper of its own, which then has a world of itself alone."""
    ranks = sorted(
        s.rank
        for s in failed
        if s.ending and s.ending.how == "vanished" and not s.failure and s.size > 1
    )
    if not ranks:
        return []
    summary = f"{name_ranks(ranks, 'was', 'were')} killed, as when this machine runs out of memory"
    return [Cut(gap=Gap(summary=summary, remedy=LESS_MEMORY), ranks=tuple(ranks))]
