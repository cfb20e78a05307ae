"""The published picture of a job's step times."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import median

from commsan.analysis.slowness.history import StepHistory
from commsan.analysis.slowness.window import Window
from commsan.model.pace import Pace, column
from commsan.model.timing import RankTiming, TimeSource, Timing

_ROWS = 64


def timing_of(
    paces: Mapping[int, Pace], source: TimeSource, transfers: Mapping[int, float] | None = None
) -> Timing | None:
    """`transfers` has the seconds of transfer in a step, for the ranks of which that is known."""
    history = StepHistory(paces)
    if not history.size:
        return None
    ranks = list(history.paces)
    width = -(-len(ranks) // _ROWS)
    rows = (ranks[at : at + width] for at in range(0, len(ranks), width))
    recent = history.paces[ranks[0]].recent
    latest = zip(column(recent, "took"), column(recent, "steps"), strict=True)
    lasts = (history.first_step_of(entry + 1) - 1 for entry in range(history.size))
    return Timing(
        source=source,
        step=history.step,
        latest_step_s=_rounded(median([took / (count or 1) for took, count in latest] or [0.0])),
        first_step=history.first,
        steps=tuple(min(step, history.step) for step in lasts),
        step_s=tuple(map(_rounded, history.means("took"))),
        ranks=tuple(_row(history, row, source, transfers or {}) for row in rows),
    )


def transfer_times(window: Window) -> dict[int, float]:
    seconds: dict[int, float] = defaultdict(float)
    for event in window.ordinary_events:
        seconds[event.rank] += event.transfer / len(window.steps)
    return dict(seconds)


def _row(
    history: StepHistory, ranks: list[int], source: TimeSource, transfers: Mapping[int, float]
) -> RankTiming:
    """A mean would hide one slow rank among many, so the one that waits least stands for all."""
    rank = min(ranks, key=lambda each: history.per_step(each, "blocked"))
    took, blocked = history.per_step(rank, "took"), history.per_step(rank, "blocked")
    if source == "launch" or history.paces[rank].hides_waits:
        return RankTiming(ranks=tuple(ranks), work_s=_rounded(took))
    transfer = min(transfers[rank], blocked) if rank in transfers else None
    shares = zip(history.sums(rank, "blocked"), history.sums(rank, "took"), strict=True)
    return RankTiming(
        ranks=tuple(ranks),
        work_s=_rounded(took - blocked),
        waiting_s=_rounded(blocked - (transfer or 0.0)),
        transfer_s=None if transfer is None else _rounded(transfer),
        blocked=tuple(round(part / whole, 3) if whole else None for part, whole in shares),
    )


def _rounded(seconds: float) -> float:
    return round(seconds, 6)
