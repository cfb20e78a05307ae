"""Keeps the output of many ranks readable: a few are shown, and any that fails."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from .plan import Plan

_TAIL_BYTES = 16 << 10
_FAILURES_SHOWN = 3


def announce(plan: Plan) -> None:
    shown = plan.shown_ranks()
    if len(shown) < plan.size:
        names = f"rank{'s' * (len(shown) > 1)} {', '.join(map(str, shown))}" if shown else "no rank"
        _write(f"commsan: of {plan.size} ranks, showing the output of {names}, and any failure\n")


@contextlib.contextmanager
def streams_of(plan: Plan, rank: int) -> Iterator[tuple[int, int]]:
    """Yield the descriptors that are to be a rank's stdout and stderr."""
    if rank in plan.shown_ranks():
        yield 1, 2
        return
    with open(os.devnull, "wb") as stdout, open(plan.hidden_output(rank), "ab") as stderr:
        yield stdout.fileno(), stderr.fileno()


def show_failures(plan: Plan, ranks: list[int]) -> None:
    """Print the end of the hidden errors of the first ranks that failed."""
    for rank in ranks[:_FAILURES_SHOWN]:
        with contextlib.suppress(OSError), open(plan.hidden_output(rank), "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _TAIL_BYTES, 0))
            prefix = f"[rank{rank}]:"
            lines = file.read().decode(errors="replace").splitlines()
            _write("".join(f"{prefix} {line.removeprefix(prefix + ' ')}\n" for line in lines))


def _write(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()
