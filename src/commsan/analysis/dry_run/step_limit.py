"""Decides when a job has been through --steps, and when its held ranks must go on instead."""

from collections.abc import Sequence

from commsan.analysis.dry_run.states import standstill_s, without_side_effects
from commsan.analysis.recordings.states import world_of
from commsan.analysis.recordings.worlds import has_failed, is_victim, recorded_worlds
from commsan.model.dry_run import Cut
from commsan.model.finding import Gap
from commsan.model.ranks import name_ranks
from commsan.model.recording import NodeState, RankSummary
from commsan.model.words import counted

_BLOCKED_S = 1.0
_ASLEEP_S = 5.0  # the others may wait for a held rank where we cannot see it, as in the store
_BUSY_S = 30.0  # or poll for it
_RAISES_FOR_UNEVEN = 3
_MOST_RAISES = 6


class StepLimit:
    """Ranks wait before the step after `limit`, and each raise is twice as large as the last.

    A wait for a held rank may be part of the next step, or a hang. Only letting that rank go on
    tells: then the wait either ends, or the analysis proves that it never will.
    """

    def __init__(self, steps: int) -> None:
        self.limit = self._steps = steps
        self.is_reached = False
        self.cut: Cut | None = None
        self._raises = 0
        self._positions: dict[str, int] = {}  # by recording, at the last raise

    def review(self, node: NodeState) -> None:
        # A helper process may make a world of itself alone.
        ranks = [summary for summary in node.ranks if summary.size > 1 or summary.steps]
        living = [summary for summary in ranks if not summary.ending]
        # One that is held within the limit has yet to notice that it was raised.
        held = [summary for summary in living if summary.held and summary.held_after >= self.limit]
        if not held or not _are_all_there(node):
            return
        rest = [s for s in living if not (s.held == "done" and s.held_after >= self.limit)]
        has_lost_ranks = any(s.ending and s.ending.how != "moved-on" for s in _peers(ranks, held))
        if not rest and (self._raises or not has_lost_ranks):
            self.is_reached = True
        elif not rest:
            self._raise(living)  # if they need those that have ended, that shows in the next step
        elif self._is_at_rest(node, rest):
            self._decide(living, rest)

    def _is_at_rest(self, node: NodeState, rest: Sequence[RankSummary]) -> bool:
        """While any rank is on its way, the devices of the held ones may yet catch up.

        If they are stuck, the analysis gets the time to prove it.
        """
        still_s = standstill_s(rest)
        if still_s >= _ASLEEP_S or min(summary.quiet_s for summary in rest) >= _BUSY_S:
            return True
        if still_s < _BLOCKED_S:
            return False
        blocked = blocked_ranks(node)
        return all(not summary.held and summary.recording in blocked for summary in rest)

    def _decide(self, living: Sequence[RankSummary], rest: Sequence[RankSummary]) -> None:
        behind = [summary for summary in rest if not self._is_served(summary)]
        if not behind:
            self.is_reached = True
        elif self._raises < _MOST_RAISES:
            self._raise(living)
        elif min(summary.quiet_s for summary in behind) >= _BUSY_S:
            who = name_ranks((summary.rank for summary in behind), "was", "were")
            more = counted(self.limit - self._steps, "more step")
            summary = f"{who} still waiting after the others had run {more}"
            self.cut = Cut(gap=Gap(summary=summary, remedy="Run the job to its end instead."))

    def _is_served(self, summary: RankSummary) -> bool:
        """Tell whether a rank has had its steps, and its wait at the last raise has ended."""
        if summary.held or summary.position <= self._positions.get(summary.recording, 1 << 62):
            return False
        steps = summary.steps_ended
        return steps >= self._steps or self._raises >= _RAISES_FOR_UNEVEN

    def _raise(self, living: Sequence[RankSummary]) -> None:
        self.limit += 1 << self._raises
        self._raises += 1
        self._positions = {summary.recording: summary.position for summary in living}


def blocked_ranks(node: NodeState) -> set[str]:
    """Return the recordings of the ranks that wait in a call."""
    return {
        recorded.ranks[rank].recording
        for recorded in recorded_worlds(without_side_effects([node]))
        for rank, state in world_of(recorded).ranks.items()
        if state.blocked_in
    }


def _are_all_there(node: NodeState) -> bool:
    """Once a rank has failed, it is for the launcher to end the job."""
    return all(
        len(recorded.ranks) == recorded.size
        and not any(has_failed(s) or is_victim(s) or s.exit_code for s in recorded.ranks.values())
        for recorded in recorded_worlds([node])
        if any(summary.held for summary in recorded.ranks.values())
    )


def _peers(ranks: Sequence[RankSummary], held: Sequence[RankSummary]) -> list[RankSummary]:
    worlds = {(summary.world_name, summary.generation) for summary in held}
    return [summary for summary in ranks if (summary.world_name, summary.generation) in worlds]
