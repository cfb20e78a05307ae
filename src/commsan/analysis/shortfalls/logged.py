"""The same review for a failure that only the job's output shows, as before any rank began."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from commsan.analysis.dry_run.coverage import with_cuts
from commsan.analysis.findings import at_most_likely, with_note
from commsan.analysis.shortfalls.endings import excuse_for_exception
from commsan.analysis.shortfalls.review import SIMULATED, is_in_own_code
from commsan.analysis.shortfalls.spread import Spread
from commsan.analysis.verdict.observation import Kind, kind_of
from commsan.analysis.verdict.rules import OWN_FAILURE
from commsan.model import origins
from commsan.model.finding import Finding
from commsan.model.frames import is_in_simulation
from commsan.model.logs import JobLogs, LogEvent
from commsan.model.python_source import no_python
from commsan.model.recording import RecordedException
from commsan.model.report import Report


def review_logged(report: Report, recorded: Collection[Finding], output: JobLogs) -> Report:
    """`report` is that of all sources. The `recorded` findings have been reviewed already."""
    events = [event for attempt in output.attempts for event in attempt.events]
    reviewed = {each.summary for each in recorded if kind_of(each) is not Kind.SILENT_EXIT}
    raised = {r for each in recorded if kind_of(each) in OWN_FAILURE for r in each.ranks}
    kept, cuts = [], []
    for finding in report.findings:
        is_new = finding.severity == "error" and finding.summary not in reviewed
        chain = _chain_of(finding, events) if is_new and raised.isdisjoint(finding.ranks) else []
        if not chain:
            kept.append(finding)
            continue
        first, *rest = map(_as_exception, chain)
        if excuse := excuse_for_exception(replace(first, earlier=(*rest,)), Spread((), no_python)):
            cuts.append(excuse.cut(finding.ranks))
        elif first.origin or not first.frames or is_in_own_code(first.frames):
            kept.append(finding)
        else:
            kept.append(at_most_likely(with_note(finding, SIMULATED)))
    return with_cuts(replace(report, findings=tuple(kept)), cuts)


def _chain_of(finding: Finding, events: Sequence[LogEvent]) -> list[LogEvent]:
    """Return the event behind a finding, and then the others of its traceback."""
    if kind_of(finding) is Kind.SILENT_EXIT:  # it may have printed the exception, and gone on
        roots = [event for event in reversed(events) if event.frames][:1]
    else:
        lines = [(each.file, each.line) for each in finding.evidence[:1]]
        roots = [event for event in events if (event.file, event.line) in lines][:1]
    chains = {(root.file, root.chain) for root in roots if root.chain}
    return [*roots, *(e for e in events if (e.file, e.chain) in chains and e not in roots)]


def _as_exception(event: LogEvent) -> RecordedException:
    name, message = event.fields.get("type", ""), event.fields.get("message", "")
    return RecordedException(
        type=name.rpartition(".")[2],
        message=message if name else event.text,
        frames=event.frames,
        from_peers=False,
        origin=_origin(event, name),
    )


def _origin(event: LogEvent, name: str) -> str:
    """A traceback shows less than the process knew, but it has the line that raised."""
    if not event.frames or not is_in_simulation(event.frames[0].file):
        return ""
    code = event.frames[0].code
    if "as_on_gpu(" in code:
        return origins.AS_ON_GPU
    is_passed_on = "*" in code or name in (*origins.TORCHS_ERRORS, "SyntaxError")
    return "" if is_passed_on and not code.startswith("raise ") else origins.FAILED
