"""Who waits for whom at this moment, in a few rows, without saying that anyone is at fault."""

from collections.abc import Hashable, Set

from commsan.analysis import describe
from commsan.analysis.grouping import grouped_by
from commsan.analysis.hangs.graph import BlockedOp, WaitGraph
from commsan.analysis.overview import merged_wait
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.finding import Site
from commsan.model.frames import user_frames
from commsan.model.ops import Op, World
from commsan.model.progress import Awaited, Blocked

_LISTED_APART = 4


def standstill(
    recorded: RecordedWorld, world: World, unheard: Set[int]
) -> tuple[tuple[Blocked, ...], tuple[Awaited, ...]]:
    """The last calls of the `unheard` ranks may have ended long ago, so they are left out."""
    graph = WaitGraph(world)
    current = [
        BlockedOp(ops, each.absent, each.queued, each.unknown)
        for each in graph.blocked_ops
        if (ops := [op for op in each.ops if op.rank not in unheard and not _is_idle(recorded, op)])
    ]
    waiters = {rank for each in current for rank in each.waiters}
    awaited = {rank for each in current for rank in each.blockers} - waiters
    hops = graph.behind(sorted(awaited))

    def distance(each: BlockedOp) -> int:
        return hops[each.op.rank].distance if each.op.rank in hops else len(hops)

    def likeness(each: BlockedOp) -> Hashable:
        if len(current) <= _LISTED_APART:
            return each
        group = describe.description_of(world, each.op.group)
        return distance(each) == 1, bool(each.blockers), each.op.kind, group, _line(site(each))

    def site(each: BlockedOp) -> Site | None:
        return describe.site_of(each.op)

    blocked = []
    for alike in grouped_by(sorted(current, key=distance), likeness).values():
        wait = merged_wait(world, alike)
        names = {describe.group_name(world, each.op.group) for each in alike}
        blocked.append(
            Blocked(
                ranks=wait.waiters,
                blockers=wait.blockers,
                operation=wait.operation if len(names) == 1 else alike[0].op.kind,
                waited_s=max(recorded.ranks[rank].waited_s for rank in wait.waiters),
                site=site(alike[0]),
            )
        )
    return tuple(blocked), _awaited(recorded, world, sorted(awaited - unheard))


def _is_idle(recorded: RecordedWorld, op: Op) -> bool:
    """A server's workers wait for their next request without limit."""
    worker = recorded.ranks[op.rank].worker
    return worker is not None and worker.busy_s is None and op.awaits_work


def _awaited(recorded: RecordedWorld, world: World, ranks: list[int]) -> tuple[Awaited, ...]:
    def whereabouts(rank: int) -> tuple[Site | None, str]:
        state = world.ranks.get(rank)
        if state is None:
            return None, "no longer recorded" if rank in recorded.ranks else "not seen yet"
        site = next((frame.site(None) for frame in user_frames(state.stack)), None)
        if state.status != "running":
            return site, "ended" if recorded.ranks[rank].ending else "leaving"
        summary = recorded.ranks[rank]
        return site, "stopped" if summary.is_stopped else "frozen" if state.is_frozen else ""

    return tuple(
        Awaited(ranks=tuple(alike), hosts=describe.hosts_of(world, alike), site=site, detail=detail)
        for (site, detail), alike in grouped_by(ranks, whereabouts).items()
    )


def _line(site: Site | None) -> Hashable:
    return site and (site.file, site.line)
