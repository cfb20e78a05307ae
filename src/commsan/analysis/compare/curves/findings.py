"""The findings on the values of two curves, with their evidence and advice."""

import math
from collections.abc import Callable, Iterator

from commsan.analysis.compare.curves.blips import Blips, course_of
from commsan.analysis.compare.curves.differences import (
    Change,
    is_incidental,
)
from commsan.analysis.compare.curves.first_difference import (
    Comparison,
    Difference,
    Tolerance,
)
from commsan.analysis.compare.curves.points import Axis, Sample
from commsan.model.curves import FILE, TrainingRun
from commsan.model.finding import Certainty, Evidence, Finding
from commsan.model.ranks import name_ranks
from commsan.model.words import listed

# Given a run's file, a line and the value on it, returns the text, if it can be read again.
Quoter = Callable[[TrainingRun, str, int, float], str]


def unit_of(comparison: Comparison, count: int = 1) -> str:
    units = {comparison.a.series.unit, comparison.b.series.unit}
    unit = next((unit for unit in ("step", "epoch", "sample") if unit in units), "logging point")
    return unit + "s" * (count != 1)


def diverged(
    differing: list[Comparison], changes: list[Change], tolerance: Tolerance, quote: Quoter
) -> Finding:
    comparison, *later = differing
    first = comparison.first
    assert first
    a, b, unit = comparison.a, comparison.b, unit_of(comparison)
    context = list(_context(comparison, first))
    for other in later:
        context.append(f"the {other.a.series.metric} parts at {unit_of(other)} {other.first_step}")
    context += _caveats(comparison)
    return Finding(
        cause="data.diverged",
        severity="error",
        certainty=_certainty(comparison, first),
        summary=f"the {a.series.metric} first differs at {unit} {first.a.step}: "
        + _values(comparison, first),
        context=tuple(context),
        evidence=(_evidence(a, first.a, quote), _evidence(b, first.b, quote)),
        fix=tuple(_advice(comparison, first, changes, tolerance)),
    )


def _certainty(comparison: Comparison, first: Difference) -> Certainty:
    a, b = comparison.a, comparison.b
    # Means and steps that were worked out rest on how the framework is known to log.
    inferred = first.since is not None or "entry" in (a.series.unit, b.series.unit)
    inferred |= a.series.style != b.series.style or a.series.per_epoch != b.series.per_epoch
    inferred |= a.interval != b.interval  # a script's own line may hold a mean too
    inferred |= a.series.may_mix_runs or b.series.may_mix_runs
    return "likely" if inferred or any(_caveats(comparison)) else "proven"


def _caveats(comparison: Comparison) -> Iterator[str]:
    """Yield the reasons why a tracker's values may differ although the runs do not."""
    a, b = comparison.a.series, comparison.b.series
    if a.style != b.style and (a.from_tracker or b.from_tracker):
        ours, theirs = (f"`{s.style}`" if s.from_tracker else "a log's line" for s in (a, b))
        yield f"this compares {ours} with {theirs}, which may not hold the same quantity"
    if a.counts_calls or b.counts_calls:
        yield "these are W&B's steps, which count calls of log() unless the script passes its own"
    if a.bucketed:
        yield "these are means that W&B took over several steps or runs"


def blip(blips: list[Blips], tolerance: Tolerance, quote: Quoter) -> Finding:
    (comparison, (stretch, *later)), *others = sorted(blips, key=lambda each: each.first_step)
    first, unit = stretch.first, unit_of(comparison)
    start, end = first.a.step, stretch.last.a.step
    where = f"{unit} {start}" if start == end else f"{unit}s {start} to {end}"
    context = [f"a blip, not a drift: the next {stretch.equal_after:,} shared {unit}s agree"]
    if later:
        context.append(f"likewise at {listed(f'{unit} {s.first.a.step}' for s in later)}")
    context += [
        f"the {other.comparison.a.series.metric} has one at {unit} {other.first_step}"
        for other in others
    ]
    return Finding(
        cause="data.diverged",
        severity="warning",
        certainty=_certainty(comparison, first),
        summary=f"the {comparison.a.series.metric} differs briefly at {where}, and then agrees "
        f"again: {_values(comparison, first)}",
        context=(*context, *_caveats(comparison)),
        evidence=(_evidence(comparison.a, first.a, quote), _evidence(comparison.b, first.b, quote)),
        fix=(
            "The steps after it are equal, so the weights hardly changed. Look at how this value "
            "was reduced and logged, and at whether a restart fell there."
            if tolerance.is_exact
            else f"Look at the batch of {unit} {start}, and at whether a restart fell there.",
        ),
    )


def _values(comparison: Comparison, difference: Difference) -> str:
    return (
        f"{_number(difference.a.value, difference)} in {comparison.a.run.name}, "
        f"{_number(difference.b.value, difference)} in {comparison.b.run.name}"
    )


def _number(value: float, difference: Difference) -> str:
    return repr(value) if difference.since is None else f"{value:.7g}"


def _context(comparison: Comparison, first: Difference) -> Iterator[str]:
    unit, step = unit_of(comparison), first.a.step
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
        apart = ", apart from blips" * (comparison.excused_until >= 0)
        history = f"equal up to {unit} {comparison.last_equal}{apart}; {history}"
    if (widest := comparison.widest) and math.isfinite(widest.relative):
        history += f", by up to {widest.relative * 100:.2g}% ({unit} {widest.a.step})"
    elif widest and widest is not first:
        run = (comparison.b if math.isfinite(widest.a.value) else comparison.a).run
        history += f"; {run.name} reaches NaN or infinity at {unit} {widest.a.step}"
    if comparison.last_differing != comparison.span.last:
        history += f"; equal again after {unit} {comparison.last_differing}"
    yield history
    if course := course_of(comparison, unit):
        yield course


def _advice(
    comparison: Comparison, first: Difference, changes: list[Change], tolerance: Tolerance
) -> Iterator[str]:
    step, unit = first.a.step, unit_of(comparison)
    suspects = [change for change in changes if not is_incidental(change)]
    if suspects and (suspects[0].known_bad or len(suspects) == 1):
        why = "is known to cause trouble" if suspects[0].known_bad else "is the one change in sight"
        yield f"Run again with {suspects[0].name} the same in both: it {why}."
    elif suspects:
        yield "Undo the differing settings one at a time."
    for axis, other in ((comparison.a, comparison.b), (comparison.b, comparison.a)):
        late = axis.span.first > other.span.first + axis.interval
        restarts = [step * axis.scale + axis.offset for step in axis.series.resumed_at]
        restarts += [axis.span.first] * late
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


def non_finite(axis: Axis, sample: Sample, quote: Quoter) -> Finding:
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
    if axis.series.from_tracker:  # a row is too wide to quote, and an event has no text
        text = f"{axis.series.style} = {sample.value}"
    else:
        text = quote(axis.run, file, line, sample.value) if line else ""
    text = text or f"{axis.series.metric} {sample.value}"
    return Evidence(file=file, line=line, text=text[:1000], rank=sample.rank)
