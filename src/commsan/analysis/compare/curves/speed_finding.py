"""The finding that one run's steps got slower."""

import re

from commsan.analysis.compare.curves.differences import Change, is_incidental
from commsan.analysis.compare.curves.speed import Slowdown, Speed
from commsan.model.curves import CLOCK, THROUGHPUT
from commsan.model.finding import Finding
from commsan.model.words import listed

_SIZE_OF_A_STEP = re.compile(
    r"(?i)(?<!micro_)(?<!eval_)batch_size|seq_len|max_length|accumulation|world_size|nnodes|nproc"
    r"|num_layers$|hidden_size"
)


def slower(speed: Speed, slowdown: Slowdown, changes: list[Change]) -> Finding:
    """It is a warning if the second run is the slower, at the same work as far as we can see."""
    slow, fast, series = slowdown.slow.run.name, slowdown.fast.run.name, speed.a.series
    ratio = slowdown.slow_time / slowdown.fast_time
    by = f"{ratio - 1:.0%} longer than" if ratio < 2 else f"{ratio:.1f} times as long as"
    unit = "epoch" if series.unit == "epoch" else "sample" if series.unit == "sample" else "step"
    subject = "the same work takes" if series.metric == THROUGHPUT else f"each {unit} takes"
    when = "the start" if slowdown.from_start else f"about {unit} {slowdown.first_step}"
    measure = f"seconds per {unit} by the clock" if series.metric == CLOCK else series.style
    ours, theirs = (_rounded(speed.as_logged(t)) for t in (slowdown.fast_time, slowdown.slow_time))
    context = [
        f"median {measure}: {ours} in {fast}, {theirs} in {slow}",
        f"slower at {slowdown.slower_pairs:,} of {slowdown.pairs:,} points, from {unit} "
        f"{slowdown.first_step} to {slowdown.last_step}",
    ]
    if series.metric == CLOCK:
        context.append("the clock also counts whatever else the job does between most of its steps")
    sizes = [change.name for change in changes if _SIZE_OF_A_STEP.search(change.name)]
    if sizes:
        context.append(f"the runs differ in {listed(sizes)}, so their steps may do different work")
    return Finding(
        cause="process.slower",
        severity="warning" if slowdown.slow is speed.b and not sizes else "note",
        certainty="likely",
        summary=f"in {slow}, {subject} {by} in {fast}, from {when}",
        context=tuple(context),
        fix=tuple(_advice(slowdown, when, changes)),
    )


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _advice(slowdown: Slowdown, when: str, changes: list[Change]) -> list[str]:
    suspects = [change.name for change in changes if not is_incidental(change)]
    if not slowdown.from_start:
        first = f"Find what changed at {when}: a restart on other nodes, the data, or a hot GPU."
    elif suspects:
        first = f"Undo the differing settings one at a time: {listed(suspects)}."
    else:
        first = f"Run {slowdown.fast.run.name}'s job again on the slower run's nodes."
    return [first, "`commsan run` names a rank that keeps others waiting, and `probe` a slow link."]
