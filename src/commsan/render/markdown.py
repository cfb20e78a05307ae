"""A report as Markdown, ready to paste into a bug report."""

import re
from collections.abc import Iterable, Sequence

from commsan.model.finding import Finding, Site
from commsan.model.ranks import name_ranks, rank_ranges
from commsan.model.report import Report
from commsan.model.words import capitalised, counted
from commsan.render import phrases
from commsan.render.curves import by_metric, difference_table
from commsan.render.dry_run import coverage_phrase
from commsan.render.plain import clip, printable
from commsan.render.progress import progress_rows, state_phrase

# These keep a report well under GitHub's limit of 65,536 characters for an issue.
_ROWS = 8
_FINDINGS = 10
_SETTINGS = 40

_QUOTED = re.compile(r"`([^`]+)`")
_MARKUP = re.compile(r"[\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]|(?<=\d)[.)](?= )")
# An issue tracker would notify @name, link #88 to an issue, and make a job's address clickable.
_LINKING = re.compile(r"(?<!\S)(\S*(?:@\w|#\d|://|www\.)\S*?)(?=[,.;:]?(?:\s|$))")


def render_markdown(report: Report) -> str:
    findings = phrases.by_importance(report)
    blocks = [f"**Status:** {_prose(state_phrase(report))}"] if report.progress else []
    states = progress_rows(report, _ROWS)
    blocks.append(_bullets((f"{label}: {_prose(t)}" for label, texts in states for t in texts), 24))
    if report.root_cause is None:
        headline = _prose(capitalised(phrases.no_error_headline(report)))
        blocks.append(f"## {headline}{phrases.caveats(report)}")
    for finding in findings[:_FINDINGS]:
        blocks += _finding(finding, finding is report.root_cause)
        if finding is report.root_cause and (action := phrases.action_phrase(report)):
            blocks.append(f"**Action:** {_prose(action)}")
    if len(findings) > _FINDINGS:
        blocks.append(
            f"The JSON report also has {phrases.count_by_severity(findings[_FINDINGS:])}."
        )
    if report.dry_run:
        blocks.append(f"**Covered:** {coverage_phrase(report.dry_run)}.")
        blocks += _labelled("Cut short at", _fenced(_source(report.dry_run.sites, _ROWS)))
        branches = _fenced(_source(report.dry_run.branches, _ROWS))
        blocks += _labelled("Branched on made-up values", branches)
    if report.timing and not report.progress:
        blocks.append(f"**Timing:** {phrases.timing_phrase(report.timing)}.")
    for runs in by_metric(report.curves)[:2]:
        if rows := difference_table(runs):
            blocks += _section(f"Values of {_prose(runs[0].metric)}", _table(rows[0], rows[1:]))
    stages = [(stage.name, stage.status, stage.detail) for stage in report.stages]
    blocks += _section("Stages", _table(("Stage", "Result", "Detail"), stages, 24))
    gaps = map(phrases.gap_phrase, phrases.merged_gaps(report.gaps))
    blocks += _section("Gaps in the evidence", _bullets(map(_prose, gaps)))
    blocks += _section(
        "Versions", _table(("Package", "Version"), list(report.versions.items()), 24)
    )
    blocks += _section("Topology", *_topology(report))
    settings = [f"{name}={value}" for name, value in sorted(report.settings.items())]
    blocks += _section("Settings", _fenced(_capped(settings, _SETTINGS)))
    examined = f", from {_prose(report.scope)}" if report.scope else ""
    blocks.append(f"Written by {_code(f'commsan {report.command}'.strip())}{examined}.")
    blocks.append(_prose(phrases.recorder_phrase(report)))
    return "\n\n".join(block for block in blocks if block)


def _finding(finding: Finding, is_root: bool) -> list[str]:
    rows = _ROWS if is_root else _ROWS // 2
    facts = [f"**{finding.severity}** {_code(finding.cause)}", finding.certainty]
    facts += [name_ranks(finding.ranks)] if finding.ranks else []
    facts += [f"{label}: {_prose(names)}" for label, names in phrases.machines(finding, 6)]
    heading = f"{'##' if is_root else '###'} {_prose(finding.summary)}"
    if finding.suppressed:
        return [heading, " · ".join(facts), f"Suppressed: {_prose(finding.suppressed)}"]
    sides = [
        (
            rank_ranges(side.ranks),
            *(side.action, side.payload, side.size),
            *phrases.location_and_code(side.site),
        )
        for side in phrases.merged_sides(finding)
    ]
    evidence = [
        f"{phrases.location(item)}: {phrases.quotation(item.text, 400)}"
        for item in phrases.other_evidence(finding)
    ]
    references = [
        f"<{url}>" if re.fullmatch(r"https://[\w./#?=%-]+", url) else _prose(url)
        for url in finding.references
    ]
    return [
        heading,
        " · ".join(facts),
        _bullets(map(_prose, finding.context), rows),
        _table(("Ranks", "Call", "Data", "Size", "Where", "Code"), sides, rows, literal=(2, 4, 5)),
        _fenced(_source(phrases.other_sites(finding), rows)),
        *_labelled("Evidence", _fenced(_capped(evidence, rows))),
        *_labelled("Fix", _bullets(map(_prose, finding.fix))),
        *_labelled("Fallout", _bullets(_prose(phrases.fallout_phrase(f)) for f in finding.fallout)),
        *_labelled("See", _bullets(references)),
    ]


def _source(sites: Sequence[Site], limit: int) -> list[str]:
    source = [
        f"{phrases.location(site)} {phrases.site_remark(site)}".rstrip()
        + (f"\0    {site.code.strip()}" if site.code else "")
        for site in sites
    ]
    return [part for site in _capped(source, limit) for part in site.split("\0", 1)]


def _topology(report: Report) -> list[str]:
    hosts = {rank_set.host for rank_set in report.ranks} - {""}
    states: dict[str, set[int]] = {}
    for rank_set in report.ranks:
        states.setdefault(rank_set.role, set()).update(rank_set.ranks)
    size = counted(len(set().union(*states.values())), "rank")
    where = f" on {counted(len(hosts), 'host')}" if hosts else ""
    roles = "; ".join(
        f"{name} {rank_ranges(states[role])}"
        for role, name in phrases.ROLES.items()
        if role in states
    )
    heading = ("Group", "Members", "Backend", "Traffic", "Timeout")
    return [
        f"{size}{where}: {roles}." if states else "",
        _table(heading, phrases.brief_group_rows(report.groups), 12),
    ]


def _section(title: str, *blocks: str) -> list[str]:
    return [f"### {title}", *blocks] if any(blocks) else []


def _labelled(label: str, block: str) -> list[str]:
    return [f"**{label}**", block] if block else []


def _capped(lines: Sequence[str], limit: int) -> list[str]:
    rest = len(lines) - limit
    return [*lines[:limit], *([f"and {rest:,} more in the JSON report"] if rest > 0 else [])]


def _bullets(items: Iterable[str], limit: int = _ROWS) -> str:
    return "\n".join(f"- {item}" for item in _capped(list(items), limit))


def _table(
    heading: Sequence[str],
    rows: Sequence[Sequence[str]],
    limit: int = _ROWS,
    literal: Sequence[int] = (),
) -> str:
    """Return a table without its empty columns. Those in `literal` are set as code."""
    if not rows:
        return ""
    used = [index for index in range(len(heading)) if any(row[index] for row in rows[:limit])]
    cells = [[_prose(heading[index]) for index in used], ["---"] * len(used)]
    cells += [
        [(_code if index in literal else _prose)(clip(row[index], 200)) for index in used]
        for row in rows[:limit]
    ]
    # Markdown splits cells before it parses code spans, so bars inside code need escaping too.
    lines = [" | ".join(re.sub(r"(?<!\\)\|", r"\\|", cell) for cell in row) for row in cells]
    rest = f"\n\nThe JSON report has {len(rows) - limit:,} more." if len(rows) > limit else ""
    return "\n".join(f"| {line} |" for line in lines) + rest


def _fenced(lines: Sequence[str]) -> str:
    body = "\n".join(clip(printable(line), 600) for line in lines)
    fence = _backticks(body, 3)
    return f"{fence}text\n{body}\n{fence}" if lines else ""


def _code(text: str) -> str:
    text = printable(text).strip()
    ticks, pad = _backticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{pad}{text}{pad}{ticks}" if text else ""


def _backticks(text: str, least: int) -> str:
    return "`" * max(least, max(map(len, re.findall("`+", text)), default=0) + 1)


def _prose(text: str) -> str:
    """Escape all markup but our own `quoted code`."""
    text = clip(printable(text).strip(), 1000)
    if "``" in text or text.count("`") % 2:
        return _code(text)
    pieces = []
    for quoted, part in enumerate(_QUOTED.split(text)):
        for linking, piece in enumerate([part] if quoted % 2 else _LINKING.split(part)):
            code = quoted % 2 or linking % 2
            pieces.append(_code(piece) if code else _MARKUP.sub(r"\\\g<0>", piece))
    # Two code spans that touch would read as one with a longer delimiter, and never close.
    joined = "".join(pieces)
    return _code(text) if "``" in joined else joined
