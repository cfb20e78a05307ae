"""Who waits behind the culprits of a hang, as a chain and as fallout."""

from collections import defaultdict
from collections.abc import Collection

from commsan.analysis.describe import distinct, operation
from commsan.analysis.hangs.graph import BlockedOp, WaitGraph
from commsan.model.finding import Fallout
from commsan.model.ranks import name_ranks, rank_ranges


def _layers(graph: WaitGraph, culprits: Collection[int]) -> list[dict[int, BlockedOp]]:
    """Return the ranks that wait for the culprits, and then those that wait behind them."""
    layers: dict[int, dict[int, BlockedOp]] = defaultdict(dict)
    for rank, (distance, blocked) in graph.behind(culprits).items():
        if blocked and rank in graph.world.ranks:
            layers[min(distance, 2)][rank] = blocked
    return [layers[distance] for distance in sorted(layers)]


def chain(graph: WaitGraph, culprits: Collection[int]) -> str:
    """Return "ranks 0-39, 48-63 wait for 40-42, 44-47, which wait for 43", if there is a chain.

    In a large job, the middle link leaves out the ranks that no one waits for.
    """
    layers = _layers(graph, culprits)
    if len(layers) < 2:
        return ""
    near, far = layers
    awaited = {rank for b in distinct(far.values()) for rank in b.blockers + b.waiters}
    middle = near.keys() & awaited
    if not middle or len(near) - len(middle) >= len(far):
        middle = set(near)
    waiters = name_ranks((near.keys() | far.keys()) - middle, "waits", "wait")
    which = "which waits" if len(middle) == 1 else "which wait"
    return f"{waiters} for {rank_ranges(middle)}, {which} for {rank_ranges(culprits)}"


def fallout(graph: WaitGraph, culprits: Collection[int]) -> tuple[Fallout, ...]:
    result: list[Fallout] = []
    blockers = name_ranks(culprits)
    for layer in _layers(graph, culprits):
        # Where ranks make different calls at one place, the first part need not be a waiter's.
        ops = [
            next((op for op in blocked.ops if op.rank in layer), blocked.op)
            for blocked in distinct(layer.values())
        ]
        names = distinct(map(operation, ops))
        if len(names) > 2 or any(op.is_p2p for op in ops):
            names = distinct(op.kind for op in ops)[:4]
        summary = f"wait{'s' * (len(layer) == 1)} {'behind' if result else 'for'} {blockers}"
        listed = " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        result.append(Fallout(summary=f"{summary} in {listed}", ranks=(*sorted(layer),)))
        blockers = "them" if len(layer) > 1 else name_ranks(layer)
    return tuple(result)
