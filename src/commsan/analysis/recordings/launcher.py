"""A launcher that waits for other nodes, and so has started no rank to record."""

from typing import NamedTuple

from commsan.model.finding import Finding
from commsan.model.recording import Limits


class LauncherWait(NamedTuple):
    address: str
    waited_s: float


def explain_launcher_wait(wait: LauncherWait, limits: Limits) -> Finding | None:
    """Return a warning once the wait is a stall, and an error once it is past the limit."""
    address, waited_s = wait
    if not limits.is_stall(waited_s):
        return None
    return Finding(
        cause="rendezvous.incomplete",
        severity="error" if limits.is_past_limit(waited_s) else "warning",
        certainty="possible",
        summary=f"torchrun has started no rank, and still waits for other nodes at {address}, "
        f"after {waited_s:.0f} s",
        fix=(
            "Check that every node has started, with the same --nnodes and endpoint, and a "
            "--node-rank of its own.",
            "If they all have, run commsan probe in the job's place to test the way there.",
        ),
    )
