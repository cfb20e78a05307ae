"""What Flight Recorder dumps show."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from commsan.analysis.branches.hangs import with_branch
from commsan.analysis.hangs.graph import WaitGraph
from commsan.analysis.hangs.search import find_hangs, hang_fallout
from commsan.analysis.inspections.report import with_inspections
from commsan.analysis.matching.faults import find_faults
from commsan.analysis.matching.mismatches import Mismatch
from commsan.analysis.matching.wording import explain
from commsan.analysis.overview import overview
from commsan.analysis.verdict.causality import fold_effects, in_order
from commsan.analysis.verdict.observation import (
    Kind,
    Observation,
    SourceReport,
    findings_of,
    observe,
)
from commsan.model.finding import Finding
from commsan.model.inspections import Inspections
from commsan.model.ops import World
from commsan.model.words import counted


def explain_dumps(worlds: Sequence[World], inspected: Inspections | None) -> SourceReport:
    """Explain each attempt, the latest first, and draw the latest."""
    last = max(world.attempt for world in worlds)
    if inspected:
        worlds = [with_inspections(w, inspected) if w.attempt == last else w for w in worlds]
    seen = [(world, _observe(world)) for world in worlds]
    current = [(world, found) for world, found in seen if world.attempt == last]
    # A job that has both NCCL and Gloo dumps is drawn from those that show a fault.
    shown, _ = next(((world, found) for world, found in current if found), current[0])
    observations = [each for _, found in seen for each in found]
    report = overview(shown, findings_of(observations))
    scope = f"{counted(sum(len(world.ranks) for world in worlds), 'dump')}, {report.scope}"
    return SourceReport(observations, replace(report, scope=scope, versions=shown.versions), last)


def _observe(world: World) -> list[Observation]:
    graph = WaitGraph(world)
    mismatches = []
    for alike in find_faults(world):
        finding = explain(world, alike)
        if _was_reached(graph, alike[0]):
            mismatches.append(observe(finding, Kind.MISMATCH))
        elif finding.severity == "error":
            mismatches.append(observe(finding, Kind.QUEUED_MISMATCH))
    reached = (each.finding for each in mismatches if each.is_error and each.kind is Kind.MISMATCH)
    hangs = (observe(with_branch(world, each)) for each in find_hangs(world, _involved(reached)))
    found = fold_effects(in_order([*hangs, *mismatches]))
    for root in found[:1]:
        if root.is_error and root.kind in (Kind.MISMATCH, Kind.QUEUED_MISMATCH):
            found[0] = root.amended(fallout=hang_fallout(world, _involved([root.finding])))
    return found


def _involved(findings: Iterable[Finding]) -> set[int]:
    return {
        rank
        for finding in findings
        for rank in finding.ranks or [rank for side in finding.sides for rank in side.ranks]
    }


def _was_reached(graph: WaitGraph, mismatch: Mismatch) -> bool:
    return sum(any(not graph.is_queued(op) for op in party) for party in mismatch.parties) > 1
