"""What the logs show of one attempt: its root cause, if it failed, and its warnings."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from commsan.analysis.findings import at_most_likely, at_most_warning
from commsan.analysis.logs.calls import match_calls
from commsan.analysis.logs.candidates import independent_events, root_event
from commsan.analysis.logs.circumstances import with_circumstances
from commsan.analysis.logs.dump_signal import stray_signal
from commsan.analysis.logs.harmless_endings import weighed_by_ending
from commsan.analysis.logs.losses import with_non_finite_loss
from commsan.analysis.logs.outcome import is_last_resort
from commsan.analysis.logs.setups import MUST_AGREE, differences, values
from commsan.analysis.logs.unrecovered import Unrecovered, is_generic, unrecovered_events
from commsan.analysis.logs.watchdog import explain_timeouts
from commsan.analysis.logs.wording import alike, describe, fallout
from commsan.analysis.verdict.causality import explains, may_explain
from commsan.analysis.verdict.observation import Facts, Kind, Observation, first_error, observe
from commsan.knowledge.signatures.classifier import traits_of
from commsan.model.finding import Finding
from commsan.model.log_signature import TIMEOUT, Signature
from commsan.model.logs import LogEvent, LoggedAttempt

_MAX_WARNINGS = 5
_FIRST_CALLS = 10  # a job that fails within so many collectives has hardly started


def explain_attempt(attempt: LoggedAttempt, known_versions: Mapping[str, str]) -> list[Observation]:
    if not (stray := stray_signal(attempt)):
        return _explain(attempt, known_versions)
    rest, finding = stray
    found, signal = _explain(rest, known_versions), observe(finding)
    root = first_error(found)
    if root and not (signal.is_error and explains(signal, root)):
        return found  # a rank that fails for any reason sends the signal as it exits
    return [signal, *(each for each in found if each is not root)]


def _explain(attempt: LoggedAttempt, known_versions: Mapping[str, str]) -> list[Observation]:
    events = unrecovered_events(attempt)
    versions = {**known_versions, **values(attempt, "version")}
    line = root_event(events)
    same = alike(line, events.errors + events.stalls) if line else []
    shown = set(map(id, same))
    others = [event for event in events.errors if id(event) not in shown]
    separate = [alike(each, others) for each in independent_events(events, same)]
    shown.update(id(event) for each in separate for event in each)
    others = [event for event in others if id(event) not in shown]
    facts = _facts(line) if line else Facts()
    root = observe(describe(same, others, versions, attempt), facts=facts) if line else None
    if root and separate:
        root = replace(root, finding=at_most_likely(root.finding))  # either may have come first

    # Comparing the ranks' calls, their timeouts or their settings may explain that line.
    matched = match_calls(attempt) if root is None or may_explain(Kind.MISMATCH, root) else []
    differing = differences(attempt)
    if matched and matched[0].severity == "error":
        root = observe(_with_events(matched.pop(0), same, others), facts=facts)
    elif root and root.finding.cause == TIMEOUT:
        root = observe(explain_timeouts(attempt, events.errors, root.finding), facts=facts)
    fatal = next((name for name in differing if name in MUST_AGREE), None)
    if root and fatal and may_explain(Kind.SETTINGS, root):
        root = observe(_with_events(replace(differing.pop(fatal), severity="error"), same, others))

    if root:
        finding = weighed_by_ending(attempt, root.finding, line, events.errors)
        root = observe(with_circumstances(finding, same, others, attempt), facts=root.facts)
    second = [
        observe(at_most_likely(describe(each, (), versions)), facts=_facts(each[0]))
        for each in separate
    ]
    warnings = [*differing.values(), *_warnings(attempt, events, line, versions)]
    errors = with_non_finite_loss(attempt, [root, *second] if root else [])
    return [*errors, *map(observe, [*matched, *warnings[:_MAX_WARNINGS]])]


def _facts(line: LogEvent) -> Facts:
    # An exception is judged without its line's prefix, where a pod may be called "nccl-test".
    parts = [line.fields.get(name, "") for name in ("type", "message", "signal")]
    traits = traits_of(" ".join(parts if is_generic(line) else [*parts, line.text]))
    sequence_number = int(line.fields.get("seq", "0")[:9])
    return Facts(
        is_message=True,
        from_communication="communication" in traits,
        by_scheduler="scheduler" in traits,
        at_start=sequence_number < _FIRST_CALLS and not line.signature.aftermath,
    )


def _with_events(finding: Finding, same: list[LogEvent], others: list[LogEvent]) -> Finding:
    """Fold the log's errors under a cause that was found by comparing ranks."""
    confirming = [e for e in same[:1] if e.signature.cause.startswith(("collective.", "p2p."))]
    return replace(
        finding,
        evidence=(*finding.evidence, *(event.evidence() for event in confirming)),
        fallout=fallout(others if confirming else same + others, set()),
    )


def _may_have_ended_it(event: LogEvent) -> bool:
    """Steps that follow may have been in a buffer, or be another process's."""
    is_printed = bool(event.chain) and event.disposition != "handled"
    return is_printed and (not event.steps_after or is_last_resort(event))


def _warnings(
    attempt: LoggedAttempt,
    unrecovered: Unrecovered,
    root: LogEvent | None,
    versions: dict[str, str],
) -> list[Finding]:
    """Return the catalogue's warnings, and faults that the job caught and got past."""
    errors = set(map(id, unrecovered.errors))
    kinds: dict[Signature, list[LogEvent]] = defaultdict(list)
    for event in attempt.events:
        signature = event.signature
        if id(event) in errors or (root and root.signature.cause == signature.cause):
            continue
        survived = signature.role in ("cause", "link") and (
            not is_generic(event) or (root is None and _may_have_ended_it(event))
        )
        unknown = signature.role == "suspect" and signature.broad and root is None
        if signature.role == "warning" or survived or unknown:
            kinds[signature].append(event)
    findings: dict[tuple[str, object], Finding] = {}
    for signature, events in kinds.items():
        finding = at_most_warning(describe(events, (), versions))
        if signature.role != "warning":
            finding = replace(finding, certainty="possible", context=("the job went on after it",))
        findings.setdefault((signature.cause, signature.role == "warning" and signature), finding)
    return list(findings.values())
