"""A report as the workflow commands that GitHub Actions turns into annotations."""

from commsan.model.finding import Finding
from commsan.model.report import Report
from commsan.model.strings import map_strings
from commsan.render import phrases
from commsan.render.plain import clip, printable
from commsan.render.repository import ROOT, is_own, place_of
from commsan.render.text import render_finding

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
_LONGEST_MESSAGE = 4000  # the runner cuts off the end, where the fix is, at 4,096
_GAPS = 8

_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = {**_IN_MESSAGE, **str.maketrans({":": "%3A", ",": "%2C"})}


def render_github(report: Report) -> str:
    """The report has been through `in_repository`."""
    findings = phrases.by_importance(report)
    lines = [_annotation(finding, report) for finding in findings if not finding.suppressed]
    if gaps := phrases.merged_gaps(report.gaps):
        told = [clip(printable(phrases.gap_phrase(gap)), 400) for gap in gaps[:_GAPS]]
        told += [f"and {len(gaps) - _GAPS:,} more in the JSON report"] * (len(gaps) > _GAPS)
        lines.append(_command("warning", "\n".join(told), title="commsan: gaps in the evidence"))
    return "\n".join([*lines, _without_old_commands(printable(_outcome(report)))])


def _annotation(finding: Finding, report: Report) -> str:
    place, where = place_of(finding, report), {}
    if place and is_own(place):
        where["file"] = printable(place.file.removeprefix(ROOT))
        if place.line > 0:
            where["line"] = str(place.line)
    message = render_finding(map_strings(finding, lambda text: text.removeprefix(ROOT)))
    title = printable(f"commsan: {finding.cause}")
    return _command(_COMMANDS[finding.severity], message, **where, title=title)


def _outcome(report: Report) -> str:
    """A line for the log, which would otherwise be empty where nothing is found."""
    examined = f" (examined {report.scope})" if report.scope else ""
    if report.root_cause:
        return f"commsan: {phrases.count_by_severity(phrases.by_importance(report))}{examined}"
    return f"commsan: {phrases.no_error_headline(report)}{phrases.caveats(report)}{examined}"


def _command(name: str, message: str, **properties: str) -> str:
    pairs = ",".join(f"{key}={value.translate(_IN_PROPERTY)}" for key, value in properties.items())
    text = clip(message.strip(), _LONGEST_MESSAGE).translate(_IN_MESSAGE)
    return _without_old_commands(f"::{name} {pairs}::{text}")


def _without_old_commands(line: str) -> str:
    """The runner also obeys `##[command]`, anywhere in a line, and that has no escape."""
    return line.replace("##[", "## [")
