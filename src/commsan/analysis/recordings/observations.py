"""A recorded world's findings, with the facts that the verdict needs to weigh them."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.findings import errors_in, with_note
from commsan.analysis.hangs.search import hang_fallout
from commsan.analysis.matching.faults import are_different_calls, find_faults, find_mismatches
from commsan.analysis.recordings import failures, servers
from commsan.analysis.recordings.comparison import Comparison
from commsan.analysis.recordings.misuses import misuse_findings
from commsan.analysis.recordings.worlds import RecordedWorld, has_caught_its_error, lost_its_peers
from commsan.analysis.verdict.causality import fold_effects, in_order, without_covered_warnings
from commsan.analysis.verdict.observation import (
    CallPlace,
    Facts,
    Kind,
    Observation,
    kind_of,
    observe,
)
from commsan.analysis.verdict.rules import LAST_RESORT
from commsan.knowledge.signatures.classifier import traits_of
from commsan.model.finding import Finding
from commsan.model.log_signature import ENDINGS
from commsan.model.ops import World


class WorldFindings(NamedTuple):
    """What each check of one world's calls found."""

    hazards: list[Finding]
    mismatches: list[Finding]
    data: list[Finding]
    waits: list[Finding]
    crossed: list[Observation]
    differing: World  # the calls that `mismatches` were found in


def observe_world(
    recorded: RecordedWorld,
    world: World,
    found: WorldFindings,
    comparison: Comparison,
    final: bool,
    succeeded: bool,
) -> list[Observation]:
    """Return the errors that nothing else explains, the root cause first, and then the rest."""
    # Once calls have gone wrong, any wait anywhere may be the result.
    misuse = Facts(holds_up=frozenset(range(recorded.size)))
    silent = [each for each in found.mismatches if kind_of(each) is Kind.WRONG_RESULT]
    observations = [
        *(observe(each, Kind.BUFFER_MISUSE, misuse) for each in found.hazards),
        *found.crossed,
        *(each for each in _mismatches(found, misuse) if each.finding not in silent),
        *map(observe, (*silent, *misuse_findings(recorded, world))),
        *(observe(each, Kind.BAD_DATA, misuse) for each in found.data),
        *_own_failures(recorded, world, found, final, succeeded),
    ]
    blamed = {rank for each in observations if each.is_error for rank in each.finding.ranks}
    # A call that failed because a rank died is that death's fallout, even if the job caught it.
    dead = {rank for rank in blamed if rank in world.ranks and world.ranks[rank].status == "died"}
    observations += (
        observe(each, Kind.HANG)
        for each in found.waits
        if each.severity == "error" or not (each.ranks and dead.issuperset(each.ranks))
    )
    if final and not succeeded and not servers.was_asked_to_end(recorded):
        observations += _last_resorts(recorded, world, comparison)
    kept = without_covered_warnings(fold_effects(in_order(observations)))
    if kept and kept[0].is_error and kept[0].kind not in LAST_RESORT:
        kept[0] = _with_victims(kept[0], recorded, world, blamed)
    return kept


def or_doubtful_mismatch(
    comparison: Comparison, recorded: RecordedWorld, finding: Finding
) -> Finding:
    """Where nothing else explains a wait, offer a difference that uncounted calls could explain."""
    if finding.cause != "timeout.unexplained":
        return finding
    for mismatch in errors_in(find_mismatches(comparison.doubtful(recorded)))[-1:]:
        doubt = "Graph replays or other calls that are not counted may explain this difference."
        return replace(with_note(mismatch, doubt), severity=finding.severity, certainty="possible")
    return finding


def _mismatches(found: WorldFindings, facts: Facts) -> Iterator[Observation]:
    """Where calls have crossed, it matters whether each mismatch came before that or after."""
    faults = find_faults(found.differing) if found.crossed else ()
    for finding, fault in zip_longest(found.mismatches, faults):
        is_crossed = bool(fault) and are_different_calls(fault[0])
        place = CallPlace.of(fault[0].ops) if is_crossed else None
        own = replace(facts, crossed_at=place, may_stay_crossed=is_crossed)
        yield observe(finding, Kind.MISMATCH, own)


def _own_failures(
    recorded: RecordedWorld, world: World, found: WorldFindings, final: bool, succeeded: bool
) -> Iterator[Observation]:
    hangs = errors_in(found.waits)
    suspects = {rank for each in (*errors_in(found.mismatches), *hangs) for rank in each.ranks}
    handled = failures.handled_out_of_step(recorded, world, suspects)
    own = failures.own_failures(recorded, world, handled)
    has_victims = any(
        lost_its_peers(summary)
        and not (final and recorded.may_succeed and has_caught_its_error(summary))
        for summary in recorded.ranks.values()
    )
    seems_healthy = (succeeded or not final) and not has_victims and not hangs
    for turn, finding in enumerate(own or failures.signalled_alone(recorded, world, hangs)):
        # Servers and Ray end their workers with SIGKILL, and nothing is wrong.
        may_be_meant = succeeded or finding.certainty == "possible"
        may_be_meant &= not servers.has_failed_its_engine(recorded, finding.ranks, final)
        if finding.cause == "process.crash" and seems_healthy and may_be_meant:
            continue
        ranks = [recorded.ranks[rank] for rank in finding.ranks]
        failure, ending = ranks[0].failure, ranks[0].ending
        text = f"{failure.type}: {failure.message}" if failure else ending.detail if ending else ""
        has_crashed = ending is not None and ending.how == "crashed"
        facts = Facts(
            from_communication="communication" in traits_of(text),
            in_cleanup=not handled.keys().isdisjoint(finding.ranks),
            turn=turn,
            may_show_bad_data=failure.type == "AssertionError" if failure else has_crashed,
            recent_lines=frozenset(
                (frame.file, frame.line) for s in ranks for op in s.recent for frame in op.frames
            ),
            holds_up=frozenset(finding.ranks).union(*(row.ranks for row in finding.fallout)),
        )
        is_ending = finding.cause in ENDINGS
        yield observe(finding, None if is_ending else Kind.EXCEPTION, facts)


def _last_resorts(
    recorded: RecordedWorld, world: World, comparison: Comparison
) -> Iterator[Observation]:
    if crash := failures.crashed_at_shutdown(recorded, world):
        yield observe(crash, Kind.CRASH_AT_EXIT)
    if symptom := failures.bare_symptom(recorded, world):
        yield observe(or_doubtful_mismatch(comparison, recorded, symptom), Kind.AFTERMATH)


def _with_victims(
    root: Observation, recorded: RecordedWorld, world: World, blamed: set[int]
) -> Observation:
    """Say what became of every rank that is not itself at fault."""
    fallout = root.finding.fallout
    if not any(row.ranks for row in fallout):
        fallout = (*hang_fallout(world, root.finding.ranks), *fallout)
    told = blamed.union(root.finding.ranks, *(row.ranks for row in fallout))
    fallout += servers.engine_fallout(recorded, told)
    told = told.union(*(row.ranks for row in fallout))
    return root.amended(fallout=(*fallout, *failures.fallout_on_victims(recorded, told)))
