"""The workers of an inference server, which wait for an engine that is no rank.

The engine waits for them in turn, outside any collective. When it gives up it dismisses them, and
how they then leave says nothing of the fault.
"""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from commsan.analysis.describe import hosts_of
from commsan.analysis.findings import errors_in
from commsan.analysis.hangs.absences import frozen_fix
from commsan.analysis.hangs.search import hang_fallout
from commsan.analysis.recordings.waiting import Waiting
from commsan.analysis.recordings.worlds import RecordedWorld, has_failed, main_stack
from commsan.model.finding import Fallout, Finding, Side, Site
from commsan.model.frames import sites_of
from commsan.model.ops import World
from commsan.model.ranks import name_ranks
from commsan.model.recording import Limits, RankSummary, Worker

_LONG_REQUEST_S = 5.0  # in a job that failed, whatever the limits say of a stall
_OUTLIVED_NS = 2_000_000_000
_NO_WORKER = Worker(server="")


def review_workers(
    recorded: RecordedWorld, world: World, waiting: Waiting, limits: Limits, final: bool
) -> Waiting:
    """Add the workers that keep their engine waiting, and drop the waits that its end caused."""
    workers = _workers(recorded)
    if not workers or any(map(has_failed, workers)):
        return waiting
    is_dismissed = any(_of(each).is_dismissed for each in workers)
    if stopped := [s for s in workers if s.is_stopped and not _of(s).is_dismissed]:
        finding, held_s = _stopped(recorded, world, stopped), max(s.frozen_s for s in stopped)
        is_awaited = bool(finding.fallout) or any(_owes_a_reply(s, workers) for s in stopped)
        # With no worker left to take a request, only the job's failure shows that there was one.
        is_awaited |= len(stopped) == len(workers) and _has_job_failed(recorded)
        is_fatal = is_awaited and (is_dismissed or final)
    elif late := _late(world, workers):
        finding, held_s = _holding_up(recorded, world, late), min(map(_busy_s, late))
        is_long = limits.is_stall(held_s) or (
            held_s > _LONG_REQUEST_S and _has_job_failed(recorded)
        )
        is_awaited = finding.certainty != "possible"
        is_fatal = is_dismissed and is_long and is_awaited and not recorded.signal
        if not is_fatal and waiting.findings and (is_long or not is_dismissed):
            return waiting
    else:
        was_stuck = max(map(_busy_s, workers)) > _LONG_REQUEST_S
        return Waiting() if is_dismissed and not was_stuck else waiting
    if is_fatal or (is_awaited and limits.is_past_limit(held_s)):
        is_past_limit = limits.is_past_limit(held_s) and not is_dismissed
        same = [f for f in errors_in(waiting.findings) if f.cause == finding.cause]
        return Waiting(same or [finding], is_stalled=True, is_past_limit=is_past_limit)
    if waiting.findings and not is_dismissed:
        return waiting
    warning = replace(finding, severity="warning", certainty="possible")
    return Waiting([warning], is_stalled=is_awaited) if limits.is_stall(held_s) else Waiting()


def has_failed_its_engine(recorded: RecordedWorld, ranks: Collection[int], final: bool) -> bool:
    """Tell whether these crashed workers took their server down, which may still exit with 0."""
    crashed = [s for s in _workers(recorded) if s.rank in ranks and not _of(s).is_dismissed]
    endings = [summary.ending for summary in crashed if summary.ending]
    if not endings or any(ending.how == "crashed" for ending in endings):
        return bool(endings)
    # Where somebody kills the whole server, one worker may notice just before its own turn.
    later_ns = max(ending.time_ns for ending in endings) + _OUTLIVED_NS
    return any(
        each.has_left or (each.ending.time_ns > later_ns if each.ending else final)
        for each in _workers(recorded)
        if _of(each).is_dismissed
    )


def was_asked_to_end(recorded: RecordedWorld) -> bool:
    """A server ends by Ctrl-C, or by another signal while it has nothing to do."""
    workers = _workers(recorded)
    if not recorded.signal or len(workers) < len(recorded.ranks):
        return False
    if recorded.signal == "SIGINT":
        return max(map(_busy_s, workers)) <= _LONG_REQUEST_S
    return all(_of(each).taken and _of(each).busy_s is None for each in workers)


def engine_fallout(recorded: RecordedWorld, told: Collection[int]) -> tuple[Fallout, ...]:
    workers = _workers(recorded)
    idle = [s.rank for s in workers if s.rank not in told and _is_idle(s)]
    rows = (
        [Fallout(summary="idle, with no request from the engine", ranks=(*idle,))] if idle else []
    )
    if any(_of(each).is_dismissed for each in workers):
        rows.append(Fallout(summary=f"{_of(workers[0]).server}'s engine shut down"))
    return tuple(rows)


def _workers(recorded: RecordedWorld) -> list[RankSummary]:
    return [s for _, s in sorted(recorded.ranks.items()) if s.worker and not s.broken]


def _of(summary: RankSummary) -> Worker:
    return summary.worker or _NO_WORKER


def _is_idle(summary: RankSummary) -> bool:
    return _of(summary).taken > 0 and _of(summary).busy_s is None


def _busy_s(summary: RankSummary) -> float:
    """A request that is long, but goes on making calls, holds nobody up."""
    worker = _of(summary)
    return worker.busy_s or 0.0 if worker.is_dismissed else min(worker.busy_s or 0, summary.quiet_s)


def _has_job_failed(recorded: RecordedWorld) -> bool:
    return not recorded.signal and any(node.status for node in recorded.nodes.values())


def _peers(summary: RankSummary, workers: Sequence[RankSummary]) -> list[RankSummary]:
    return [s for s in workers if _of(s).engine == _of(summary).engine and s is not summary]


def _owes_a_reply(summary: RankSummary, workers: Sequence[RankSummary]) -> bool:
    worker = _of(summary)
    is_behind = any(_of(peer).taken > worker.taken for peer in _peers(summary, workers))
    return worker.busy_s is not None or is_behind


def _late(world: World, workers: Sequence[RankSummary]) -> list[RankSummary]:
    """Return the worker that is at a request while all others are idle or held in a call."""

    def is_at_work(summary: RankSummary) -> bool:
        worker = _of(summary)
        is_held = (
            worker.was_in_call if worker.is_dismissed else world.ranks[summary.rank].blocked_in
        )
        return worker.busy_s is not None and not is_held

    busy = [summary for summary in workers if is_at_work(summary)]
    is_whole = len(workers) == world.size
    return busy if len(busy) == 1 and is_whole and _peers(busy[0], workers) else []


def _stopped(recorded: RecordedWorld, world: World, stopped: Sequence[RankSummary]) -> Finding:
    first, ranks = stopped[0], tuple(summary.rank for summary in stopped)
    who, server = name_ranks(ranks, "is", "are"), _of(first).server
    is_awaited = any(_owes_a_reply(each, _workers(recorded)) for each in stopped)
    effect = f"{server}'s engine waits for a reply" if is_awaited else f"{server} cannot serve"
    return Finding(
        cause="process.frozen",
        severity="error",
        certainty="likely",
        summary=f"{who} stopped, by a signal or a debugger, and {effect}",
        context=(f"pid {first.pid} ran no Python for {first.frozen_s:.0f} s",),
        ranks=ranks,
        hosts=hosts_of(world, ranks),
        sites=_last_seen(first),
        fix=(frozen_fix(ranks),),
        fallout=hang_fallout(world, ranks),
        attempt=world.attempt,
    )


def _holding_up(recorded: RecordedWorld, world: World, late: Sequence[RankSummary]) -> Finding:
    (summary,) = late
    worker, ranks = _of(summary), (summary.rank,)
    frames = worker.dismissed_in if worker.is_dismissed else main_stack(summary)
    sites = sites_of(frames, summary.rank, "is here")
    doubt = "It may itself be waiting for its device, and so for another rank's."
    return Finding(
        cause="process.slow",
        severity="error",
        certainty="possible" if recorded.runs_ahead else "likely",
        summary=f"rank {summary.rank} has not finished a request that {worker.server}'s engine "
        f"waits for, after {_busy_s(summary):.0f} s",
        context=(doubt,) if recorded.runs_ahead else (),
        ranks=ranks,
        hosts=hosts_of(world, ranks),
        sites=sites,
        sides=(Side(ranks=ranks, action="at the request", site=sites[0] if sites else None),),
        fix=(
            f"Find what holds rank {summary.rank} at the line shown. If that work is meant to take "
            "so long, raise VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS.",
        ),
        attempt=world.attempt,
    )


def _last_seen(summary: RankSummary) -> tuple[Site, ...]:
    """A stopped process cannot say where it is."""
    if summary.is_sampled and (frames := main_stack(summary)):
        return sites_of(frames, summary.rank, "last seen here")
    last = summary.recent[-1:]
    return sites_of(last[0].frames, summary.rank, "its last call") if last else ()
