"""The overview of a job that goes with its findings: who did what, and who waits for whom."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from commsan.analysis import describe
from commsan.analysis.describe import is_setup
from commsan.analysis.findings import errors_in
from commsan.analysis.grouping import grouped_by
from commsan.analysis.hangs.graph import BlockedOp, WaitGraph
from commsan.analysis.matching.faults import find_faults
from commsan.analysis.rank_sets import RankRole, rank_sets, with_culprits
from commsan.analysis.vote import parties_by
from commsan.model.finding import Finding, Gap
from commsan.model.frames import Frame
from commsan.model.ops import Op, OpState, RankState, World
from commsan.model.report import Call, RankSet, Report, Role, StackGroup, Wait
from commsan.model.words import counted

TIMELINE_RANKS, TIMELINE_CALLS, WAITS, STACKS = 8, 12, 64, 16


def overview(
    world: World,
    findings: Sequence[Finding],
    state_of: Callable[[Op], OpState] = lambda op: op.state,
) -> Report:
    """Return a report of `findings` with the world's groups, ranks, waits, timeline and stacks.

    `state_of` gives the timeline's states, where a source does not see every call end.
    """
    root = next(iter(errors_in(findings)), None)
    graph = WaitGraph(world)
    silent = tuple(rank for rank in range(world.size or 0) if rank not in world.ranks)
    missing = tuple(rank for rank in silent if rank not in world.unreadable)
    groups = tuple(group for key, group in world.groups.items() if not is_setup(key))
    return Report(
        findings=tuple(findings),
        groups=groups,
        gaps=(Gap(summary=f"left no {world.source}", ranks=missing),) if missing else (),
        scope=f"{counted(len(world.ranks), 'rank')}, " + counted(len(groups), "group"),
        ranks=with_culprits(_rank_sets(world, silent), root.ranks if root else ()),
        waits=_waits(graph, root),
        timeline=_timeline(world, root, state_of),
        stacks=group_stacks({rank: state.stack for rank, state in world.ranks.items()}),
    )


def group_stacks(stacks: Mapping[int, tuple[Frame, ...]]) -> tuple[StackGroup, ...]:
    """Gather ranks with the same stack, the rarest stacks first."""
    rows = parties_by(sorted(stacks), lambda rank: stacks[rank] or None)
    if len(rows) > STACKS:
        rows = [*rows[: STACKS - 1], rows[-1]]
    return tuple(
        StackGroup(ranks=tuple(ranks), frames=tuple(frame.site(None) for frame in stacks[ranks[0]]))
        for ranks in rows
    )


def _rank_sets(world: World, silent: tuple[int, ...]) -> tuple[RankSet, ...]:
    roles = dict.fromkeys(silent, RankRole("", "unknown", f"left no readable {world.source}"))
    roles |= {rank: RankRole(state.host, *_role(state)) for rank, state in world.ranks.items()}
    return rank_sets(roles)


def _role(state: RankState) -> tuple[Role, str]:
    if state.status == "exited":
        return "finished", state.detail
    if state.status == "died":
        return "unknown", state.detail or "died"
    if state.blocked_in:
        op = state.blocked_in[-1]
        return "waiting", f"in {op.kind if op.is_p2p else describe.operation(op)}"
    return "running" if state.status == "running" else "unknown", state.detail


def _waits(graph: WaitGraph, root: Finding | None) -> tuple[Wait, ...]:
    """Merge the edges that are equally far from the culprits and in the same kind of call."""
    distances = {r: hop.distance for r, hop in graph.behind(root.ranks if root else ()).items()}

    def key(blocked: BlockedOp) -> Hashable:
        op = blocked.op
        return distances.get(op.rank) or f"rank {op.rank}", op.kind, _in_group(graph.world, op)

    edges = [blocked for blocked in graph.blocked_ops if blocked.blockers]
    edges.sort(key=lambda blocked: distances.get(blocked.op.rank, len(distances)))
    merged = list(grouped_by(edges, key).values())
    return tuple(merged_wait(graph.world, alike) for alike in merged[:WAITS])


def merged_wait(world: World, alike: Sequence[BlockedOp]) -> Wait:
    op = alike[0].op
    name = op.kind if len(alike) > 1 or op.is_p2p else describe.operation(op)
    return Wait(
        waiters=tuple(sorted({rank for each in alike for rank in each.waiters})),
        blockers=tuple(sorted({rank for each in alike for rank in each.absent or each.unknown})),
        operation=name + _in_group(world, op),
    )


def _in_group(world: World, op: Op) -> str:
    name = "" if is_setup(op.group) else describe.group_name(world, op.group)
    name = f"group {name}" if name.isdecimal() else name
    return f" in {name}" if name else ""


def _timeline(
    world: World, root: Finding | None, state_of: Callable[[Op], OpState]
) -> tuple[Call, ...]:
    mismatched_at: dict[int, tuple[int, int]] = {}
    if root and root.cause.endswith("-mismatch") and (faults := find_faults(world)):
        mismatched_at = {op.rank: op.turn for op in faults[0][0].ops}
    rows = [side.ranks for side in root.sides] if root else []
    rows += [each.ranks for each in root.fallout] if root else []
    wanted = [*(root.ranks[:4] if root else ()), *(r for row in rows for r in row[:2])]
    ranks = describe.distinct(r for r in (*wanted, *sorted(world.ranks)[:4]) if r in world.ranks)
    calls = []
    for rank in sorted(ranks[:TIMELINE_RANKS]):
        state = world.ranks[rank]
        ops = [op for op in state.ops if not is_setup(op.group) or rank in mismatched_at]
        focus = mismatched_at.get(rank, max((op.turn for op in state.blocked_in), default=None))
        end = len(ops) if focus is None else sum(op.turn <= focus for op in ops) + 2
        for op in ops[:end][-TIMELINE_CALLS:]:
            calls.append(_call(world, op, state_of(op), op.turn == mismatched_at.get(rank)))
    return tuple(calls)


def _call(world: World, op: Op, state: OpState, mismatched: bool) -> Call:
    group = world.groups.get(op.group)
    return Call(
        rank=op.rank,
        kind=op.kind,
        group=group.name if group else "new groups" if is_setup(op.group) else op.group,
        seq=op.seq,
        peer=op.peer,
        payload=describe.payload(op),
        state=state,
        site=describe.site_of(op),
        mismatched=mismatched,
        subject=op.subject,
    )
