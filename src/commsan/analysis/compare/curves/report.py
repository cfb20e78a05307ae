"""Where two runs' logged curves first differ, and what was different about the runs."""

from collections.abc import Iterator

from commsan.analysis.compare.curves.blips import without_blips
from commsan.analysis.compare.curves.differences import (
    setup_findings,
    setup_gaps,
)
from commsan.analysis.compare.curves.findings import Quoter, blip, diverged, non_finite, unit_of
from commsan.analysis.compare.curves.first_difference import (
    Comparison,
    Tolerance,
)
from commsan.analysis.compare.curves.numbering import lined_up
from commsan.analysis.compare.curves.points import Axis, common_axes
from commsan.analysis.compare.curves.speed import compare_speed
from commsan.analysis.compare.curves.speed_finding import slower
from commsan.analysis.compare.curves.thinning import thinned
from commsan.model.curves import GRAD_NORM, LOSS, TrainingRun
from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.model.report import Report

WHAT_TO_RECORD = (
    "print a line such as `step 10 loss 2.345678` at every step, "
    "or record both runs with `commsan run --fingerprint`"
)


def compare_curves(a: TrainingRun, b: TrainingRun, tolerance: Tolerance, quote: Quoter) -> Report:
    """Raises `InputError` where the runs have no step of any curve in common."""
    axes = [pair for metric in (LOSS, GRAD_NORM) if (pair := common_axes(a, b, metric))]
    compared = [found for found in lined_up(axes, tolerance) if found.shared]
    if not compared:
        raise InputError(_why_not(a, b, axes))
    settings, changes = setup_findings(a, b)
    compared, blips = without_blips(compared, tolerance)
    differing = [each for each in compared if each.first]
    differing.sort(key=lambda each: each.first_step or 0)
    findings = [diverged(differing, changes, tolerance, quote)] if differing else []
    findings += [blip(blips, tolerance, quote)] if blips else []
    main = compared[0]
    if main.both_non_finite:
        findings.append(non_finite(main.b, main.both_non_finite, quote))
    metrics = " and ".join(comparison.a.series.metric for comparison in compared)
    curves = [thinned(axis, found) for found in compared for axis in (found.a, found.b)]
    speed = compare_speed(a, b)
    if speed and (slowdown := speed.slowdown):
        findings.append(slower(speed, slowdown, changes))
        curves += speed.curves()
    return Report(
        findings=(*findings, *settings),
        gaps=(*_uncompared(compared), *setup_gaps(a, b)),
        scope=f"{metrics} at {main.shared:,} shared {unit_of(main, main.shared)}, "
        f"{main.span.first} to {main.span.last}" + ", and the step time" * bool(speed),
        curves=tuple(curves),
    )


def _why_not(a: TrainingRun, b: TrainingRun, axes: list[tuple[Axis, Axis]]) -> str:
    for run in (a, b):
        if not axes and any(series.bucketed for series in run.series):
            return (
                f"{run.name} holds means that W&B took over several steps or runs (its __MIN and "
                "__MAX differ), and the other run does not hold the same ones; export both from "
                "one panel, or every step with `run.scan_history()`"
            )
    if not axes:
        return f"the curves in {a.name} and {b.name} cannot be lined up; {WHAT_TO_RECORD}"
    spans = (f"{axis.run.name} has {axis.span.first} to {axis.span.last}" for axis in axes[0])
    return f"the runs logged no step in common ({', '.join(spans)}); {WHAT_TO_RECORD}"


def _uncompared(compared: list[Comparison]) -> Iterator[Gap]:
    main = compared[0]
    unit, metrics = unit_of(main), {comparison.a.series.metric for comparison in compared}
    for axis, other in ((main.a, main.b), (main.b, main.a)):
        (first, last), (start, end) = axis.span, other.span
        interval = max(axis.interval, other.interval)
        if axis.offset:
            way = "lower" if axis.offset > 0 else "higher"
            summary = f"numbers its steps one {way} than {other.run.name}, whose numbers are used"
            yield Gap(file=axis.run.name, summary=summary)
        if first - start >= interval:
            summary = f"begins at {unit} {first}, and {other.run.name} at {start}"
            yield Gap(file=axis.run.name, summary=summary)
        if end - last >= interval:
            summary = f"ends at {unit} {last}, while {other.run.name} goes on to {end}"
            yield Gap(file=axis.run.name, summary=summary)
        for metric in sorted({series.metric for series in axis.run.series} - metrics):
            yield Gap(file=axis.run.name, summary=f"has a {metric} with nothing to compare it to")
