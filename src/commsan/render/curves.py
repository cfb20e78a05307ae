"""The values of two runs around their first difference."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from commsan.model.report import Curve


def by_metric(curves: Iterable[Curve]) -> list[list[Curve]]:
    """Return the runs of each metric, the metric that differs earliest first."""
    metrics: dict[str, list[Curve]] = {}
    for curve in curves:
        if curve.steps and curve.values:
            metrics.setdefault(curve.metric, []).append(curve)
    return sorted(
        metrics.values(),
        key=lambda runs: (first_difference(runs) is None, first_difference(runs) or 0),
    )


def first_difference(runs: Sequence[Curve]) -> int | None:
    return next((run.parting_step for run in runs if run.parting_step is not None), None)


def difference_table(runs: Sequence[Curve], context: int = 2) -> list[list[str]]:
    """Return a heading and the rows around the first difference, or nothing if there is none."""
    first = first_difference(runs)
    if first is None:
        return []
    values = [dict(zip(run.steps, run.values, strict=False)) for run in runs]
    shared = set(values[0]).intersection(*values[1:])
    steps = sorted(shared | {first})
    middle = bisect_left(steps, first)
    rows = [["step", *(run.run for run in runs), ""]]
    for step in steps[max(middle - context, 0) : middle + context + 1]:
        cells = [_number(logged[step]) if step in logged else "-" for logged in values]
        rows.append([str(step), *cells, "<- first difference" if step == first else ""])
    return rows


def _number(value: float | None) -> str:
    return "nan or inf" if value is None else f"{value:.10g}"
