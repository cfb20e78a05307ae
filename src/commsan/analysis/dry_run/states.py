"""Takes out of a dry run's states what the dry run itself has caused.

The rest of the analysis then sees a job like any other, which is still running where we ended it.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.dry_run.cuts import cuts_of
from commsan.analysis.recordings.hazards import followed_a_failure
from commsan.analysis.recordings.worlds import is_victim
from commsan.model.dry_run import Cut, DryRunState
from commsan.model.frames import user_frames
from commsan.model.lanes import EVERY_GROUP
from commsan.model.ops import Op
from commsan.model.recording import NodeState, RankSummary


def without_side_effects(nodes: Sequence[NodeState]) -> list[NodeState]:
    return [_node(node, node.dry_run) if node.dry_run else node for node in nodes]


def standstill_s(ranks: Sequence[RankSummary]) -> float:
    """Return how long no rank has communicated, or 0 if any still computes or waits its turn to."""
    # One that has left counts only while its device holds it in the teardown.
    living = [s for s in ranks if not s.ending and (not s.has_left or s.device_busy)]
    if not all(summary.is_idle and summary.is_fresh for summary in living):
        return 0.0
    return min((summary.quiet_s for summary in living), default=0.0)


def _node(node: NodeState, state: DryRunState) -> NodeState:
    cuts = cuts_of(node)
    ranks = [_before_the_cut(s) if _was_cut(s, cuts) else s for s in node.ranks]
    # Ranks share the cores, so waiting for one that computes, or that we hold, says nothing.
    still_s = 0.0 if any(summary.held for summary in ranks) else standstill_s(ranks)
    limits = replace(node.limits, stall_after_s=0.0) if state.are_devices_stuck else node.limits
    return replace(node, ranks=tuple(_untimed(s, still_s) for s in ranks), signal="", limits=limits)


def _untimed(summary: RankSummary, still_s: float) -> RankSummary:
    if summary.held:  # its line, in a forward pass perhaps, must not be taken for a wait
        threads = tuple(replace(t, frames=()) if t.is_main else t for t in summary.threads)
        summary = replace(summary, threads=threads, is_idle=False)
    return replace(
        summary,
        waited_s=summary.waited_s if summary.ending else min(summary.waited_s, still_s),
        device_bytes=None,
        ignored_timeouts=(),
        world_timeout_s=None,
        pace=None,
    )


def _was_cut(summary: RankSummary, cuts: Sequence[Cut]) -> bool:
    """A rank that fails on a cut's own line may have been killed before it could tell of it."""
    ending, failure = summary.ending, summary.failure
    if not cuts or (ending and ending.how == "moved-on"):
        return False
    if is_victim(summary) or (ending and ending.in_teardown):
        return True
    line = user_frames(failure.frames) if failure else None
    return any(summary.rank in cut.ranks or line == user_frames(cut.frames) for cut in cuts)


def _before_the_cut(summary: RankSummary) -> RankSummary:
    """Return it as a rank that may yet do anything. Its calls in `finally` blocks do not count."""

    def unfailed(op: Op) -> Op:
        return replace(op, state="issued") if op.state == "failed" else op

    cleaning_up = [op.index for op in summary.recent if op.index in summary.handling]
    uncounted = {EVERY_GROUP: min(cleaning_up) - 1} if cleaning_up else {}
    hazards = (
        hazard
        for hazard in summary.hazards
        if hazard.kind != "dropped" or not (hazard.error or followed_a_failure(summary, hazard))
    )
    return replace(
        summary,
        ending=None,
        failure=None,
        exit_code=None,
        has_left=False,
        is_leaving=False,
        is_sampled=False,
        is_idle=False,
        threads=(),
        handling={},
        hazards=tuple(hazards),
        recent=tuple(map(unfailed, summary.recent)),
        uncounted=uncounted | summary.uncounted,
    )
