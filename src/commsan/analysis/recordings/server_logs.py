"""What an inference server printed, weighed against the records of its workers."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.recordings.servers import was_asked_to_end
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.analysis.verdict.causality import with_effect
from commsan.analysis.verdict.observation import Kind, Observation, first_error
from commsan.analysis.verdict.rules import SYMPTOM, Fold
from commsan.model.finding import Finding
from commsan.model.ranks import name_ranks


def with_engines_errors(
    worlds: Sequence[RecordedWorld], recorded: Sequence[Observation], logged: Sequence[Observation]
) -> tuple[list[Observation], list[Observation]]:
    """Fold under a worker's fault what the engine made of it. Return the rest of the log too."""
    found, root = list(recorded), first_error(recorded)
    if root is None:
        is_over = bool(worlds) and all(map(was_asked_to_end, worlds))
        endings = {Kind.SIGNAL, Kind.LOST_PEER, Kind.OTHER_SYMPTOM} if is_over else set()
        return found, [each for each in logged if each.kind not in endings]
    place, rest = found.index(root), []
    culprits = [w.ranks[rank] for w in worlds for rank in root.finding.ranks if rank in w.ranks]
    endings_of = {(s.ending.how, s.ending.detail) for s in culprits if s.ending}
    is_worker = any(summary.worker for summary in culprits)
    has_vanished = root.kind is Kind.CRASH and ("vanished", "") in endings_of
    # The records hold a worker's fatal exceptions, except one in C++ that aborts it. So any other
    # was outlived, or is the engine's.
    may_have_raised = root.kind is Kind.EXCEPTION or ("crashed", "Aborted") in endings_of
    for each in logged:
        is_unplaced = each.is_error and not each.finding.ranks
        is_theirs = each.is_error and set(each.finding.ranks) <= set(root.finding.ranks)
        if is_theirs and has_vanished and each.finding.cause == "device.ipc":
            found[place] = replace(found[place], finding=_exited_over(each.finding, root.finding))
        elif is_unplaced and is_worker and each.kind in SYMPTOM:
            found[place] = with_effect(found[place], each, Fold.SUMMARY)
        elif may_have_raised or not (is_worker and each.kind is Kind.EXCEPTION):
            rest.append(each)
    return found, rest


def _exited_over(printed: Finding, crash: Finding) -> Finding:
    """The custom all-reduce's C++ prints its error with no rank, and calls exit()."""
    who = name_ranks(crash.ranks)
    return replace(
        crash,
        cause=printed.cause,
        certainty="likely",
        summary=f"{who} exited on failing to share GPU memory through CUDA IPC",
        evidence=printed.evidence,
        fix=printed.fix,
    )
