"""The one table of causes: which kind of fault comes first, and which follows from which.

`ORDER` ranks faults that nothing connects. A `Rule` says that an observation of one kind explains
one of another, if its condition holds. Conditions read causes, ranks and typed facts, and never the
words of a finding. Two observations of one source can be compared more closely than two of
different ones, so each case has its own rules.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from commsan.analysis.verdict.observation import HANGS, Kind, Observation
from commsan.model.finding import Finding
from commsan.model.grades import CERTAINTIES

# Within one stage, reliable times decide where a source has them, and this order where it has not.
ORDER: tuple[tuple[Kind, ...], ...] = (
    (
        Kind.BUFFER_MISUSE,
        Kind.CROSSED_CALLS,
        Kind.MISMATCH,
        Kind.QUEUED_MISMATCH,
        Kind.BAD_DATA,
        Kind.SETTINGS,
    ),
    (
        Kind.HARDWARE,
        Kind.HOST_OOM,
        Kind.KNOWN_ERROR,
        Kind.DEVICE_ERROR,
        Kind.EXCEPTION,
        Kind.CAUGHT_EXCEPTION,
        Kind.SCHEDULER_STOP,
        Kind.CRASH,
        Kind.SIGNAL,
        Kind.REPORTED_CRASH,
    ),
    (Kind.BROKEN_LINK, Kind.SILENT_EXIT, Kind.HANG),
    (Kind.TIMEOUT, Kind.LOST_PEER, Kind.OTHER_SYMPTOM, Kind.RETRYING),
    (Kind.CRASH_AT_EXIT, Kind.AFTERMATH),
    (Kind.WRONG_RESULT,),
)


class Fold(Enum):
    """What is left of an effect in the finding that explains it."""

    NOTHING = auto()  # the cause says it all
    SUMMARY = auto()  # one line of fallout, and its evidence
    ALL = auto()  # its own fallout too
    CAUSE = auto()  # it is the fault that stops the job, and the other says where that began


class Rule(NamedTuple):
    """An observation of a kind in `causes` explains one in `effects`, `when` they fit."""

    causes: set[Kind]
    effects: set[Kind]
    when: Callable[[Observation, Observation], bool]
    fold: Fold = Fold.ALL


ANY = set(Kind)
SYMPTOM = {Kind.SILENT_EXIT, Kind.TIMEOUT, Kind.LOST_PEER, Kind.OTHER_SYMPTOM}
MISUSE = {Kind.BUFFER_MISUSE, Kind.MISMATCH}
FAULT = ANY - SYMPTOM - {Kind.WRONG_RESULT}
OTHER_FAULT = FAULT - MISUSE - {Kind.HANG, Kind.SIGNAL}
CATCHABLE = {Kind.EXCEPTION, Kind.DEVICE_ERROR}
FAILURE = CATCHABLE | {Kind.CRASH, Kind.BAD_DATA}
OWN_FAILURE = set(ORDER[1])
ENDING = {Kind.CRASH, Kind.SIGNAL}
LAST_RESORT = {Kind.CRASH_AT_EXIT, Kind.AFTERMATH}


def _always(cause: Observation, effect: Observation) -> bool:
    return True


def _in_cleanup(exception: Observation, mismatch: Observation) -> bool:
    """`finally: barrier()` makes a rank that raised fall out of step."""
    return exception.facts.in_cleanup


def _follows_the_call(misuse: Observation, failure: Observation) -> bool:
    """Wrong data crashes its receiver, or fails an assertion there, within a few calls."""
    recent = failure.facts.recent_lines
    return recent is not None and (
        failure.kind is Kind.CRASH or bool(recent & _lines(misuse.finding))
    )


def _fails_at_the_call(misuse: Observation, failure: Observation) -> bool:
    """The backend wrote past a view's end, or an assertion checks the result."""
    is_likely = failure.facts.may_show_bad_data
    return is_likely and bool((failure.facts.recent_lines or set()) & _lines(misuse.finding))


def _is_at_the_same_line(one: Observation, other: Observation) -> bool:
    return bool(_lines(one.finding) & _lines(other.finding))


def _holds_up(cause: Observation, wait: Observation) -> bool:
    held, awaited = cause.facts.holds_up, wait.finding.ranks
    return bool(held) and (not awaited or not held.isdisjoint(awaited))


def _stopped_the_device(cause: Observation, queued: Observation) -> bool:
    return cause.finding.cause != "deadlock.cycle"


def _names_no_culprit(queued: Observation, wait: Observation) -> bool:
    return wait.finding.cause in ("deadlock.cycle", "timeout.unexplained")


def _is_how_a_mismatch_ends(mismatch: Observation, error: Observation) -> bool:
    messages = ("collective.", "p2p.", "network.rdma", "device.kernel-fault")
    return error.facts.is_message and (
        error.kind in SYMPTOM | ENDING or error.finding.cause.startswith(messages)
    )


def _is_how_bad_values_end(values: Observation, error: Observation) -> bool:
    """NaN fails a check or an index, or else the job runs on until somebody stops it."""
    is_tripped = error.finding.cause == "device.kernel-fault" or error.kind is Kind.BAD_DATA
    return error.facts.is_message and (is_tripped or error.kind is Kind.SIGNAL)


def _failed_at_start(settings: Observation, error: Observation) -> bool:
    """Differences that a job has trained with for a while are not what stopped it."""
    is_one_ranks_loss = error.kind is Kind.LOST_PEER and bool(error.finding.ranks)
    is_symptom = error.kind in SYMPTOM and not is_one_ranks_loss
    is_misreading = error.finding.cause in ("config.mismatch", "p2p.size-mismatch")
    return error.facts.at_start and (is_symptom or (is_misreading and error.facts.is_message))


def _is_a_message(known: Observation, error: Observation) -> bool:
    return error.facts.is_message


def _has_less_evidence(proof: Observation, later: Observation) -> bool:
    """Stopping a job destroys some of the evidence that proved its hang."""
    cause = later.finding.cause
    is_about_waiting = cause in (*HANGS, "process.slow") or later.kind in SYMPTOM
    return proof.facts.seen_live and (cause == proof.finding.cause or is_about_waiting)


def _rests_on_stale_records(lost: Observation, other: Observation) -> bool:
    """The ranks of a node that fell silent seem to be missing from whatever came next."""
    if lost.facts.unheard is None or other.finding.certainty == "proven":
        return False
    if not other.finding.ranks:
        return other.kind in (Kind.LOST_PEER, Kind.TIMEOUT)
    return other.kind is Kind.HANG and lost.facts.unheard.issuperset(other.finding.ranks)


def _says_more(one: Observation, other: Observation) -> bool:
    """Of two symptoms, a rank's own unexplained failure says more than a wait."""
    if (one.kind is Kind.SILENT_EXIT) != (other.kind is Kind.SILENT_EXIT):
        return one.kind is Kind.SILENT_EXIT
    return one.trust < other.trust


def _is_surer(one: Observation, other: Observation) -> bool:
    doubt, others_doubt = (CERTAINTIES.index(each.finding.certainty) for each in (one, other))
    return (doubt, one.trust) < (others_doubt, other.trust)


def _is_as_sure(misuse: Observation, hang: Observation) -> bool:
    return misuse.finding.certainty != "possible" or hang.finding.certainty == "possible"


def _took_the_awaited(signal: Observation, hang: Observation) -> bool:
    """A scheduler that takes only the ranks that a hang waits for has caused it."""
    if hang.kind is not Kind.HANG or hang.finding.cause == "deadlock.cycle":
        return False
    taken, awaited = set(signal.finding.ranks), set(hang.finding.ranks)
    fits = taken <= awaited if taken else hang.finding.certainty == "possible"
    return fits and signal.facts.by_scheduler


def _ended_a_failed_job(fault: Observation, signal: Observation) -> bool:
    return not _took_the_awaited(signal, fault)


def _failed_the_awaited(fault: Observation, hang: Observation) -> bool:
    is_victim = fault.kind in FAILURE and _raised_while_waiting(hang, fault)
    return not is_victim and may_share_ranks(fault.finding, hang.finding)


def _raised_while_waiting(hang: Observation, failure: Observation) -> bool:
    return failure.facts.from_communication and not _share_ranks(failure.finding, hang.finding)


def _raised_and_fell_out_of_step(failure: Observation, mismatch: Observation) -> bool:
    """The rank probably made the odd call from its clean-up code, unless that call raised."""
    at_the_call = any(
        (site.file, site.line) in _lines(mismatch.finding) for site in failure.finding.sites[:1]
    )
    return (
        failure.kind in CATCHABLE
        and mismatch.finding.cause in ("collective.op-mismatch", "group.creation-mismatch")
        and _share_ranks(failure.finding, mismatch.finding)
        and not (failure.facts.from_communication or at_the_call)
    )


def _did_not_come_first(misuse: Observation, failure: Observation) -> bool:
    began, failed = misuse.finding.step, failure.finding.step
    # A job runs on after crossed calls, so what fails in a later step is a fault of its own.
    ran_on = misuse.finding.cause == "collective.site-mismatch" and began and failed != began
    return not ran_on and not _raised_and_fell_out_of_step(failure, misuse)


def _is_the_same_failure(fault: Observation, vague: Observation) -> bool:
    """A process that has failed for a known reason also crashes, or raises."""
    return fault.kind is not vague.kind and may_share_ranks(fault.finding, vague.finding)


def _crossed_first(cause: Observation, effect: Observation) -> bool:
    first, then = cause.facts.crossed_at, effect.facts.crossed_at
    return bool(cause.facts.may_stay_crossed and first and then and not then.is_before(first))


def _crossed_before(cause: Observation, crossed: Observation) -> bool:
    is_as_bad = cause.is_error or not crossed.is_error
    return is_as_bad and _crossed_first(cause, crossed) and not _crossed_first(crossed, cause)


def _left_a_call_over(crossed: Observation, hang: Observation) -> bool:
    """A rank that is ahead stays so to the end, but modules may be swapped and leave no trace."""
    began, ended = crossed.finding.step or 0, hang.finding.step or 0
    is_near = not crossed.is_error or ended <= began + 1
    is_a_call_missing = hang.finding.cause in ("collective.missing-rank", "deadlock.cycle")
    return crossed.facts.may_stay_crossed and is_a_call_missing and is_near


def _lines(finding: Finding) -> set[tuple[str, int]]:
    return {(site.file, site.line) for site in finding.sites}


def _share_ranks(one: Finding, other: Finding) -> bool:
    return not set(one.ranks).isdisjoint(other.ranks)


def may_share_ranks(one: Finding, other: Finding) -> bool:
    return not one.ranks or not other.ranks or _share_ranks(one, other)


WITHIN_SOURCE = (
    # Where the calls are known.
    Rule(OWN_FAILURE, {Kind.MISMATCH}, _in_cleanup, Fold.NOTHING),
    Rule(MISUSE | {Kind.CROSSED_CALLS}, {Kind.BAD_DATA}, _always, Fold.SUMMARY),
    Rule(MISUSE | {Kind.BAD_DATA}, OWN_FAILURE, _follows_the_call, Fold.SUMMARY),
    Rule({Kind.WRONG_RESULT}, OWN_FAILURE, _fails_at_the_call, Fold.SUMMARY),
    Rule({Kind.WRONG_RESULT}, {Kind.BAD_DATA}, _is_at_the_same_line, Fold.SUMMARY),
    Rule(ANY, {Kind.HANG}, _holds_up, Fold.NOTHING),
    # A mismatch that no device has reached is not what stopped the job, unless nothing else is.
    Rule({Kind.MISMATCH, Kind.HANG}, {Kind.QUEUED_MISMATCH}, _stopped_the_device, Fold.NOTHING),
    Rule({Kind.QUEUED_MISMATCH}, {Kind.HANG, Kind.TIMEOUT}, _names_no_culprit, Fold.NOTHING),
    # Where comparing the ranks explains an error that does not explain itself.
    Rule({Kind.MISMATCH}, ANY, _is_how_a_mismatch_ends, Fold.SUMMARY),
    Rule({Kind.BAD_DATA}, ANY, _is_how_bad_values_end, Fold.SUMMARY),
    Rule({Kind.SETTINGS}, ANY, _failed_at_start, Fold.SUMMARY),
    Rule({Kind.KNOWN_ERROR}, SYMPTOM | ENDING, _is_a_message, Fold.NOTHING),
    # Where the records are incomplete.
    Rule(ANY, ANY, _has_less_evidence, Fold.NOTHING),
    Rule({Kind.LOST_PEER}, SYMPTOM | {Kind.HANG}, _rests_on_stale_records, Fold.NOTHING),
    Rule(ANY - LAST_RESORT - {Kind.WRONG_RESULT}, LAST_RESORT, _always, Fold.NOTHING),
    Rule({Kind.CRASH_AT_EXIT}, {Kind.AFTERMATH}, _always, Fold.NOTHING),
)
# Crossed calls are weighed last, and may explain an error although they are only a warning.
WITH_CROSSED_CALLS = (
    Rule({Kind.CROSSED_CALLS}, {Kind.MISMATCH}, _crossed_first, Fold.CAUSE),
    Rule({Kind.CROSSED_CALLS}, {Kind.HANG}, _left_a_call_over, Fold.CAUSE),
    Rule({Kind.MISMATCH, Kind.CROSSED_CALLS}, {Kind.CROSSED_CALLS}, _crossed_before, Fold.NOTHING),
)
BETWEEN_SOURCES = (
    # Symptoms and signals.
    Rule(FAULT, SYMPTOM, _always),
    Rule(SYMPTOM, SYMPTOM, _says_more),
    Rule(FAULT - {Kind.SIGNAL}, {Kind.SIGNAL}, _ended_a_failed_job),
    # What a hang follows from.
    Rule({Kind.HANG}, {Kind.HANG}, _is_surer),
    Rule(MISUSE, {Kind.HANG}, _is_as_sure),
    Rule({Kind.SIGNAL}, {Kind.HANG}, _took_the_awaited),
    Rule(OTHER_FAULT, {Kind.HANG}, _failed_the_awaited),
    # A rank's own failure, as cause and as effect.
    Rule(CATCHABLE, {Kind.MISMATCH}, _raised_and_fell_out_of_step),
    Rule(MISUSE, FAILURE, _did_not_come_first),
    Rule({Kind.HANG}, FAILURE, _raised_while_waiting),
    Rule(OTHER_FAULT - {Kind.CRASH}, {Kind.CRASH, Kind.EXCEPTION}, _is_the_same_failure),
)
