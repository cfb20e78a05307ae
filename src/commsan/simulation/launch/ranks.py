"""The program behind `--ranks`: it launches a command that has no launcher of its own."""

from __future__ import annotations

import os
import sys

from .. import options
from .launcher import launch
from .plan import RANKS_VARIABLE, Plan


def main() -> int:
    size = int(os.environ.pop(RANKS_VARIABLE))
    per_node = min(options.current().gpus_per_node or options.USUAL_GPUS_PER_NODE, size)
    plan = Plan(sys.argv[1:], size, per_node, may_start_own_ranks=True)
    if os.environ.get("MASTER_PORT", "").isdecimal():
        plan = plan._replace(port=int(os.environ["MASTER_PORT"]))
    outcome = launch(plan)
    if outcome.signal:
        return 128 + outcome.signal
    if not outcome.failures:
        return 0
    if "torch" in sys.modules:
        from .torchrun import raise_failure

        try:
            raise_failure(plan, outcome)
        except Exception as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
    else:
        rank, _, status = outcome.failures[0]
        print(f"rank {rank} exited with code {status}", file=sys.stderr)
    return 1
