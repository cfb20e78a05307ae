"""The hangs of a world as findings: the roots of its wait-for graph, put into words."""

from collections.abc import Callable, Collection, Iterable

from commsan.analysis.hangs.absences import explain_absence, explain_extra_call
from commsan.analysis.hangs.deadlocks import explain_cycle
from commsan.analysis.hangs.fallout import fallout
from commsan.analysis.hangs.graph import Root, RootKind, WaitGraph
from commsan.analysis.hangs.roots import find_roots
from commsan.analysis.hangs.stalls import explain_stalled_device, explain_unexplained
from commsan.model.finding import Fallout, Finding
from commsan.model.ops import World

_WORDING: dict[RootKind, Callable[[WaitGraph, Root], Finding]] = {
    "exited": explain_absence,
    "absent": explain_absence,
    "silent": explain_absence,
    "extra-call": explain_extra_call,
    "cycle": explain_cycle,
    "device": explain_stalled_device,
    "unexplained": explain_unexplained,
}


def find_hangs(world: World, explained: Collection[int] = ()) -> list[Finding]:
    """Return a finding for each root of the waiting, the proven ones first.

    What waits behind the `explained` ranks, whose fault is already known, is left out.
    """
    graph = WaitGraph(world)
    findings = [_WORDING[root.kind](graph, root) for root in find_roots(graph, explained)]
    return sorted(findings, key=lambda finding: finding.certainty != "proven")


def hang_fallout(world: World, culprits: Iterable[int]) -> tuple[Fallout, ...]:
    """Return the ranks that wait for `culprits`, or in an operation with them, near ones first."""
    return fallout(WaitGraph(world), set(culprits))
