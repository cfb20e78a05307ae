"""Tells a deadlock among the simulated devices, which the counts of calls cannot show.

On a cluster such a wait may be the network's fault. Here there is none to blame.
"""

from commsan.analysis.dry_run.states import standstill_s, without_side_effects
from commsan.analysis.recordings.states import world_of
from commsan.analysis.recordings.worlds import RecordedWorld, recorded_worlds
from commsan.model.recording import ANY_TAG, NodeState


def are_devices_stuck(node: NodeState, after_s: float) -> bool:
    """`after_s` leaves every rank the time to have looked at its device since the last call."""
    if not any(summary.device_busy for summary in node.ranks) or standstill_s(node.ranks) < after_s:
        return False
    return any(map(_is_stuck, recorded_worlds(without_side_effects([node]))))


def _is_stuck(recorded: RecordedWorld) -> bool:
    summaries = recorded.ranks.values()
    living = [state for state in world_of(recorded).ranks.values() if state.status == "running"]
    is_seen = len(living) == recorded.size and not any(s.uncounted for s in summaries)
    if not is_seen or not any(s.blocked_in and recorded.ranks[s.rank].device_busy for s in living):
        return False
    lanes = ((s.rank, lane) for s in summaries for lane in s.lanes if lane.key.tag != ANY_TAG)
    # No call is missing that a host could yet make.
    return not any(lane.last and recorded.is_unmet(rank, lane) for rank, lane in lanes)
