"""Counts the launcher's restarts of this node's ranks, as their recordings appear.

A node can count only the attempts that it took part in. `analysis/recordings/numbering.py` turns
all nodes' counts into the job's attempts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from commsan.model.recording import RankSummary


@dataclass
class _Generation:
    number: int
    restart: int
    world: str
    ranks: dict[int, int] = field(default_factory=dict)  # their process ids


class Generations:
    """Tells which start of the ranks a recording belongs to, although rank numbers repeat."""

    def __init__(self, is_recording: Callable[[int], bool]) -> None:
        self._is_recording = is_recording
        self._by_world: dict[str, _Generation] = {}
        self._elastic: _Generation | None = None

    def generation_of(self, summary: RankSummary) -> int:
        if summary.max_restarts:
            return self._under_elastic_launcher(summary)
        current = self._by_world.get(summary.world_name)
        if current is None or summary.rank in current.ranks:
            current = self._by_world[summary.world_name] = _after(current, summary)
        current.ranks[summary.rank] = summary.pid
        return current.number

    def _under_elastic_launcher(self, summary: RankSummary) -> int:
        """Only the node that failed counts a restart, and the port may change with it."""
        current = self._elastic
        if current is None or _is_restart(current, summary, self._is_recording):
            current = self._elastic = _after(current, summary)
        current.ranks.setdefault(summary.rank, summary.pid)
        return current.number


def _is_restart(
    last: _Generation, summary: RankSummary, is_recording: Callable[[int], bool]
) -> bool:
    if summary.restart > last.restart:
        return True
    pids = last.ranks.values()
    if summary.pid in pids or any(map(is_recording, pids)):
        return False
    return summary.rank in last.ranks or summary.world_name != last.world


def _after(last: _Generation | None, summary: RankSummary) -> _Generation:
    number = summary.restart
    if last:
        number = last.number + max(summary.restart - last.restart, 1)
    return _Generation(number, summary.restart, summary.world_name)
