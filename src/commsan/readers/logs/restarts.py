"""Tells where one attempt ends in a file and the next begins.

Several nodes' logs joined end to end look much like restarts, so a boundary needs proof: the
launcher or scheduler says so, or something that happens once happens again, and later.
"""

import re
from collections.abc import Hashable, Set
from typing import NamedTuple

from commsan.model.logs import Timestamp
from commsan.readers.logs.prefixes import LogLine
from commsan.readers.logs.times import seconds_between

_ANNOUNCED = (
    *("will restart worker group", "Restarting worker group", "DUE TO JOB REQUEUE"),
    *("DUE TO PREEMPTION", "DUE TO NODE FAILURE", "DUE TO TIME LIMIT"),
)
LAUNCHER_STARTS = ("Setting OMP_NUM_THREADS", "Starting elastic_operator")
_RANK_STARTS = ("[Gloo] Rank", "- Init START")
_GAVE_UP = "ChildFailedError"
CUES = (*_ANNOUNCED, *LAUNCHER_STARTS, *_RANK_STARTS, _GAVE_UP)
_SHORTEST_ATTEMPT_S, _MAX_STARTS = 1, 100_000


class _Failure(NamedTuple):
    line: int
    timestamp: Timestamp | None


class Restarts:
    """Follows one attempt. Its methods return the line on which the next one begins, if any."""

    def __init__(self) -> None:
        self.failures = 0
        self._announced = False
        self._ended_at = 0
        self._ended_time: Timestamp | None = None
        self._agents: dict[str, _Failure] = {}
        self._starts: dict[Hashable, int | None] = {}

    def see(self, line: LogLine, cues: Set[str]) -> int | None:
        if not cues.isdisjoint(_ANNOUNCED):
            self._announced, self._ended_at = True, line.number
        if _GAVE_UP in cues:
            self._agents.clear()
        if not cues.isdisjoint(LAUNCHER_STARTS):
            if self._announced and _apart(line.timestamp, self._ended_time, 0):
                self._announced = False  # another node's log, from before the announcement
            later = _apart(self._ended_time, line.timestamp, 0)
            return line.number if self._announced or later else None
        origin = line.origin
        for cue in cues & set(_RANK_STARTS):
            key = (cue, origin.task, origin.host, origin.gpu, line.body[:18])
            # Buffered output may come after the end, so NCCL's start must be a new process's.
            again = key in self._starts and (origin.pid is None or self._starts[key] != origin.pid)
            if self._announced or (self._ended_at and again):
                return line.number
            if len(self._starts) < _MAX_STARTS:
                self._starts[key] = origin.pid
        return None

    def exited(self, line: LogLine, by_agent: bool) -> int | None:
        """torchrun restarts workers silently by default, and one agent then reports twice."""
        agent = _agent(line) if by_agent else ""
        number, time = self._agents.get(agent, (0, None))
        if number and (time is None or _apart(time, line.timestamp, _SHORTEST_ATTEMPT_S)):
            return number + 1
        if agent:
            self._agents[agent] = _Failure(line.number, line.timestamp)
        self.failures += by_agent
        self._ended_at, self._ended_time = line.number, line.timestamp or self._ended_time
        return None


def _apart(first: Timestamp | None, second: Timestamp | None, seconds: float) -> bool:
    between = seconds_between(first, second)
    return between is not None and between > seconds


def _agent(line: LogLine) -> str:
    """Return what tells this torchrun agent from others in the file, or nothing."""
    process = re.search(r"\d (\d+) \S+\.py:\d+\]", line.text)
    origin = line.origin
    labels = (origin.task, origin.host, origin.pod, process and process[1])
    return " ".join(str(label) for label in labels if label not in (None, ""))
