"""Ranks that raised, crashed or were stopped."""

from collections.abc import Hashable, Iterable, Sequence

from msgspec.structs import replace

from commsan.analysis.branches.search import is_recovering
from commsan.analysis.describe import (
    distinct,
    distinct_sites,
    hosts_of,
    name_step,
    operation,
    shortened,
    site_of,
)
from commsan.analysis.exception_fixes import Spread, exception_fixes
from commsan.analysis.findings import at_most_likely
from commsan.analysis.grouping import grouped_by
from commsan.analysis.hangs.search import hang_fallout
from commsan.analysis.recordings.worlds import RecordedWorld, has_failed, is_victim, lost_its_peers
from commsan.knowledge.exceptions.remedies import remedy_for
from commsan.knowledge.signatures.classifier import Match, classify, traits_of
from commsan.model.finding import Certainty, Evidence, Fallout, Finding
from commsan.model.frames import Frame, sites_of, user_frames
from commsan.model.ops import Op, World
from commsan.model.ranks import name_ranks
from commsan.model.recording import RankSummary, RecordedException
from commsan.model.steps import StepSummary

_SUDDEN_S = 5.0
_MAX_QUOTE = 600
# A recording has an exception's bare name, and signatures are written for a traceback's.
_PRINTED_NAMES = {"OutOfMemoryError": "torch.OutOfMemoryError"}
# The catalogue's other causes are left to the job's output, which shows the lines around them.
_TOLD_BY_SIGNATURE = ("device.ipc", "device.duplicate", "p2p.unmatched")
_CAUSES_OF_EXCEPTIONS = ("process.exception", "process.device-oom", *_TOLD_BY_SIGNATURE)


def own_failures(
    recorded: RecordedWorld, world: World, handled: dict[int, RecordedException]
) -> list[Finding]:
    """Return the ranks' own exceptions and crashes, earliest first.

    `handled` holds the exceptions that ranks were cleaning up after when they fell out of step.
    """
    failed = [s for rank, s in recorded.ranks.items() if has_failed(s) or rank in handled]
    failed.sort(key=lambda s: s.ending.time_ns if s.ending else 0)
    raised = {s.rank: handled.get(s.rank) or own_exception(s) for s in failed}

    def kind_and_line(summary: RankSummary) -> Hashable:
        if failure := raised[summary.rank]:
            return failure.type, *user_frames(failure.frames)[:1]
        ending = summary.ending
        return ending and (ending.detail, *user_frames(ending.frames)[:1])

    findings = []
    for alike in grouped_by(failed, kind_and_line).values():
        failure = raised[alike[0].rank]
        findings.append(_raised(world, alike, failure) if failure else _crashed(world, alike))
    return findings


def signalled_alone(
    recorded: RecordedWorld, world: World, hangs: Sequence[Finding]
) -> list[Finding]:
    """Return the ranks that a hang waits for, if it only began when SIGTERM ended them.

    A launcher sends that signal too, but not before some rank has failed or timed out.
    """
    summaries = recorded.ranks.values()
    absent = [recorded.ranks.get(rank) for hang in hangs[:1] for rank in hang.ranks]
    ended = [s for s in absent if s and s.ending and s.ending.how == "terminated"]
    endings = [summary.ending for summary in ended if summary.ending]
    if not ended or len(ended) < len(absent) or len(summaries) < recorded.size:
        return []
    # On NCCL nobody notices the loss, so the others go on waiting long after it.
    just_before_ns = min(ending.time_ns for ending in endings) - _SUDDEN_S * 1e9

    def waited_before(summary: RankSummary) -> bool:
        began = next((op.time_ns or 0 for op in summary.recent[-1:]), 0)
        has_waited = summary.stopped_for or summary.waited_s > _SUDDEN_S
        return bool(has_waited) and (not recorded.runs_ahead or began < just_before_ns)

    has_other_reason = recorded.signal or any(
        waited_before(s) or (s.exit_code and not is_victim(s)) or has_timed_out(s)
        for s in summaries
    )
    has_cost_the_job = any(s.stopped_for or lost_its_peers(s) for s in summaries)
    if has_other_reason or not has_cost_the_job:
        return []
    what = "got SIGTERM before any rank had failed"
    fix = "Find the sender: a preemption or an eviction of that node, or somebody's kill."
    return [_finding(world, ended, "process.terminated", "likely", what, endings[0].frames, fix)]


def handled_out_of_step(
    recorded: RecordedWorld, world: World, suspects: Iterable[int]
) -> dict[int, RecordedException]:
    """Return the exceptions behind `finally: barrier()`, where that call is what went wrong."""
    handled = {}
    for rank in suspects:
        summary, state = recorded.ranks.get(rank), world.ranks.get(rank)
        if summary and state and summary.handling:
            ops = (*state.blocked_in, *summary.recent[-1:])
            places = [op.index for op in ops if not is_recovering(world, op.frames)]
            places.append(summary.position + 1)  # it has made no call since
            failures = filter(None, map(summary.handling.get, places))
            if own := next((f for f in failures if not f.from_peers), None):
                handled[rank] = own
    return handled


def skipped_wait(
    world: World, ranks: Sequence[RankSummary], failure: RecordedException, op: Op
) -> Finding:
    """Return an exception that the job caught, but only after it had skipped a wait()."""
    finding = _raised(world, ranks, failure)
    return replace(
        finding,
        certainty="likely",
        summary=f"{finding.summary}, and so never waited for its {operation(op)}",
        sites=distinct_sites([*finding.sites, site_of(op, "issued here")]),
        fix=("Fix that exception, or wait for the handle in a `finally` block.",),
    )


def fallout_on_victims(recorded: RecordedWorld, told: Iterable[int]) -> tuple[Fallout, ...]:
    """Return what became of the victims that no other fallout mentions."""
    skipped = set(told)
    victims = [
        s for rank, s in sorted(recorded.ranks.items()) if rank not in skipped and is_victim(s)
    ]
    rows = (
        ("lost the connection", [s.rank for s in victims if lost_its_peers(s)]),
        ("stopped by the launcher", [s.rank for s in victims if not lost_its_peers(s)]),
    )
    return tuple(Fallout(summary=text, ranks=tuple(ranks)) for text, ranks in rows if ranks)


def crashed_at_shutdown(recorded: RecordedWorld, world: World) -> Finding | None:
    """Return the ranks that crashed after their work was done. Any other error says more."""
    late = [s for _, s in sorted(recorded.ranks.items()) if s.ending and s.ending.at_shutdown]
    if not late or any(s.exit_code for s in recorded.ranks.values()):
        return None
    first = late[0]
    what = "crashed as Python shut down, after the script had ended"
    fix = "Look for threads or native libraries that are still at work when the script ends."
    if not first.has_left:
        fix = "End with dist.destroy_process_group(), or the backend's threads outlive Python."
    return _finding(world, late, "process.crash", "proven", what, first.exit_frames, fix)


def bare_symptom(recorded: RecordedWorld, world: World) -> Finding | None:
    """Say what little is known where a job failed and no rank is to blame."""
    summaries = [summary for _, summary in sorted(recorded.ranks.items())]
    signal = recorded.signal
    cut_off = [s for s in summaries if lost_its_peers(s) and not recorded.may_succeed]
    exited = [s for s in summaries if s.exit_code and not is_victim(s)]
    ranks: tuple[int, ...] = ()
    if signal:
        cause, text = "process.terminated", f"the job was stopped from outside by {signal}"
        fix, sample = "Ask the scheduler why: a time limit, a preemption or a cancellation.", None
    elif exited:
        sample, ranks = exited[0], tuple(s.rank for s in exited)
        cause = "error.unexplained"
        text = f"{name_ranks(ranks)} called exit with status {sample.exit_code}"
        fix = "Read what the job printed just before that line."
    elif cut_off:
        sample = cut_off[0]
        timed_out = has_timed_out(sample)
        cause = "timeout.unexplained" if timed_out else "peer.lost"
        lost = "timed out" if timed_out else "lost the connection to other ranks"
        text = f"{name_ranks(s.rank for s in cut_off)} {lost}, and no record shows why"
        fix = "Run commsan on every node with one --out, and try `commsan probe`."
    else:
        return None
    evidence = _quote(sample, sample.failure) if sample and sample.failure else ()
    if signal:
        evidence = (Evidence(file="the supervisor", text=f"received {signal}"),)
    frames = sample and (sample.failure.frames if sample.failure else sample.exit_frames)
    return Finding(
        cause=cause,
        severity="error",
        certainty="likely" if signal else "possible",
        summary=text,
        ranks=ranks,
        sites=sites_of(frames or (), sample.rank if sample else None),
        evidence=evidence,
        fix=(fix,),
        attempt=world.attempt,
    )


def own_exception(summary: RankSummary) -> RecordedException | None:
    if summary.failure and summary.failure.from_peers:
        return next((f for f in reversed(summary.handling.values()) if not f.from_peers), None)
    return summary.failure


def _raised(world: World, failed: Sequence[RankSummary], failure: RecordedException) -> Finding:
    first = failed[0]
    text = ": ".join(filter(None, [failure.type, failure.message.strip().partition("\n")[0]]))
    shown, quote = shortened(text), _quote(first, failure)
    # The summary shows a short message whole, but the action is chosen from evidence alone.
    whole = f"{failure.type}: {failure.message}"
    remedy = remedy_for([whole], failure.frames)
    needs_quote = shown != text or (remedy and remedy.action != "fix")
    fix, *more = exception_fixes([whole], failure.frames, _spread(world, failed), shown)
    finding = _finding(
        world,
        failed,
        cause="process.exception",
        certainty="proven" if first.ending or first.failure else "likely",
        what=f"raised {shown}",
        frames=failure.frames,
        fix=fix,
        evidence=quote if needs_quote else (),
    )
    if not (match := _known_cause(failure)):
        return replace(finding, fix=(fix, *more))
    who = name_ranks(finding.ranks)
    if match.signature.from_site or match.signature.cause in _TOLD_BY_SIGNATURE:
        finding = replace(finding, summary=match.summary(who), evidence=quote)
    if match.signature.cause == "p2p.unmatched":  # its message has other causes too
        finding = at_most_likely(finding)
    return replace(finding, cause=match.signature.cause, fix=match.fix(who))


def _spread(world: World, failed: Sequence[RankSummary]) -> Spread:
    raised = {summary.rank for summary in failed}
    waited = {rank for rank, state in world.ranks.items() if state.blocked_in} - raised
    return Spread(raised, waited, world.size, {r: state.host for r, state in world.ranks.items()})


def _known_cause(failure: RecordedException) -> Match | None:
    name = _PRINTED_NAMES.get(failure.type, failure.type)
    match = classify(f"{name}: {failure.message}", failure.frames)
    if match is None or match.signature.role not in ("cause", "link"):
        return None
    is_taken = match.signature.from_site or match.signature.cause in _CAUSES_OF_EXCEPTIONS
    return match if is_taken else None


def has_timed_out(summary: RankSummary) -> bool:
    return summary.failure is not None and "timeout" in traits_of(summary.failure.message)


def _crashed(world: World, failed: Sequence[RankSummary]) -> Finding:
    first = failed[0]
    if first.ending and first.ending.how == "crashed":
        what = f"crashed: {first.ending.detail}"
        fix = "Look at the native code that this line calls. A core dump gives its own stack."
        return _finding(world, failed, "process.crash", "proven", what, first.ending.frames, fix)
    last = first.recent[-1] if first.recent else None
    what = "ended without a trace, as after SIGKILL" + (
        f", after {operation(last)}" if last else ""
    )
    fix = "Look for the out-of-memory killer in dmesg on that host, and in the scheduler's records."
    frames = next((t.frames for t in first.threads if t.is_main), last.frames if last else ())
    return _finding(world, failed, "process.crash", "possible", what, frames, fix)


def _finding(
    world: World,
    failed: Sequence[RankSummary],
    cause: str,
    certainty: Certainty,
    what: str,
    frames: tuple[Frame, ...],
    fix: str,
    evidence: tuple[Evidence, ...] = (),
) -> Finding:
    ranks = tuple(sorted(summary.rank for summary in failed))
    steps = failed[0].steps or StepSummary()
    return Finding(
        cause=cause,
        severity="error",
        certainty=certainty,
        summary=f"{name_ranks(ranks)} {what}",
        ranks=ranks,
        hosts=hosts_of(world, ranks),
        pods=distinct(summary.pod for summary in failed if summary.pod),
        sites=sites_of(frames, failed[0].rank),
        evidence=evidence,
        fix=(fix,),
        fallout=hang_fallout(world, ranks),
        attempt=world.attempt,
        context=(name_step(steps.step, steps.is_over),) if steps.step else (),
        step=steps.step or None,
    )


def _quote(summary: RankSummary, failure: RecordedException) -> tuple[Evidence, ...]:
    text = f"{failure.type}: {failure.message}"[:_MAX_QUOTE]
    return (Evidence(file="the exception", text=text, rank=summary.rank),)
