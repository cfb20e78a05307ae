"""What an onlooker has read in the folder of a run that may still be going on."""

from typing import NamedTuple

from commsan.model.finding import Gap
from commsan.model.recording import LeaderMessage, NodeState
from commsan.model.report import Report


class Silence(NamedTuple):
    """How long a supervisor has written nothing."""

    seconds: float
    is_long: bool  # for one that is at work


class RunNews(NamedTuple):
    """Nodes that have started no rank, or whose state cannot be read, are only in `silences`."""

    folder: str
    run: str
    nodes: list[NodeState]
    silences: dict[str, Silence]  # by node, for all that are not known to have finished
    message: LeaderMessage | None = None  # of the node that leads, or that led last
    report: Report | None = None  # that node's, which is seldom rewritten before the end
    gaps: tuple[Gap, ...] = ()

    @property
    def is_live(self) -> bool:
        return any(not silence.is_long for silence in self.silences.values())

    @property
    def is_concluded(self) -> bool:
        """Tell whether the leader's last word covers every node that has finished."""
        covered = set(self.message.finished_nodes if self.message else ())
        return bool(covered) and covered >= {n.node for n in self.nodes if n.is_finished}
