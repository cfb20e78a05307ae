"""A report as SARIF 2.1.0, within what GitHub's code scanning accepts."""

import hashlib
import json
import posixpath
from collections import Counter
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from commsan.knowledge.causes.catalogue import CAUSES
from commsan.model.finding import Evidence, Finding, Site
from commsan.model.ranks import name_ranks, rank_ranges
from commsan.model.report import Report
from commsan.model.suppression import BY_COMMENT
from commsan.render import phrases
from commsan.render.plain import clip, printable
from commsan.render.repository import ROOT, is_own, place_of
from commsan.version import __version__

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_ROWS = 8  # of each part of a message
_GAPS = 100
_LONGEST_LINE = 1000  # GitHub takes 1,024 characters of a rule's description

_Object = dict[str, Any]


def render_sarif(report: Report) -> str:
    """The report has been through `in_repository`."""
    findings = phrases.by_importance(report)
    causes = list(dict.fromkeys(finding.cause for finding in findings))
    seen: Counter[str] = Counter()
    gaps = [phrases.gap_phrase(gap) for gap in phrases.merged_gaps(report.gaps)]
    gaps[_GAPS:] = [f"and {len(gaps) - _GAPS:,} more in the JSON report"] * (len(gaps) > _GAPS)
    driver = {"name": "commsan", "version": __version__, "rules": list(map(_rule, causes))}
    notifications = [{"level": "warning", "message": _message(gap)} for gap in gaps]
    invocation = {
        "executionSuccessful": not report.is_incomplete,
        "toolExecutionNotifications": notifications,
    }
    run = {
        "tool": {"driver": driver},
        "invocations": [invocation],
        "results": [_result(f, causes.index(f.cause), place_of(f, report), seen) for f in findings],
        "properties": {"command": report.command, "scope": printable(report.scope)},
    }
    log = {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2, ensure_ascii=False)


def _rule(identifier: str) -> _Object:
    cause = CAUSES.get(identifier)
    if cause is None:  # a site's own, or a later release's
        name = printable(identifier)
        texts = dict.fromkeys(("shortDescription", "fullDescription", "help"), _message(name))
        return {"id": name, **texts}
    steps = ["To confirm:", *_bullets(cause.confirm), "", "To fix:", *_bullets(cause.fix)]
    return {
        "id": identifier,
        "shortDescription": _message(cause.title),
        "fullDescription": _message(cause.meaning),
        "help": _message(cause.meaning, "", *steps),
        "properties": {"tags": [identifier.partition(".")[0]]},
    }


def _result(
    finding: Finding, rule: int, place: Site | Evidence | None, seen: Counter[str]
) -> _Object:
    others = _other_lines(finding)
    lines = [f"{finding.summary} ({finding.certainty})", *finding.context[:_ROWS]]
    lines += [f"{label}: {names}" for label, names in phrases.machines(finding, 6)]
    # GitHub shows a related location only where the message links to it.
    links = [
        f"{_link(source, number)} {_plain(remark)}".rstrip()
        for number, (source, remark) in enumerate(others, 1)
    ]
    closing = [f"Fix: {fix}" for fix in finding.fix[:_ROWS]]
    closing += [f"Fallout: {phrases.fallout_phrase(each)}" for each in finding.fallout[:_ROWS]]
    closing += [f"See {reference}" for reference in finding.references[:_ROWS]]
    closing += [f"Suppressed: {finding.suppressed}"] if finding.suppressed else []
    result: _Object = {
        "ruleId": printable(finding.cause),
        "ruleIndex": rule,
        "level": finding.severity,
        "message": {"text": "\n".join([*map(_plain, lines), *links, *map(_plain, closing)])},
        "locations": [_location(place)],
        "relatedLocations": [
            {"id": number, **_location(source), "message": _message(remark or "here")}
            for number, (source, remark) in enumerate(others, 1)
            if source
        ],
        "partialFingerprints": _fingerprints(finding, place, seen),
        "properties": {"certainty": finding.certainty, "ranks": rank_ranges(finding.ranks)},
    }
    if finding.suppressed:
        kind = "inSource" if finding.suppressed.startswith(BY_COMMENT) else "external"
        result["suppressions"] = [{"kind": kind, "justification": printable(finding.suppressed)}]
    return result


def _other_lines(finding: Finding) -> list[tuple[Site | Evidence | None, str]]:
    """Return what each side did, the remaining sites and the evidence, each with its line."""
    rows: list[tuple[Site | Evidence | None, str]] = []
    for side in phrases.merged_sides(finding)[:_ROWS]:
        ranks = name_ranks(side.ranks) if side.ranks else ""
        rows += [(site, f"{ranks} passed {site.code.strip()}") for site in side.path[:_ROWS]]
        rows.append((side.site, " ".join(filter(None, (ranks, side.action, side.payload)))))
    rows += [(site, phrases.site_remark(site)) for site in phrases.other_sites(finding)[:_ROWS]]
    evidence = phrases.other_evidence(finding)[:_ROWS]
    rows += [(item, phrases.quotation(item.text, 400)) for item in evidence]
    return [(source if source and source.file else None, remark) for source, remark in rows]


def _location(source: Site | Evidence | None) -> _Object:
    """GitHub refuses the whole file if one result has no line, so the root stands in for none."""
    file = source.file if source else ROOT + "."
    uri = quote(file.removeprefix(ROOT), errors="backslashreplace")
    if file.startswith(ROOT):
        artifact = {"uri": uri, "uriBaseId": "%SRCROOT%"}
    else:
        artifact = {"uri": f"file://{uri}" if uri.startswith("/") else uri}
    region = {"startLine": max(source.line if source else 0, 1)}
    return {"physicalLocation": {"artifactLocation": artifact, "region": region}}


def _fingerprints(finding: Finding, place: Site | Evidence | None, seen: Counter[str]) -> _Object:
    """Leave out what changes between runs and commits: ranks, sizes, line numbers and folders."""
    parts = [finding.cause]
    if isinstance(place, Site):
        file = place.file if is_own(place) else posixpath.basename(place.file)
        parts += [file, place.function, "".join(place.code.split())]
    digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
    seen[digest] += 1
    value = f"{digest}:{seen[digest]}"
    # GitHub's upload action hashes a line that it can read, and warns if it finds another value.
    is_readable = place and is_own(place)
    return {"commsan/v1": value} | ({} if is_readable else {"primaryLocationLineHash": value})


def _link(source: Site | Evidence | None, number: int) -> str:
    if source is None:
        return "-"
    name = _plain(phrases.location(source).removeprefix(ROOT))
    for special in "\\[]":
        name = name.replace(special, f"\\{special}")
    return f"- [{name}]({number})"


def _bullets(items: Iterable[str]) -> list[str]:
    return [f"- {item}" for item in items]


def _message(*lines: str) -> _Object:
    return {"text": "\n".join(map(_plain, lines))}


def _plain(text: str) -> str:
    """In a message, `{0}` is a placeholder and `[text](target)` is a link."""
    text = clip(printable(text), _LONGEST_LINE)
    return text.replace("{", "{{").replace("}", "}}").replace("](", "] (")
