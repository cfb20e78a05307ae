"""The findings of one attempt: its root cause, if it failed, and its warnings."""

from collections import defaultdict

from msgspec.structs import replace

from commsan.analysis.logs.calls import match_calls
from commsan.analysis.logs.dump_signal import stray_signal
from commsan.analysis.logs.root import ENDINGS, TIMEOUT, find_root
from commsan.analysis.logs.setups import MUST_AGREE, differences, values
from commsan.analysis.logs.unrecovered import Standing, is_generic, sort_out
from commsan.analysis.logs.watchdog import explain_timeouts
from commsan.analysis.logs.wording import alike, describe, fallout
from commsan.model.finding import Finding
from commsan.model.log_signature import SYMPTOMS, Signature
from commsan.model.logs import LogEvent, LoggedAttempt

# Calls that disagree can end in any of these.
_FROM_MISMATCH = ("collective.", "p2p.", "network.rdma", "device.kernel-fault", *SYMPTOMS, *ENDINGS)
_MAX_WARNINGS = 5


def explain_attempt(attempt: LoggedAttempt) -> list[Finding]:
    if not (stray := stray_signal(attempt)):
        return _explain(attempt)
    rest, signal = stray
    findings = _explain(rest)
    root = next((finding for finding in findings if finding.severity == "error"), None)
    if root and (signal.severity != "error" or root.cause not in (*SYMPTOMS, *ENDINGS)):
        return findings  # a rank that fails for any reason sends the signal as it exits
    return [signal, *(finding for finding in findings if finding is not root)]


def _explain(attempt: LoggedAttempt) -> list[Finding]:
    standing = sort_out(attempt)
    versions = values(attempt, "version")
    root = find_root(standing)
    same = alike(root, standing.live + standing.stalls) if root else []
    shown = set(map(id, same))
    others = [event for event in standing.live if id(event) not in shown]
    finding = describe(same, others, versions) if root else None

    matched = []
    if finding is None or finding.cause.startswith(_FROM_MISMATCH):
        matched = match_calls(attempt)
    differing = differences(attempt)
    if matched and matched[0].severity == "error":
        finding = _with_events(matched.pop(0), same, others)
    elif finding and finding.cause == TIMEOUT:
        finding = explain_timeouts(attempt, standing.live, finding)
    if root and finding and _could_be_settings(finding, root):
        for name, difference in differing:
            if name in MUST_AGREE:
                differing.remove((name, difference))
                finding = _with_events(replace(difference, severity="error"), same, others)
                break
    if finding and _restarted_and_went_on(standing):
        note = "torchrun restarted the workers, and the job went on"
        finding = replace(finding, severity="warning", context=(*finding.context, note))
    elif root and finding:
        finding = _weigh_if_caught(finding, root, standing.live)
    warnings = [*(each for _, each in differing), *_warnings(attempt, standing, root, versions)]
    return [*([finding] if finding else []), *matched, *warnings[:_MAX_WARNINGS]]


def _with_events(finding: Finding, same: list[LogEvent], others: list[LogEvent]) -> Finding:
    """Fold the log's errors under a cause that was found by comparing ranks."""
    confirming = [e for e in same[:1] if e.signature.cause.startswith(("collective.", "p2p."))]
    return replace(
        finding,
        evidence=(*finding.evidence, *(event.evidence() for event in confirming)),
        fallout=fallout(others if confirming else same + others, set()),
    )


def _could_be_settings(finding: Finding, root: LogEvent) -> bool:
    """Differences that a job has trained with for a while are not what stopped it."""
    at_start = int(root.fields.get("seq", "0")[:9]) < 10
    vague = finding.cause in (*SYMPTOMS, "config.mismatch", "p2p.size-mismatch")
    return vague and at_start and not root.signature.aftermath


def _restarted_and_went_on(standing: Standing) -> bool:
    last = {event.file: event for event in standing.live}.values()
    return bool(last) and all(
        event.fields.get("first") == "agent" and (event.steps_after >= 3 or event.finished_after)
        for event in last
    )


def _weigh_if_caught(finding: Finding, root: LogEvent, live: list[LogEvent]) -> Finding:
    """Tracebacks that the program printed itself do not show that it then failed."""
    if not live or not all(event.disposition == "caught" and event.chain for event in live):
        return finding
    if all(event.ended_before for event in live):
        note = "the program caught this after training had ended"
        return replace(finding, severity="warning", context=(*finding.context, note))
    if is_generic(root):
        note = "the program caught this, and the log does not show that the job then failed"
        return replace(finding, certainty="possible", context=(*finding.context, note))
    return finding


def _warnings(
    attempt: LoggedAttempt, standing: Standing, root: LogEvent | None, versions: dict[str, str]
) -> list[Finding]:
    """Return the catalogue's warnings, and faults that the job caught and got past."""
    live = set(map(id, standing.live))
    kinds: dict[Signature, list[LogEvent]] = defaultdict(list)
    for event in attempt.events:
        signature = event.signature
        if id(event) in live or (root and root.signature.cause == signature.cause):
            continue
        survived = signature.role in ("cause", "link") and not is_generic(event)
        unknown = signature.role == "suspect" and signature.broad and root is None
        if signature.role == "warning" or survived or unknown:
            kinds[signature].append(event)
    findings: dict[tuple[str, object], Finding] = {}
    for signature, events in kinds.items():
        finding = describe(events, (), versions, "warning")
        if signature.role != "warning":
            finding = replace(finding, certainty="possible", context=("the job went on after it",))
        findings.setdefault((signature.cause, signature.role == "warning" and signature), finding)
    return list(findings.values())
