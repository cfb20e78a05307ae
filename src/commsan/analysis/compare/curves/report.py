"""Where two runs' logged curves first differ, and what was different about the runs."""

import math
from collections.abc import Callable, Iterator

from commsan.analysis.compare.curves.differences import (
    Change,
    is_incidental,
    setup_findings,
    setup_gaps,
)
from commsan.analysis.compare.curves.first_difference import (
    Comparison,
    Difference,
    Tolerance,
    compare_axes,
)
from commsan.analysis.compare.curves.points import Axis, Sample, common_axes
from commsan.analysis.compare.curves.thinning import thinned
from commsan.model.curves import FILE, GRAD_NORM, LOSS, TrainingRun
from commsan.model.errors import InputError
from commsan.model.finding import Evidence, Finding, Gap
from commsan.model.ranks import name_ranks
from commsan.model.report import Report

# Given a run's file, a line and the value on it, returns the text, if it can be read again.
Quoter = Callable[[TrainingRun, str, int, float], str]

WHAT_TO_RECORD = (
    "print a line such as `step 10 loss 2.345678` at every step, "
    "or record both runs with `commsan run --fingerprint`"
)


def compare_curves(a: TrainingRun, b: TrainingRun, tolerance: Tolerance, quote: Quoter) -> Report:
    """Raises `InputError` where the runs have no step of any curve in common."""
    axes = [pair for metric in (LOSS, GRAD_NORM) if (pair := common_axes(a, b, metric))]
    compared = [found for pair in axes if (found := compare_axes(*pair, tolerance)).shared]
    if not compared:
        raise InputError(f"{_why_not(a, b, axes)}; {WHAT_TO_RECORD}")
    settings, changes = setup_findings(a, b)
    differing = [each for each in compared if each.first]
    differing.sort(key=lambda each: each.first_step or 0)
    findings = [_diverged(differing, changes, tolerance, quote)] if differing else []
    main = compared[0]
    if main.both_non_finite:
        findings.append(_non_finite(main.b, main.both_non_finite, quote))
    metrics = " and ".join(comparison.a.series.metric for comparison in compared)
    return Report(
        findings=(*findings, *settings),
        gaps=(*_uncompared(compared), *setup_gaps(a, b)),
        scope=f"{metrics} at {main.shared:,} shared {_unit(main, main.shared)}, "
        f"{main.span.first} to {main.span.last}",
        curves=tuple(thinned(axis, found) for found in compared for axis in (found.a, found.b)),
    )


def _why_not(a: TrainingRun, b: TrainingRun, axes: list[tuple[Axis, Axis]]) -> str:
    if not axes:
        return f"the curves in {a.name} and {b.name} cannot be lined up"
    spans = (f"{axis.run.name} has {axis.span.first} to {axis.span.last}" for axis in axes[0])
    return f"the runs logged no step in common ({', '.join(spans)})"


def _unit(comparison: Comparison, count: int = 1) -> str:
    units = {comparison.a.series.unit, comparison.b.series.unit}
    unit = "step" if "step" in units else "epoch" if "epoch" in units else "logging point"
    return unit + "s" * (count != 1)


def _diverged(
    differing: list[Comparison], changes: list[Change], tolerance: Tolerance, quote: Quoter
) -> Finding:
    comparison, *later = differing
    first = comparison.first
    assert first
    a, b, unit = comparison.a, comparison.b, _unit(comparison)
    context = list(_context(comparison, first))
    for other in later:
        context.append(f"the {other.a.series.metric} parts at {_unit(other)} {other.first_step}")
    # Means and steps that were worked out rest on how the framework is known to log.
    inferred = first.since is not None or "entry" in (a.series.unit, b.series.unit)
    inferred |= a.series.style != b.series.style or a.series.per_epoch != b.series.per_epoch
    inferred |= a.interval != b.interval  # a script's own line may hold a mean too
    return Finding(
        cause="data.diverged",
        severity="error",
        certainty="likely" if inferred else "proven",
        summary=f"the {a.series.metric} first differs at {unit} {first.a.step}: "
        f"{_number(first.a.value, first)} in {a.run.name}, "
        f"{_number(first.b.value, first)} in {b.run.name}",
        context=tuple(context),
        evidence=(_evidence(a, first.a, quote), _evidence(b, first.b, quote)),
        fix=tuple(_advice(comparison, first, changes, tolerance)),
    )


def _number(value: float, difference: Difference) -> str:
    return repr(value) if difference.since is None else f"{value:.7g}"


def _context(comparison: Comparison, first: Difference) -> Iterator[str]:
    unit, step = _unit(comparison), first.a.step
    if first.since is not None:
        yield f"these are the means of {unit}s {first.since + 1} to {step}"
        ours, theirs = comparison.a.interval, comparison.b.interval
        if ours != theirs:
            yield f"the runs logged means of {ours} and of {theirs} steps, as below"
    if first.ranks:
        yield f"only {name_ranks(first.ranks, 'differs', 'differ')} there; the other ranks agree"
    if comparison.a.series.per_epoch:
        epoch, within = divmod(step, comparison.a.epoch_length)
        if not within and epoch and comparison.a.span.first % comparison.a.epoch_length:
            epoch, within = epoch - 1, comparison.a.epoch_length
        yield f"that is step {within} of epoch {epoch}"
    history = f"{comparison.differing:,} of {comparison.shared:,} shared {unit}s differ"
    if comparison.last_equal is not None:
        history = f"equal up to {unit} {comparison.last_equal}; {history}"
    if (widest := comparison.widest) and math.isfinite(widest.relative):
        history += f", by up to {widest.relative * 100:.2g}% ({unit} {widest.a.step})"
    elif widest and widest is not first:
        run = (comparison.b if math.isfinite(widest.a.value) else comparison.a).run
        history += f"; {run.name} reaches NaN or infinity at {unit} {widest.a.step}"
    if comparison.last_differing != comparison.span.last:
        history += f"; equal again after {unit} {comparison.last_differing}"
    yield history


def _advice(
    comparison: Comparison, first: Difference, changes: list[Change], tolerance: Tolerance
) -> Iterator[str]:
    step, unit = first.a.step, _unit(comparison)
    suspects = [change for change in changes if not is_incidental(change)]
    if suspects and (suspects[0].known_bad or len(suspects) == 1):
        why = "is known to cause trouble" if suspects[0].known_bad else "is the one change in sight"
        yield f"Run again with {suspects[0].name} the same in both: it {why}."
    elif suspects:
        yield "Undo the differing settings one at a time."
    for axis, other in ((comparison.a, comparison.b), (comparison.b, comparison.a)):
        late = axis.span.first > other.span.first + axis.interval
        restarts = [step * axis.scale for step in axis.series.resumed_at] + [axis.span.first] * late
        if any(0 <= step - restart <= axis.interval for restart in restarts):
            yield (
                f"{axis.run.name} was resumed just before this: check that its checkpoint restores "
                "the optimizer, the data loader's position and the random state."
            )
            break
    else:
        if comparison.last_equal is None and step <= 1:
            yield "Rule out another seed, other initial weights or another order of the data."
    if comparison.last_equal is None and step > 1:
        yield f"The runs may have parted before {unit} {step}: log every step from the start."
    if tolerance.is_exact and (comparison.widest or first).relative < 1e-3:
        yield "A difference this small can be rounding. To look past it, pass `--rtol 1e-3`."
    yield (
        f"To find the rank and the operation, run both to {unit} {step} under "
        "`commsan run --fingerprint`, and compare the two recordings."
    )


def _non_finite(axis: Axis, sample: Sample, quote: Quoter) -> Finding:
    return Finding(
        cause="data.non-finite",
        severity="warning",
        certainty="proven",
        summary=f"the {axis.series.metric} is NaN or infinite in both runs from step {sample.step}",
        evidence=(_evidence(axis, sample, quote),),
        fix=(
            "Run under `commsan run --fingerprint` to find the rank and the line that it is from.",
        ),
    )


def _evidence(axis: Axis, sample: Sample, quote: Quoter) -> Evidence:
    index, line = divmod(sample.location, FILE)
    file = axis.run.files[index]
    text = quote(axis.run, file, line, sample.value) if line else ""
    text = text or f"{axis.series.metric} {sample.value}"
    return Evidence(file=file, line=line, text=text[:1000], rank=sample.rank)


def _uncompared(compared: list[Comparison]) -> Iterator[Gap]:
    main = compared[0]
    unit, metrics = _unit(main), {comparison.a.series.metric for comparison in compared}
    for axis, other in ((main.a, main.b), (main.b, main.a)):
        (first, last), (start, end) = axis.span, other.span
        interval = max(axis.interval, other.interval)
        if first - start >= interval:
            summary = f"begins at {unit} {first}, and {other.run.name} at {start}"
            yield Gap(file=axis.run.name, summary=summary)
        if end - last >= interval:
            summary = f"ends at {unit} {last}, while {other.run.name} goes on to {end}"
            yield Gap(file=axis.run.name, summary=summary)
        for metric in sorted({series.metric for series in axis.run.series} - metrics):
            yield Gap(file=axis.run.name, summary=f"has a {metric} with nothing to compare it to")
