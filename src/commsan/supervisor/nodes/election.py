"""Which of a run's supervisors leads it: the one with the lowest rank that is still heard."""

import math

from commsan.model.recording import LeaderMessage
from commsan.supervisor.nodes.run_folder import RunFolder

_FIRST_MESSAGE_S = 2.0
_SILENCE_S = 10.0
_RESCAN_S = 2.0
_QUICK_RANKS = 4096  # past this size, a leader's round takes seconds


class Leadership:
    """Follows the other nodes' messages to tell whether this node should lead."""

    def __init__(self) -> None:
        self.leader: str | None = None  # a node with a lower rank, and its latest message
        self.message: LeaderMessage | None = None
        self._heard: dict[str, int] = {}
        self.heard_at = 0.0

    def is_ours(self, lowest: int, size: int, folder: RunFolder | None, now: float) -> bool:
        if lowest == 0 or folder is None:
            return True
        self.heard_at = self.heard_at or now
        is_steady = self.message and not self.message.lowest_rank
        only = self.leader if is_steady and now - self.heard_at < _RESCAN_S else None
        messages = folder.other_messages(only)
        for node, message in sorted(messages.items(), key=lambda item: -item[1].lowest_rank):
            if message.lowest_rank < lowest and self._heard.get(node) != message.beat:
                self._heard[node], self.heard_at = message.beat, now
                self.leader, self.message = node, message
        patience = _SILENCE_S if self.message else _FIRST_MESSAGE_S
        if self.message and self.message.finished_nodes:
            patience = 0  # it has left, and says no more
        # Higher ranks wait longer, so that two thousand nodes do not all step forward at once.
        return now - self.heard_at > (patience + math.log2(lowest)) * max(size / _QUICK_RANKS, 1)
