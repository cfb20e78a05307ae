"""Tells when processes share a rank. On one machine they pass for attempts, and wait for ever."""

from commsan.analysis.dry_run.states import standstill_s
from commsan.analysis.grouping import grouped_by
from commsan.analysis.recordings.worlds import main_stack
from commsan.model.dry_run import Cut
from commsan.model.finding import Gap
from commsan.model.ranks import name_ranks
from commsan.model.recording import NodeState

_GLOBAL_RANK = "Give init_process_group the rank from RANK: LOCAL_RANK starts at 0 on each node."


def shared_ranks(node: NodeState) -> Cut | None:
    """Several worlds at one address also repeat their ranks, but leave none out for long."""
    living = [summary for summary in node.ranks if not summary.ending and not summary.has_left]
    if not 0 < standstill_s(living) >= node.limits.stall_after_s:
        return None
    for (_, size), world in grouped_by(living, lambda s: (s.world_name, s.size)).items():
        by_rank = grouped_by(world, lambda summary: summary.rank)
        if len(by_rank) < size <= len(world):
            twice = name_ranks(rank for rank, same in by_rank.items() if len(same) > 1)
            never = name_ranks(set(range(size)) - by_rank.keys())
            summary = f"several processes joined as {twice}, and none as {never}"
            return Cut(gap=Gap(summary=summary, remedy=_GLOBAL_RANK), frames=main_stack(world[0]))
    return None
