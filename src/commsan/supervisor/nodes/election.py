"""Which of a run's supervisors judges it: the one with the lowest rank that is still heard."""

import math

from commsan.model.recording import LeaderMessage
from commsan.supervisor.nodes.run_folder import RunFolder

_FIRST_WORD_S = 2.0
_SILENCE_S = 10.0
_LOOK_AROUND_S = 2.0
_QUICK_RANKS = 4096  # past this size, a leader's round takes seconds


class Leadership:
    def __init__(self) -> None:
        self.leader: str | None = None  # a better judge, and its latest verdict
        self.verdict: LeaderMessage | None = None
        self._heard: dict[str, int] = {}
        self.heard_at = 0.0

    def is_ours(self, lowest: int, size: int, folder: RunFolder | None, now: float) -> bool:
        if lowest == 0 or folder is None:
            return True
        self.heard_at = self.heard_at or now
        is_steady = self.verdict and not self.verdict.lowest_rank
        only = self.leader if is_steady and now - self.heard_at < _LOOK_AROUND_S else None
        verdicts = folder.other_verdicts(only)
        for node, verdict in sorted(verdicts.items(), key=lambda item: -item[1].lowest_rank):
            if verdict.lowest_rank < lowest and self._heard.get(node) != verdict.beat:
                self._heard[node], self.heard_at = verdict.beat, now
                self.leader, self.verdict = node, verdict
        patience = _SILENCE_S if self.verdict else _FIRST_WORD_S
        if self.verdict and self.verdict.finished_nodes:
            patience = 0  # it has left, and says no more
        # Higher ranks wait longer, so that two thousand nodes do not all step forward at once.
        return now - self.heard_at > (patience + math.log2(lowest)) * max(size / _QUICK_RANKS, 1)
