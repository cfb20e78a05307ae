"""What an inference server's engine printed, weighed against the records of its workers."""

from collections.abc import Sequence

from commsan.analysis.recordings.servers import was_asked_to_end
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.analysis.verdict.causality import with_effect
from commsan.analysis.verdict.observation import Kind, Observation, first_error
from commsan.analysis.verdict.rules import SYMPTOM, Fold


def with_engines_errors(
    worlds: Sequence[RecordedWorld], recorded: Sequence[Observation], logged: Sequence[Observation]
) -> tuple[list[Observation], list[Observation]]:
    """Fold under a worker's fault what the engine made of it. Return the rest of the log too."""
    found, root = list(recorded), first_error(recorded)
    if root is None:
        is_over = bool(worlds) and all(map(was_asked_to_end, worlds))
        endings = {Kind.SIGNAL, Kind.LOST_PEER, Kind.OTHER_SYMPTOM} if is_over else set()
        return found, [each for each in logged if each.kind not in endings]
    workers = {rank for world in worlds for rank, each in world.ranks.items() if each.worker}
    if workers.isdisjoint(root.finding.ranks):
        return found, list(logged)
    # A worker that died may have printed why. Where one is held up, the server had outlived any
    # exception from before, and those from after are the engine's.
    is_held_up = root.finding.cause in ("process.frozen", "process.slow")
    place, rest = found.index(root), []
    for each in logged:
        if each.is_error and each.kind in SYMPTOM and not each.finding.ranks:
            found[place] = with_effect(found[place], each, Fold.SUMMARY)
        elif not (is_held_up and each.kind is Kind.EXCEPTION):
            rest.append(each)
    return found, rest
