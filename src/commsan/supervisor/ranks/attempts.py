"""Tells a launcher's attempts apart, alike on every node, although rank numbers repeat."""

from collections.abc import Callable
from dataclasses import dataclass, field

from commsan.model.recording import RankSummary


@dataclass
class _Attempt:
    generation: int
    restart: int
    world: str
    ranks: dict[int, int] = field(default_factory=dict)  # their process ids


class Attempts:
    def __init__(self, is_recording: Callable[[int], bool]) -> None:
        self._is_recording = is_recording
        self._by_world: dict[str, _Attempt] = {}
        self._elastic: _Attempt | None = None

    def generation_of(self, summary: RankSummary) -> int:
        if summary.max_restarts:
            return self._under_elastic_launcher(summary)
        attempt = self._by_world.get(summary.world_name)
        if attempt is None or summary.rank in attempt.ranks:
            attempt = self._by_world[summary.world_name] = _after(attempt, summary)
        attempt.ranks[summary.rank] = summary.pid
        return attempt.generation

    def _under_elastic_launcher(self, summary: RankSummary) -> int:
        """Only the node that failed counts a restart, and the port may change with it."""
        attempt = self._elastic
        if attempt is None or _begins_anew(attempt, summary, self._is_recording):
            attempt = self._elastic = _after(attempt, summary)
        attempt.ranks.setdefault(summary.rank, summary.pid)
        return attempt.generation


def _begins_anew(last: _Attempt, summary: RankSummary, is_recording: Callable[[int], bool]) -> bool:
    if summary.restart > last.restart:
        return True
    pids = last.ranks.values()
    if summary.pid in pids or any(map(is_recording, pids)):
        return False
    return summary.rank in last.ranks or summary.world_name != last.world


def _after(last: _Attempt | None, summary: RankSummary) -> _Attempt:
    generation = summary.restart
    if last:
        generation = last.generation + max(summary.restart - last.restart, 1)
    return _Attempt(generation, summary.restart, summary.world_name)
