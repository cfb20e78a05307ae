"""The findings for a rank that never makes the call: it left, is elsewhere or left no record."""

from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from commsan.analysis.describe import distinct, group_name, operation
from commsan.analysis.grouping import grouped_by
from commsan.analysis.hangs.graph import BlockedOp, Root, WaitGraph
from commsan.analysis.hangs.wording import MESSAGE_FIX, SHOWN_SIDES, hang
from commsan.model.backends import LIBNCCL
from commsan.model.finding import Finding, Side, Site
from commsan.model.frames import sites_of
from commsan.model.lanes import CONNECT
from commsan.model.ops import RankState
from commsan.model.ranks import name_ranks

_RAISE_TIMEOUT = " If that work is meant to take so long, raise the group's timeout."
_LEFT_FIX = (
    "Make every rank run the same number of steps and reach the same calls: even out the data "
    "(drop_last, or DDP's join()), and agree on an early exit with an all_reduce."
)
_CONNECT_FIX = (
    "On NCCL a group's first call needs every member, even a batch among a few of them. Call "
    "barrier() on the group first, or pass device_id to init_process_group."
)
_SPLIT_FIX = "With a device_id, every rank must call new_group, even one that is not in the group."
_EXTRA_FIX = (
    "Make this call on every rank of the group, or on none: look for a condition on the rank "
    "around it, or for a shard of the data that is longer than the others."
)


def explain_extra_call(graph: WaitGraph, root: Root) -> Finding:
    """Blame the few ranks that make a collective call after most have finished."""
    first = root.blocked_ops[0]
    finished = [rank for rank in first.absent if graph.is_gone(rank)]
    who, others = name_ranks(first.waiters, "calls", "call"), name_ranks(finished, "has", "have")
    return hang(
        graph,
        root,
        root.blocked_ops,
        cause="collective.missing-rank",
        summary=f"only {who} {operation(first.op)}, after {others} finished",
        fix=[_EXTRA_FIX],
    )


def explain_absence(graph: WaitGraph, root: Root) -> Finding:
    world, ranks = graph.world, sorted(root.ranks)
    blocked_ops = sorted(
        root.blocked_ops, key=lambda b: (b.op.is_p2p, len(b.blockers), b.op.time_ns or 0)
    )
    first = blocked_ops[0]
    states = [world.ranks[rank] for rank in ranks if rank in world.ranks]
    silent = [rank for rank in ranks if rank not in world.ranks]
    statuses = {state.status for state in states}
    call = operation(first.op)
    if first.op.is_p2p:
        call = "the send" if first.op.kind == "recv" else "the receive"
    elif first.op.kind == CONNECT:
        call = f"the first call of group {group_name(world, first.op.group)}"
    cause = "p2p.unmatched" if first.op.is_p2p else "collective.missing-rank"
    waiters = name_ranks(first.waiters, "waits", "wait")
    awaited = f"{call}{' that' if first.op.is_p2p else ', which'} {waiters} for"
    waiting = f"{waiters} for {'it' if len(ranks) == 1 else 'them'} in {operation(first.op)}"
    if not states:
        lost = "no readable" if world.unreadable.issuperset(silent) else "no"
        summary = f"{name_ranks(ranks)} left {lost} {world.source}, and {waiting}"
    elif all(state.is_frozen for state in states):
        cause = "process.frozen"
        summary = f"{name_ranks(ranks, 'has', 'have')} stopped running, and {waiting}"
    elif statuses <= {"exited", "died"}:
        left = "died before finishing" if statuses == {"died"} else "left without calling"
        summary = f"{name_ranks(ranks)} {left} {awaited}"
    elif world.capabilities.is_live:
        summary = f"{name_ranks(ranks, 'has', 'have')} not reached {awaited}"
    else:
        summary = f"{name_ranks(ranks)} never called {awaited}"

    sides, sites = _locations(states)
    if silent:
        sides.append(Side(ranks=tuple(silent), action=f"left no {world.source}"))
    doubtful = distinct(r for b in blocked_ops for r in b.unknown if r not in root.ranks)
    notes = [f"rank {state.rank} {state.detail}" for state in states if state.detail][:2]
    if doubtful:
        notes.append(
            f"{name_ranks(doubtful)} left no readable {world.source}, and may be absent too"
        )
    finding = hang(
        graph,
        root,
        blocked_ops[:1] if len(ranks) == 1 else blocked_ops,
        cause=cause,
        summary=summary,
        fix=_fix(ranks, states, first),
        sides=sides,
        sites=sites,
        notes=notes,
    )
    last = [op.origin for state in states[:2] for op in state.ops[-1:] if op.origin]
    return replace(finding, evidence=(*finding.evidence[:2], *last))


def _locations(states: Sequence[RankState]) -> tuple[list[Side], list[Site]]:
    """Show the absent ranks once for each place that some are in."""

    def place(state: RankState) -> Hashable:
        action, sites = _location(state)
        return action, *((site.file, site.line) for site in sites)

    sides, all_sites = [], list[Site]()
    for alike in list(grouped_by(states, place).values())[:SHOWN_SIDES]:
        action, sites = _location(alike[0])
        ranks = tuple(state.rank for state in alike)
        sides.append(Side(ranks=ranks, action=action, site=sites[0] if sites else None))
        all_sites += sites
    return sides, all_sites


def _location(state: RankState) -> tuple[str, tuple[Site, ...]]:
    """Say where an absent rank is, or else what it did last."""
    gone: str = state.status if state.status in ("exited", "died") else ""
    gone = "stopped" if state.is_frozen else gone
    if state.stack:
        return gone or "elsewhere", sites_of(state.stack, state.rank, gone or "is here")
    if state.ops:
        action = f"{gone or 'no call'} after {operation(state.ops[-1])}"
        return action, sites_of(state.ops[-1].frames, state.rank, "its last call")
    return gone or "nothing in flight", ()


def frozen_fix(ranks: Sequence[int]) -> str:
    return (
        f"Find what suspended {name_ranks(ranks)}: a signal, a debugger or a cgroup freezer. If "
        "none did, take its native stack with py-spy dump --native."
    )


def _fix(ranks: Sequence[int], states: Sequence[RankState], first: BlockedOp) -> list[str]:
    who = name_ranks(ranks)
    if not states or any(state.status == "died" for state in states):
        return [
            f"Read the end of the log of {who}, and dmesg on that host: a rank that crashes or is "
            "killed writes nothing more. Pass the logs to commsan diagnose with these files."
        ]
    if all(state.is_frozen for state in states):
        return [frozen_fix(ranks)]
    if first.op.kind == CONNECT:
        return [_CONNECT_FIX]
    if first.op.awaits_all and first.op.members and set(first.op.members).isdisjoint(ranks):
        return [_SPLIT_FIX]
    if all(state.status == "exited" for state in states):
        return [MESSAGE_FIX if first.op.is_p2p else _LEFT_FIX]
    if any(state.stack for state in states):
        has_timeout = first.op.backend != LIBNCCL
        return [f"Find what holds {who} at the line shown.{_RAISE_TIMEOUT * has_timeout}"]
    return [
        f"Find what {who} did instead: data loading, a checkpoint, a lock, an exception or a "
        "branch that skips the call. Pass the job's logs to commsan diagnose with these files.",
        f"While the job hangs, take the stack of {who} with py-spy dump.",
    ]
