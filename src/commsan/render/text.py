"""A report as one screen of text that reads like a compiler error."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from commsan.model.finding import Evidence, Finding, Side, Site
from commsan.model.progress import Progress
from commsan.model.ranks import name_ranks
from commsan.model.report import Report, Stage
from commsan.model.words import counted
from commsan.render import phrases
from commsan.render.curves import by_metric, difference_table
from commsan.render.dry_run import BRANCHES_HEADING, coverage_phrase
from commsan.render.plain import clip, printable
from commsan.render.progress import progress_rows, state_phrase
from commsan.render.terminal import GUTTER, NO_LABEL, Span, TerminalPage, aligned

T = TypeVar("T")

SCREEN_LINES = 44
# The cells of a side are its ranks, call, data, size, location and code.
_SIDE_STYLES = ("strong", "", "strong", "", "location", "")
_LOCATION, _CODE, _ALL_CELLS = 4, 5, 6
_LEAST_CODE = 30  # characters of a line on a side's path
_PHASE_STYLES = {"running": "good", "finished": "good", "stalled": "warning", "failed": "error"}
_STAGE_STYLES = {"passed": "good", "failed": "error", "skipped": "warning"}


class Limits(NamedTuple):
    """How much of each part of a report is shown."""

    rows: int  # sides, sites, evidence, fallout, gaps, groups
    quote: int  # lines of each quotation
    fixes: int
    other_findings: int  # besides the root cause
    other_rows: int  # at 0, only their headline and location are shown


# Tried in turn until the report fits the screen.
_SCREEN_LIMITS = (
    Limits(rows=6, quote=3, fixes=6, other_findings=8, other_rows=4),
    Limits(rows=4, quote=3, fixes=5, other_findings=5, other_rows=1),
    Limits(rows=4, quote=2, fixes=4, other_findings=4, other_rows=0),
    Limits(rows=3, quote=2, fixes=4, other_findings=3, other_rows=0),
    Limits(rows=2, quote=2, fixes=3, other_findings=2, other_rows=0),
    Limits(rows=1, quote=1, fixes=2, other_findings=1, other_rows=0),
)
# `check` may exceed one screen: the user fixes each finding, and their number is small.
_CHECK_LIMITS = Limits(rows=4, quote=2, fixes=4, other_findings=50, other_rows=4)


def render_text(report: Report, colour: bool = False, width: int | None = None) -> str:
    """`width` is the terminal's. Without one, each headline stays on one line, for grep."""
    for limits in (_CHECK_LIMITS,) if report.command == "check" else _SCREEN_LIMITS:
        writer = _ReportWriter(colour, width, limits)
        writer.report(report)
        if len(writer.page.lines) <= SCREEN_LINES:
            break
    # The line never takes room from a finding, and a status has its own.
    if report.timing and not report.progress:
        timed = _ReportWriter(colour, width, limits)
        timed.report(report, phrases.timing_phrase(report.timing))
        writer = timed if len(timed.page.lines) <= SCREEN_LINES else writer
    return str(writer.page)


def render_finding(finding: Finding, colour: bool = False, width: int | None = None) -> str:
    writer = _ReportWriter(colour, width, _SCREEN_LIMITS[1])
    writer.finding(finding, is_root=True)
    writer.omissions()
    return str(writer.page)


def _branch_phrase(site: Site) -> str:
    return f"{phrases.location(site)}  {site.code}" + (f"  ({site.label})" if site.label else "")


def _side_cells(side: Side) -> tuple[str, ...]:
    location, code = phrases.location_and_code(side.site)
    call = (clip(cell, 60) for cell in (side.action, side.payload, side.size))
    return name_ranks(side.ranks) if side.ranks else "", *call, location, clip(code, 200)


class _PathLine(NamedTuple):
    """One line that a side went through. The first has the ranks, and the last has the call."""

    ranks: str = ""
    location: str = ""
    code: str = ""
    call: str = ""


def _path_lines(side: Side) -> list[_PathLine]:
    sites = {phrases.location(site): site for site in (*side.path, side.site) if site}
    rows = [
        _PathLine(location=clip(name.rpartition("/")[2], 40), code=printable(site.code))
        for name, site in sites.items()
    ]
    rows += [] if side.site else [_PathLine()]
    rows[0] = rows[0]._replace(ranks=phrases.few_ranks(side.ranks) if side.ranks else "")
    rows[-1] = rows[-1]._replace(call=clip(f"{side.action} {side.payload}".strip(), 40))
    return rows


def _beside_paths(finding: Finding, on_paths: set[str]) -> list[Site]:
    """The table names files without their folders, so the first site is given again in full."""
    labelled = (site for site in phrases.other_sites(finding) if site.label)
    sites = dict.fromkeys([*finding.sites[:1], *labelled])
    return [
        replace(site, rank=None, code="", label="") if phrases.location(site) in on_paths else site
        for site in sites
        if site is finding.sites[0] or phrases.location(site) not in on_paths
    ]


class _ReportWriter:
    """Writes a report within `limits`, and counts what it had to leave out."""

    def __init__(self, colour: bool, width: int | None, limits: Limits) -> None:
        self.page = TerminalPage(colour, width)
        self.limits = limits
        self.omitted: Counter[str] = Counter()

    def report(self, report: Report, timing: str = "") -> None:
        findings = phrases.by_importance(report)
        if report.progress:
            self._progress(report, report.progress)
            if not report.progress.run and not findings:
                return  # nothing has been examined
        if report.root_cause is None:
            self._no_error(report)
        else:
            self.finding(findings.pop(0), is_root=True)
            if (action := phrases.action_phrase(report)) and report.command != "check":
                self.page.item(("action", "strong"), (action, ""))
        self._curves(report)
        for finding in self._take(findings, self.limits.other_findings, "finding"):
            self.page.blank()
            self.finding(finding, is_root=False)
        self.page.blank()
        self._stages(report.stages)
        self.page.blank()
        if timing:
            self.page.item(("timing", "strong"), (timing, ""))
        is_of_backends = any(f.cause.startswith("backend.") for f in report.findings)
        if report.command in ("run", "dry-run") or is_of_backends:
            rows = phrases.brief_group_rows(report.groups)
            self._table("groups", self._take(rows, 2 * self.limits.rows, "group"))
        told = report.dry_run.gap if report.dry_run and report.is_incomplete else None
        gaps = phrases.merged_gaps(gap for gap in report.gaps if gap != told)
        gaps = list(self._take(gaps, self.limits.rows, "gap"))
        self._list(("gaps", "warning"), [phrases.gap_phrase(gap) for gap in gaps])
        if report.dry_run and report.dry_run.branches:
            lines = self._take(report.dry_run.branches, self.limits.rows, "branch site")
            self._list(("made up", "warning"), [BRANCHES_HEADING, *map(_branch_phrase, lines)], 2)
        if report.dry_run and (report.root_cause or report.is_incomplete):
            self.page.item(("covered", "faint"), (coverage_phrase(report.dry_run), "faint"))
        elif report.root_cause and report.scope:
            self.page.item(("examined", "faint"), (report.scope, "faint"))
        self.omissions()

    def finding(self, finding: Finding, is_root: bool) -> None:
        page, rows = self.page, self.limits.rows if is_root else self.limits.other_rows
        self._headline(finding)
        if finding.suppressed or not rows:
            for site in finding.sites[:1]:
                page.item(("at", "strong"), (phrases.location(site), "location"))
            if finding.suppressed:
                page.item(("reason", "strong"), (self._clipped(finding.suppressed), ""))
            return
        for line in self._take(finding.context, rows + 1, "detail"):
            page.wrap((self._clipped(line), ""), first=[("  ", "")], rest=[("    ", "")])
        if is_root:
            page.blank()
        sides = self._take(phrases.merged_sides(finding), max(rows, 2), "side")
        sites = phrases.other_sites(finding)
        if on_paths := {phrases.location(site) for side in sides for site in side.path}:
            self._paths(sides)
            sites = _beside_paths(finding, on_paths)
        else:
            self._sides(sides)
        if is_root:
            page.blank()
        self._sites(self._take(sites, max(rows, 2), "source line"))
        self._evidence(self._take(phrases.other_evidence(finding), rows, "quotation"))
        for label, names in phrases.machines(finding, 6):
            page.item((label, "strong"), (names, ""))
        if is_root:
            page.blank()
        fixes = self._take(finding.fix, self.limits.fixes if is_root else rows, "suggestion")
        self._list(("fix", "good"), fixes, lines=6)
        for index, reference in enumerate(finding.references[: min(rows, 2)]):
            page.item(NO_LABEL if index else ("see", "strong"), (reference, "location"))
        fallout = self._take(finding.fallout, rows, "consequence")
        self._list(("fallout", "strong"), [phrases.fallout_phrase(item) for item in fallout])

    def omissions(self) -> None:
        if self.omitted:
            counts = ", ".join(counted(number, noun) for noun, number in self.omitted.items())
            self.page.item(("more", "faint"), (f"only in the JSON report: {counts}", "faint"))

    def _take(self, items: Sequence[T], limit: int, noun: str) -> Sequence[T]:
        if len(items) > limit:
            self.omitted[noun] += len(items) - limit
        return items[:limit]

    def _clipped(self, text: str, lines: int = 3) -> str:
        return clip(text, self._characters(lines))

    def _characters(self, lines: int) -> int:
        return lines * (max(self.page.width, 80) - GUTTER - 8)

    def _progress(self, report: Report, progress: Progress) -> None:
        self._title((state_phrase(report), _PHASE_STYLES.get(progress.phase, "strong")))
        for label, texts in progress_rows(report, self.limits.rows):
            self._list((label, "strong"), texts, lines=2)
        self.page.blank()

    def _no_error(self, report: Report) -> None:
        headline = self._clipped(phrases.no_error_headline(report), 4)
        spans = [(headline, "warning" if report.is_incomplete else "good")]
        spans.append((phrases.caveats(report), "strong"))
        spans += (
            [(f" (examined {report.scope})", "")] if report.scope and not report.dry_run else []
        )
        self._title(*spans)
        if report.dry_run and (gap := report.dry_run.gap):
            self.page.blank()
            self._sites(report.dry_run.sites)
            self._list(("fix", "good"), [gap.remedy] if gap.remedy else [], lines=6)

    def _headline(self, finding: Finding) -> None:
        self._title(
            (f"{finding.severity}[{finding.cause}]", finding.severity),
            (f": {self._clipped(finding.summary, 4)}", "strong"),
            (" (suppressed)" if finding.suppressed else f" ({finding.certainty})", ""),
        )

    def _title(self, *spans: Span) -> None:
        if self.page.is_terminal:
            self.page.wrap(*spans, rest=[("    ", "")])
        else:
            self.page.line(*spans)

    def _sides(self, sides: Sequence[Side]) -> None:
        rows = aligned([_side_cells(side) for side in sides])
        # If a row is too wide, its code moves to the next line, and then its location does too.
        same_location = len({tuple(row[_LOCATION:]) for row in rows}) == 1
        if self._fits(rows, _ALL_CELLS):
            inline = _ALL_CELLS
        else:
            inline = _CODE if self._fits(rows, _CODE) and not same_location else _LOCATION
        for row in rows:
            spans = list(zip(row, _SIDE_STYLES, strict=True))
            self.page.line(("  ", ""), *spans[:inline])
            if inline == _ALL_CELLS or (same_location and row is not rows[-1]):
                continue
            if inline == _LOCATION and (location := row[_LOCATION].strip()):
                label = ("at", "strong") if same_location else NO_LABEL
                self.page.item(label, (location, "location"))
            self._code(row[_CODE].strip())

    def _paths(self, sides: Sequence[Side]) -> None:
        """Show each side as the lines that it went through, with its call beside the last."""
        rows = [row for side in sides for row in _path_lines(side)]
        margins = aligned([(row.ranks, row.location) for row in rows])
        room = max(self.page.width - len("".join(margins[0])) - 2, _LEAST_CODE)
        column = min(max(len(row.code) + 2 for row in rows), room - max(len(r.call) for r in rows))
        is_beside = all(len(row.code) + 2 <= column for row in rows if row.call)
        for (ranks, location), row in zip(margins, rows, strict=True):
            start = ("  ", ""), (ranks, "strong"), (location, "location")
            code = clip(row.code, room)
            if is_beside:
                self.page.line(*start, (code.ljust(column), ""), (row.call, "strong"))
                continue
            self.page.line(*start, (code, ""))
            if row.call:
                self.page.line(
                    (" " * (len(ranks + location) + 4), ""), (f"-> {row.call}", "strong")
                )

    def _fits(self, rows: Sequence[Sequence[str]], cells: int) -> bool:
        return all(len("".join(row[:cells])) <= self.page.width for row in rows)

    def _code(self, code: str) -> None:
        if code:
            code = clip(code, max(self.page.width, 80) - GUTTER - 2)
            self.page.line((" " * GUTTER, ""), ("| ", "faint"), (code, ""))

    def _sites(self, sites: Sequence[Site]) -> None:
        for index, site in enumerate(sites):
            label = NO_LABEL if index else ("at", "strong")
            remark = f" {self._clipped(phrases.site_remark(site), 2)}"
            self.page.item(label, (phrases.location(site), "location"), (remark, ""))
            self._code(site.code.strip())

    def _evidence(self, evidence: Sequence[Evidence]) -> None:
        for index, item in enumerate(evidence):
            label = NO_LABEL if index else ("seen", "strong")
            rank = f" (rank {item.rank})" if item.rank is not None else ""
            self.page.item(label, (phrases.location(item), "location"), (rank, ""))
            if text := phrases.quotation(item.text, self._characters(self.limits.quote)):
                self.page.item(NO_LABEL, (text, ""), bar="| ")

    def _list(self, label: Span, texts: Sequence[str], lines: int = 3) -> None:
        self.page.items(label, (self._clipped(text, lines) for text in texts))

    def _table(self, label: str, rows: Sequence[Sequence[str]]) -> None:
        for index, row in enumerate(aligned([[clip(cell, 48) for cell in row] for row in rows])):
            gutter = f"  {'' if index else label}".ljust(GUTTER)
            self.page.line((gutter, "strong"), ("".join(row), ""))

    def _curves(self, report: Report) -> None:
        for runs in by_metric(report.curves)[:1]:
            if rows := difference_table(runs):
                self.page.blank()
                rows[0][1:-1] = [f"{run.metric} in {run.run}" for run in runs]
                self._table("values", rows)

    def _stages(self, stages: Sequence[Stage]) -> None:
        limit = 4 * self.limits.rows
        if len(stages) > limit:
            stages = sorted(stages, key=lambda stage: stage.status == "passed")
        shown = self._take(stages, limit, "stage")
        column = min(max((len(stage.name) for stage in shown), default=0), 24) + 2
        for stage in shown:
            status = (f"  {stage.status}".ljust(GUTTER), _STAGE_STYLES[stage.status])
            self.page.wrap(
                (self._clipped(stage.detail, 2), ""),
                first=[status, (f"{stage.name}  ".ljust(column), "strong")],
                rest=[(" " * (GUTTER + column), "")],
            )
