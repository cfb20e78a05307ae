"""How the comparisons ask for the records behind a digest."""

from typing import Protocol

from commsan.model.recording import NodeState, RankSummary
from commsan.model.replicas import Check, Inputs


class Records(Protocol):
    """Reads what is left of a rank's records on one set of copies, or on one model's inputs."""

    def checks(self, node: NodeState, summary: RankSummary, key: str) -> list[Check]: ...

    def inputs(self, node: NodeState, summary: RankSummary, key: str) -> Inputs: ...
