"""Which of two findings from different evidence led to the other."""

import re

from commsan.model.finding import Finding
from commsan.model.log_signature import SYMPTOMS

HANGS = frozenset({"collective.missing-rank", "p2p.unmatched", "deadlock.cycle", "device.stalled"})
_OUT_OF_STEP = frozenset({"collective.op-mismatch", "group.creation-mismatch"})
_SURVIVABLE = frozenset({"process.exception", "process.device-oom", "device.kernel-fault"})
_SIDE_EFFECTS = _SURVIVABLE | {"process.crash", "data.corrupted", "data.non-finite"}
_COMMUNICATION = re.compile(
    r"gloo|nccl|c10d|Dist(Backend|Network|Store)Error|EnforceNotMet|unpickl|EOFError|1EB"
    r"|Connection (reset|closed)|timed out|SIGABRT",
    re.IGNORECASE,
)
_FROM_OUTSIDE = re.compile(r"time limit|preempt|evict|node fail", re.IGNORECASE)


def is_symptom(finding: Finding) -> bool:
    return finding.cause in SYMPTOMS


def same_fault(one: Finding, other: Finding) -> bool:
    """Return whether two sources describe one fault."""
    related = not one.ranks or not other.ranks or _share_ranks(one, other)
    if one.cause == other.cause:
        if one.severity == other.severity == "error":
            return related
        return one.summary == other.summary
    # A log sees only bytes where a recording sees the dtype, and so on.
    family = one.cause.partition(".")[0]
    both = _is_misuse(one) and _is_misuse(other) and one.severity == other.severity == "error"
    return both and related and family != "async" and other.cause.startswith(family)


def leads_to(cause: Finding, effect: Finding, *, trusted: bool) -> bool:
    """Return whether `effect` follows from `cause`. `trusted`: `cause` has the better source."""
    if is_symptom(effect):
        return not is_symptom(cause) or _symptom_leads(cause, effect, trusted)
    if is_symptom(cause):
        return False
    if effect.cause == "process.terminated" and cause.cause != "process.terminated":
        return not _ends_hang(effect, cause)
    if effect.cause in HANGS:
        return _explains_hang(cause, effect, trusted)
    if _is_misuse(effect):
        return _threw_out_of_step(cause, effect)
    if _is_misuse(cause):
        return effect.cause in _SIDE_EFFECTS and not _threw_out_of_step(effect, cause)
    if cause.cause in HANGS:
        return effect.cause in _SIDE_EFFECTS and _is_communication_error(effect, cause)
    # A process that has failed for a known reason also crashes, or raises.
    vague = effect.cause in ("process.crash", "process.exception")
    sharper = cause.cause not in ("process.crash", "process.terminated", effect.cause)
    return (
        vague and sharper and (not effect.ranks or not cause.ranks or _share_ranks(cause, effect))
    )


def _symptom_leads(cause: Finding, effect: Finding, trusted: bool) -> bool:
    """Of two symptoms, a rank's own unexplained failure says more than a wait."""
    own = [each.cause == "error.unexplained" and bool(each.ranks) for each in (cause, effect)]
    return own[0] if own[0] != own[1] else trusted


def _explains_hang(cause: Finding, hang: Finding, trusted: bool) -> bool:
    if cause.cause in HANGS:
        return _strength(cause, trusted) > _strength(hang, not trusted)
    if _is_misuse(cause):
        return cause.certainty != "possible" or hang.certainty == "possible"
    if cause.cause == "process.terminated":
        return _ends_hang(cause, hang)
    if cause.cause in _SIDE_EFFECTS and _is_communication_error(cause, hang):
        return False
    return not cause.ranks or not hang.ranks or _share_ranks(cause, hang)


def _strength(hang: Finding, trusted: bool) -> tuple[bool, bool, bool]:
    return hang.certainty == "proven", hang.certainty != "possible", trusted


def _ends_hang(signal: Finding, other: Finding) -> bool:
    """Return whether a signal took only the ranks that a hang waits for, and so caused it."""
    if other.cause not in HANGS or other.cause == "deadlock.cycle":
        return False
    if signal.ranks:
        return set(signal.ranks) <= set(other.ranks) and bool(_FROM_OUTSIDE.search(signal.summary))
    return other.certainty == "possible" and bool(_FROM_OUTSIDE.search(signal.summary))


def _threw_out_of_step(failure: Finding, mismatch: Finding) -> bool:
    """Return whether a rank raised, and then made another call from its clean-up code."""
    return (
        failure.cause in _SURVIVABLE
        and mismatch.cause in _OUT_OF_STEP
        and _share_ranks(failure, mismatch)
        and not _is_communication_error(failure, mismatch)
    )


def _is_communication_error(failure: Finding, other: Finding) -> bool:
    """Return whether a failure came out of the very communication that `other` is about."""
    if other.cause in HANGS and _share_ranks(failure, other):
        return False
    calls = {(site.file, site.line) for site in other.sites}
    at_call = any((site.file, site.line) in calls for site in failure.sites[:1])
    return bool(_COMMUNICATION.search(failure.summary)) or (at_call and other.cause not in HANGS)


def _is_misuse(finding: Finding) -> bool:
    family, _, fault = finding.cause.partition(".")
    return family == "async" or (family != "device" and fault.endswith("-mismatch"))


def _share_ranks(one: Finding, other: Finding) -> bool:
    return not set(one.ranks).isdisjoint(other.ranks)
