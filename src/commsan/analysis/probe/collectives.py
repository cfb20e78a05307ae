"""The collectives over the whole job: their values and their speed."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from commsan.analysis.probe.failures import (
    cause_of,
    describe_failure,
    fix_for,
    primary_failures,
    quotes,
    what_happened,
)
from commsan.analysis.probe.phrases import delay, rate, skipped, stage_report, who
from commsan.model.finding import Finding
from commsan.model.probe import Check, ProbeFailure, ProbeResults, StepResult, Timing
from commsan.model.ranks import name_ranks
from commsan.model.report import Report
from commsan.model.words import counted


def explain_collectives(results: ProbeResults) -> Report:
    if not (trials := results.of("collectives")):
        return skipped("collectives", _why_not(results))
    checks = trials[0].outcomes[0].all(Check)
    done = counted(sum(check.supported for check in checks), "collective")
    passed = f"{done} gave the right values on {counted(len(trials[0].ranks), 'rank')}"
    if lacking := [check.operation for check in checks if not check.supported]:
        passed += f"; this {results.backend} lacks {', '.join(lacking)}"
    return stage_report("collectives", _findings(results, trials[0]), passed)


def explain_bandwidth(results: ProbeResults) -> Report:
    if not (trials := results.of("bandwidth")):
        return skipped("bus bandwidth", _why_not(results))
    trial = trials[0]
    if not trial.passed:
        return stage_report("bus bandwidth", _findings(results, trial), "")
    times = defaultdict(list)
    for outcome in trial.outcomes:
        for timing in outcome.all(Timing):
            times[timing.operation, timing.size].append(timing.seconds)
    small, *large = (Timing(name, size, fmean(each)) for (name, size), each in times.items())
    rates = ", ".join(
        f"{each.operation} {rate(_bus_bandwidth(each, len(trial.ranks)))}" for each in large
    )
    passed = f"{rates} at {large[0].size / 2**20:.3g} MiB; latency {delay(small.seconds * 1e6)}"
    return stage_report("bus bandwidth", (), passed)


def _bus_bandwidth(timing: Timing, ranks: int) -> float:
    """Return GB/s, scaled as nccl-tests does to compare with the hardware's peak."""
    share = (ranks - 1) / ranks
    factor = {"broadcast": 1, "all_reduce": 2 * share}.get(timing.operation, share)
    return timing.size / timing.seconds / 1e9 * factor


def _why_not(results: ProbeResults) -> str:
    if results.launch.world_size == 1:
        return "needs two ranks: start the probe with the job's launcher"
    return "an earlier stage failed"


def _findings(results: ProbeResults, trial: StepResult) -> Iterator[Finding]:
    if trial.passed:
        return
    cause = cause_of(trial)
    seen_by = list(trial.wrong or primary_failures(trial))
    happened = what_happened(trial, results.timeout_s)
    context = "every pair of ranks that was tested on its own works"
    if cause == "timeout.unexplained":
        # Which rank hit the deadline first is chance, so blame those that got least far.
        reached = {o.rank: len(o.readings) for o in trial.outcomes if o.failure}
        least = min(reached.values())
        seen_by = [rank for rank, number in reached.items() if number == least]
        if ahead := [o.rank for o in trial.outcomes if len(o.readings) > least]:
            context = f"{name_ranks(ahead)} got further; {context}"
        happened = describe_failure(
            ProbeFailure("timeout", trial.failures[seen_by[0]].doing), results.timeout_s
        )
    # Where most ranks suffer alike, nothing says which of them is at fault.
    few = 2 * len(seen_by) < len(trial.ranks)
    ranks = seen_by if few or cause in ("peer.lost", "process.crash") else []
    yield Finding(
        cause=cause,
        severity="error",
        certainty="possible" if cause.endswith(".unexplained") else "likely",
        summary=f"{who(results, seen_by)} {happened}",
        context=(context,),
        ranks=tuple(ranks),
        evidence=quotes(results, [trial]),
        fix=fix_for(cause, trial),
    )
