"""Decides when waiting is a hang, when it is a stall worth a warning, and when it is neither."""

from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from commsan.analysis.describe import hosts_of, operation, sites_for
from commsan.analysis.dry_run.states import standstill_s
from commsan.analysis.findings import at_most_likely, with_note
from commsan.analysis.hangs.graph import WaitGraph
from commsan.analysis.hangs.search import find_hangs
from commsan.analysis.recordings.blocking import has_short_timeout
from commsan.analysis.recordings.torchcomms import miscounted_fix
from commsan.analysis.recordings.unmet_at_end import unmet_at_end
from commsan.analysis.recordings.worlds import (
    RecordedWorld,
    has_caught_its_error,
    has_ended_well,
    lost_its_peers,
)
from commsan.model.finding import Finding
from commsan.model.frames import sites_of
from commsan.model.ops import World
from commsan.model.ranks import name_ranks
from commsan.model.recording import Limits, RankSummary

_STUCK_AFTER_S = 2.0  # without a record from any living rank


@dataclass
class Waiting:
    """What the waits of one world amount to, and so whether the job should be stopped."""

    findings: list[Finding] = field(default_factory=list)
    is_hung: bool = False
    is_stalled: bool = False
    is_past_limit: bool = False


def review_waiting(
    recorded: RecordedWorld,
    world: World,
    limits: Limits,
    is_confirmed: bool,
    stale: set[str],
    explained: Collection[int] = (),
) -> Waiting:
    """Weigh the hangs in the wait-for graph by how long they have lasted.

    `is_confirmed` means that every node has published again since the waits began, with no rank
    having moved. What waits behind the `explained` ranks, which wait outside this world, is
    left out.
    """
    waiting = [recorded.ranks[rank] for rank, state in world.ranks.items() if state.blocked_in]
    summaries = [s for s in waiting if not (recorded.may_succeed and has_caught_its_error(s))]
    blocked = [summary.rank for summary in summaries]
    if waiting and not blocked:
        return Waiting([_caught(recorded, world, hang, waiting) for hang in find_hangs(world)])
    longest = max(
        (s.waited_s for s in summaries if recorded.nodes[s.rank].node not in stale), default=0.0
    )
    was_stopped = any(summary.stopped_for in ("hang", "stall") for summary in summaries)
    has_failed = any(map(lost_its_peers, summaries))
    is_stalled, is_past_limit = limits.is_stall(longest), limits.is_past_limit(longest)
    result = Waiting(is_stalled=is_stalled, is_past_limit=is_past_limit)
    if not blocked:
        if has_ended_well(recorded):
            return Waiting(unmet_at_end(recorded, world))
        return _review_teardown(recorded, world, limits, stale)
    hangs = find_hangs(world, explained)
    if not hangs and is_stalled and not has_failed and not explained:
        hangs = [_all_arrived(recorded, world, blocked)]
    # A server's workers wait for their next request for ever, and are stopped while they do.
    awaits_work = all(op.awaits_work for rank in blocked for op in world.ranks[rank].blocked_in)
    ended_stalled = is_stalled and not awaits_work and any(s.ending for s in summaries)
    is_dismissed = awaits_work and (recorded.signal or not has_failed) and not was_stopped
    stuck = WaitGraph(world).deadlocked(certain=True) if hangs else set()
    for hang in hangs:
        culprits = [recorded.ranks.get(rank) for rank in hang.ranks]
        is_deadlock = hang.cause == "deadlock.cycle" and hang.certainty == "proven"
        if (
            is_dismissed
            and not is_deadlock  # no request could ever have reached these ranks
            and all(s.ending for s in summaries)
            and all(s and s.ending for s in culprits)
        ):
            continue
        is_final = hang.certainty == "proven" or not stuck.isdisjoint(hang.ranks)
        if is_final and (is_confirmed or has_failed or was_stopped):
            result.is_hung = True
            result.findings.append(hang)
        elif is_past_limit or (was_stopped and is_stalled) or has_failed or ended_stalled:
            timed = with_note(hang, f"after {longest:.0f} s of waiting") if longest >= 1 else hang
            result.findings.append(at_most_likely(timed))
        elif is_stalled:
            warning = _stall_warning(hang, longest, awaits_work)
            # A dry run stalls only where no rank computes, and so none is slow.
            cause = hang.cause if recorded.is_dry_run else warning.cause
            result.findings.append(replace(warning, cause=cause))
    return result


def _caught(
    recorded: RecordedWorld, world: World, hang: Finding, waiting: list[RankSummary]
) -> Finding:
    """Tell of a wait that failed without failing the job. One with a short timeout was meant to."""
    is_meant = all(
        op.index == summary.timed_out or has_short_timeout(recorded, op)
        for summary in waiting
        for op in world.ranks[summary.rank].blocked_in
    )
    who = name_ranks(summary.rank for summary in waiting)
    return replace(
        hang,
        severity="note" if is_meant else "warning",
        certainty="possible",
        summary=f"a call failed, and {who} caught the error: {hang.summary}",
        fallout=(),
    )


def _review_teardown(
    recorded: RecordedWorld, world: World, limits: Limits, stale: set[str]
) -> Waiting:
    """Report the ranks that froze after they had destroyed their groups."""
    frozen = [
        summary
        for rank, summary in sorted(recorded.ranks.items())
        if summary.has_left and summary.frozen_s and limits.is_stall(summary.frozen_s)
        if recorded.nodes[rank].node not in stale
    ]
    if not frozen:
        return Waiting()
    ranks, longest = tuple(s.rank for s in frozen), max(s.frozen_s for s in frozen)
    is_past_limit = limits.is_past_limit(longest)
    # A server may kill such a worker and go on, and then nothing has failed.
    nodes = [recorded.nodes[rank] for rank in ranks]
    has_cost_the_job = is_past_limit or any(node.signal or node.status for node in nodes)
    finding = Finding(
        cause="process.frozen",
        severity="error" if has_cost_the_job else "warning",
        certainty="likely" if has_cost_the_job else "possible",
        summary=f"{name_ranks(ranks)} froze after destroy_process_group()",
        context=(f"no Python ran for {longest:.0f} s, and no processor time was used",),
        ranks=ranks,
        hosts=hosts_of(world, ranks),
        sites=sites_of(frozen[0].exit_frames, ranks[0]),
        fix=(
            "If a DDP model is alive at this line, `del` it and call gc.collect() first: torch "
            "can deadlock when the model is freed after its group.",
        ),
        attempt=world.attempt,
    )
    return Waiting([finding], is_stalled=True, is_past_limit=is_past_limit)


def is_stuck(recorded: RecordedWorld, world: World) -> bool:
    """Tell whether every rank that is left has been blocked for a while."""
    summaries = list(recorded.ranks.values())
    if recorded.is_dry_run and any(summary.device_busy for summary in summaries):
        # A simulated device takes no time, so it is busy only while it waits for another.
        return standstill_s(summaries) >= _STUCK_AFTER_S
    living = [state for state in world.ranks.values() if state.status == "running"]
    return (
        len(world.ranks) == recorded.size
        and bool(living)
        and all(state.blocked_in and state.settled for state in living)
        and all(recorded.ranks[state.rank].quiet_s >= _STUCK_AFTER_S for state in living)
    )


def _stall_warning(hang: Finding, waited_s: float, awaits_work: bool) -> Finding:
    may_be_idle = awaits_work and hang.cause != "process.frozen"
    is_slow = hang.cause in ("collective.missing-rank", "p2p.unmatched")
    idle = ("If these ranks are a server's idle workers, nothing is wrong.",) if may_be_idle else ()
    return replace(
        hang,
        cause="process.slow" if is_slow else hang.cause,
        severity="warning",
        certainty="possible",
        summary=f"{hang.summary}, after {waited_s:.0f} s",
        context=(*hang.context, *idle),
    )


def _all_arrived(recorded: RecordedWorld, world: World, blocked: list[int]) -> Finding:
    op = world.ranks[blocked[0]].blocked_in[0]
    fix = "No rank is missing, so suspect the network or a device: run `commsan probe`."
    fix = miscounted_fix(recorded, op) or fix
    if silent := [r for r, s in recorded.ranks.items() if not s.is_fresh and not s.ending]:
        fix = f"No Python runs on {name_ranks(silent)}: look there with py-spy dump --native."
    return Finding(
        cause="timeout.unexplained",
        severity="error",
        certainty="possible",
        summary=f"{name_ranks(blocked, 'waits', 'wait')} in {operation(op)}, "
        "which every party has entered and none has finished",
        sites=sites_for([op]),
        fix=(fix,),
        attempt=world.attempt,
    )
