"""Which calls the report shows as unfinished. No verdict depends on it.

A recorded call stays "issued" until a wait for it returns in Python. That never happens where C++
or a future waits, as in DDP, so there the other records must tell.
"""

from collections.abc import Iterable
from functools import cached_property

from commsan.analysis.describe import is_setup, members_of
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.backends import traits_of
from commsan.model.ops import SYNCHRONISING, Op, OpState, RankState, World
from commsan.model.recording import lane_of


class CallStates:
    """The states of one world's calls."""

    def __init__(self, recorded: RecordedWorld, world: World) -> None:
        self._recorded, self._world = recorded, world

    def of(self, op: Op) -> OpState:
        if op.state != "issued" or op.seq is None or is_setup(op.group):
            return op.state
        own = self._world.ranks[op.rank]
        if self._is_stuck(op) or _is_queued(op, own):
            return "issued"
        is_met = op.seq <= self._recorded.met_up_to(op.rank, lane_of(op))
        if op.is_p2p:
            return "unknown" if is_met else "issued"  # a dropped handle may have cancelled it
        if not is_met:
            is_sure = self._recorded.is_group_heard(op.group)
            is_sure = is_sure and self._recorded.is_counted(op.group)
            return "unknown" if _has_gone_past(op, own) and not is_sure else "issued"
        if _has_gone_past(op, own):
            return "completed"
        parties = list(self._parties(op))
        if op.kind in SYNCHRONISING and any(_has_gone_past(op, party) for party in parties):
            return "completed"
        return "issued" if any(party.is_frozen for party in parties) else "unknown"

    def _is_stuck(self, op: Op) -> bool:
        return (op.channel or op.group, op.seq) in self._stuck

    @cached_property
    def _stuck(self) -> set[object]:
        """The operations in which some party waits, or has failed."""
        return {
            (op.channel or op.group, op.seq)
            for state in self._world.ranks.values()
            for op in (*state.blocked_in, *(op for op in state.ops if op.state == "failed"))
        }

    def _parties(self, op: Op) -> Iterable[RankState]:
        return filter(None, map(self._world.ranks.get, members_of(self._world, op.group)))


def _is_queued(op: Op, state: RankState) -> bool:
    return traits_of(op.backend).runs_ahead and any(op.turn >= e.turn for e in state.blocked_in)


def _has_gone_past(collective: Op, state: RankState) -> bool:
    """Tell whether a rank has ended well, finished a later call in the group, or ended the step."""
    latest = max(map(_steps_ended, state.ops), default=0)
    return (
        state.has_finished
        or state.completed.get(collective.group, 0) >= (collective.seq or 0)
        or (collective.step > 0 and _steps_ended(collective) < latest)
    )


def _steps_ended(op: Op) -> int:
    return op.step if op.is_after_step else op.step - 1
