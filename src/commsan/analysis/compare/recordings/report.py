"""Where two recorded runs first differ, in the order of cause and effect."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.compare.curves.first_difference import Tolerance
from commsan.analysis.compare.recordings.origins import Outcome, trace
from commsan.analysis.compare.recordings.runs import (
    RecordedRun,
    RunWorld,
    has_finished,
    has_other_traffic,
    layout_difference,
    paired_worlds,
    used_groups,
)
from commsan.analysis.compare.recordings.values import SMALL, is_small
from commsan.analysis.compare.recordings.wording import at_line, diverged, headline
from commsan.analysis.describe import sites_for
from commsan.analysis.recordings.fingerprints.wording import message
from commsan.model.finding import Fallout, Finding, Gap
from commsan.model.report import Report
from commsan.model.words import counted

_HARMLESS_AFTER = 3  # a metric that has differed this often, with nothing else, caused nothing


class Incomparable(NamedTuple):
    """Why two recordings cannot be compared operation by operation."""

    reason: str
    last_resort: Report | None = None  # for when there are no curves either


def compare_recordings(
    a: RecordedRun, b: RecordedRun, tolerance: Tolerance
) -> Report | Incomparable:
    for run in (a, b):
        if not run.worlds:
            what = "only direct calls to NCCL" if run.has_direct_calls else "no communication"
            return Incomparable(f"{run.name} has {what} in its recording")
    pairs = paired_worlds(a, b)
    first_a, first_b = pairs[0]
    if layout := layout_difference(first_a, first_b):
        return Incomparable(f"the layouts differ: {layout}")
    findings: list[Finding] = []
    gaps = list(_general_gaps(a, b))
    compared, ranks, began_alike = 0, 0, False
    for ours, theirs in pairs:
        if layout := layout_difference(ours, theirs):
            gaps.append(Gap(summary=f"a later process group was not compared: {layout}"))
            break
        outcome = trace(ours, theirs, tolerance)
        compared += sum(walk.compared for walk in outcome.walks.values())
        began_alike |= any(walk.has_large for walk in outcome.walks.values())
        ranks = max(ranks, len(outcome.walks))
        findings += _findings(ours, theirs, outcome, tolerance)
        gaps += _span_gaps(ours, theirs, outcome)
        if outcome.origins:
            break
    if not compared and not findings:
        return Incomparable("the recordings have no operation in common")
    how = "bit for bit" if tolerance.is_exact else "by their norms"
    if not (a.has_fingerprints and b.has_fingerprints):
        how = "by their sequence only"
    until = " before the difference" if any(f.severity == "error" for f in findings) else ""
    report = Report(
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "error")),
        groups=tuple(used_groups(first_b.recorded).values()),
        gaps=tuple(dict.fromkeys(gaps)),
        scope=f"{counted(compared, 'call')} of {counted(ranks, 'rank')}{until}, {how}",
    )
    if report.root_cause and not began_alike and has_other_traffic(first_a, first_b):
        return Incomparable(
            "the layouts differ: the runs exchange other tensors throughout", report
        )
    return report


def with_curves(recorded: Report, curves: Report) -> Report:
    """A curve that parts is the effect of the operation that differs, if there is one."""
    findings = [*recorded.findings, *curves.findings]
    root, effect = recorded.root_cause, curves.root_cause
    if root and effect:
        fallout = (Fallout(summary=effect.summary), *root.fallout)
        rest = (each for each in findings if each is not root and each is not effect)
        findings = [replace(root, fallout=fallout), *rest]
    return replace(
        recorded,
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "error")),
        gaps=(*recorded.gaps, *curves.gaps),
        scope="; ".join(filter(None, (recorded.scope, curves.scope))),
        curves=curves.curves,
    )


def _findings(
    a: RunWorld, b: RunWorld, outcome: Outcome, tolerance: Tolerance
) -> Iterator[Finding]:
    if outcome.origins:
        yield from _looking_past_metrics(a, b, outcome, tolerance)
    ops = [walk.incidental for walk in outcome.walks.values() if walk.incidental]
    if ops:
        yield Finding(
            cause="data.diverged",
            severity="note",
            certainty="proven",
            summary=f"a Python object or a time of day differs in {message(ops[0])}",
            context=("these differ between any two runs, so they were passed over",),
            sites=sites_for(ops[:1]),
        )


def _looking_past_metrics(
    a: RunWorld, b: RunWorld, outcome: Outcome, tolerance: Tolerance
) -> Iterator[Finding]:
    """Jobs reduce their timings too, which must not hide the first gradient that differs."""
    finding, first = diverged(a, b, outcome, tolerance), outcome.origins[0].differences[0]
    if first.kind == "sequence" or not is_small(first.op):
        yield finding
        return
    larger = trace(a, b, tolerance, small=False)
    walks = larger.walks.values()
    if not larger.origins:
        remark = f"every tensor of more than {SMALL} values is the same: is this one a timing?"
        has_large = any(walk.has_large for walk in walks)
        yield replace(finding, context=(*finding.context, *[remark] * has_large))
    elif first.nth == 1 and larger.walks[first.rank].small_differences >= _HARMLESS_AFTER:
        yield diverged(a, b, larger, tolerance)
        remark = "it differs from its first call on while larger tensors do not, as a timing would"
        yield replace(finding, severity="note", context=(remark,), fix=(), fallout=())
    else:
        later = larger.origins[0]
        remark = f"of larger tensors, {headline(a, b, later)}{at_line(later.differences[0].op)}"
        yield replace(finding, context=(*finding.context, remark))


def _general_gaps(a: RecordedRun, b: RecordedRun) -> Iterator[Gap]:
    for run, other in ((a, b), (b, a)):
        if not run.has_fingerprints:
            yield Gap(
                file=run.name,
                summary="has no fingerprints, so only the sequence of operations was compared",
                remedy="Record both runs with `commsan run --fingerprint` to compare their values.",
            )
        if run.has_direct_calls:
            yield Gap(file=run.name, summary="has direct calls to NCCL, which were not compared")
        if (more := len(run.worlds) - len(other.worlds)) > 0:
            summary = f"started or restarted {counted(more, 'more time')}, which was not compared"
            yield Gap(file=run.name, summary=summary)


def _span_gaps(a: RunWorld, b: RunWorld, outcome: Outcome) -> Iterator[Gap]:
    """Say how far the comparison went, with one gap for all the ranks that are alike."""
    alike: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)
    for run_world in (a, b):
        for rank in range(run_world.recorded.size):
            if rank not in run_world.recorded.ranks:
                alike[f"left no recording in {run_world.run.name}", ""].append((rank, ""))
    for rank, walk in outcome.walks.items():
        ours, theirs = (sum(run_world.counts(rank).values()) for run_world in (a, b))
        if walk.before_hole is not None:
            span = (
                f": the first {counted(walk.before_hole, 'call')} and "
                f"{walk.compared - walk.before_hole:,} later ones were compared, of "
                f"{min(ours, theirs):,}"
            )
            remedy = "Shorter runs, or runs from a checkpoint near the difference, are kept whole."
            alike["lost part of a recording", remedy].append((rank, span))
        elif not outcome.origins and walk.compared < max(ours, theirs):
            shorter, longer = (a, b) if ours < theirs else (b, a)
            verb = "finished" if has_finished(shorter.recorded.ranks[rank]) else "broke off"
            last = f", up to {message(walk.last)}" if walk.last else ""
            span = (
                f": the first {walk.compared:,} of {max(ours, theirs):,} calls in "
                f"{longer.run.name} were compared{last}"
            )
            alike[f"{verb} earlier in {shorter.run.name}", ""].append((rank, span))
    for (summary, remedy), found in alike.items():
        rank, span = found[0]
        whose = f" (on rank {rank})" if len({text for _, text in found}) > 1 else ""
        yield Gap(summary=summary + span + whose, ranks=tuple(r for r, _ in found), remedy=remedy)
