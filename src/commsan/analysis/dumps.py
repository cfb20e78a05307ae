"""The verdict of Flight Recorder dumps."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.hangs.graph import WaitGraph
from commsan.analysis.hangs.search import find_hangs, hang_fallout
from commsan.analysis.inspections.report import with_inspections
from commsan.analysis.matching.faults import find_faults
from commsan.analysis.matching.mismatches import Clash
from commsan.analysis.matching.wording import explain
from commsan.analysis.overview import overview
from commsan.model.finding import Finding
from commsan.model.inspections import Inspections
from commsan.model.ops import World
from commsan.model.report import Report
from commsan.model.words import counted

_VAGUE = ("deadlock.cycle", "timeout.unexplained")


def explain_dumps(worlds: Sequence[World], inspected: Inspections | None) -> Report:
    """Explain each attempt, the latest first, and draw the latest.

    Attempts are numbered back from -1, since dumps cannot tell how many were overwritten.
    """
    if inspected:
        worlds = [with_inspections(w, inspected) if w.attempt == -1 else w for w in worlds]
    verdicts = [(world, _findings(world)) for world in worlds]
    current = [(world, found) for world, found in verdicts if world.attempt == -1]
    # A job that has both NCCL and Gloo dumps is drawn from those that show a fault.
    shown, _ = next(((world, found) for world, found in current if found), current[0])
    report = overview(shown, [finding for _, found in verdicts for finding in found])
    scope = f"{counted(sum(len(world.ranks) for world in worlds), 'dump')}, {report.scope}"
    return replace(report, scope=scope, versions=shown.versions)


def _findings(world: World) -> list[Finding]:
    graph = WaitGraph(world)
    reached: list[Finding] = []
    queued: list[Finding] = []
    for clashes in find_faults(world):
        (reached if _was_reached(graph, clashes[0]) else queued).append(explain(world, clashes))
    errors = [finding for finding in reached if finding.severity == "error"]
    hangs = find_hangs(world, _involved(errors))
    # A mismatch that no device has reached is not what stopped the job, unless nothing else is.
    if not errors and all(hang.cause in _VAGUE for hang in hangs):
        errors = [finding for finding in queued if finding.severity == "error"]
        hangs = [] if errors else hangs
    if errors:
        errors[0] = replace(errors[0], fallout=hang_fallout(world, _involved(errors[:1])))
    return [*errors, *hangs, *(finding for finding in reached if finding.severity != "error")]


def _involved(findings: Sequence[Finding]) -> set[int]:
    return {
        rank
        for finding in findings
        for rank in finding.ranks or [rank for side in finding.sides for rank in side.ranks]
    }


def _was_reached(graph: WaitGraph, clash: Clash) -> bool:
    return sum(any(not graph.is_queued(op) for op in party) for party in clash.parties) > 1
