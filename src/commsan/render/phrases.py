"""The words that every format uses for the parts of a report."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from commsan.model.finding import Evidence, Fallout, Finding, Gap, Side, Site
from commsan.model.grades import SEVERITIES
from commsan.model.progress import ENDED
from commsan.model.ranks import name_ranks, rank_ranges
from commsan.model.report import Group, Report
from commsan.model.timing import Timing
from commsan.model.words import counted, duration, listed
from commsan.render.dry_run import dry_run_headline
from commsan.render.plain import clip

ROLES = {
    "culprit": "at fault",
    "waiting": "waiting",
    "running": "running",
    "finished": "finished",
    "unknown": "no evidence",
}
_PREFIXES = re.compile(r"^.{0,200}?(?: (?=NCCL (?:WARN|INFO) )|\.\w{1,3}:\d+\] )")
_FEW_GROUPS = 6
_NOTABLE_SLOWDOWN = 1.1
_SHORT_RANGES = 16  # characters


class GroupRow(NamedTuple):
    """Groups that differ only in their members."""

    name: str
    members: str
    backends: str
    ops: str
    timeout: str


def by_importance(report: Report) -> list[Finding]:
    return sorted(
        report.findings,
        key=lambda finding: (SEVERITIES.index(finding.severity), bool(finding.suppressed)),
    )


def count_by_severity(findings: Iterable[Finding]) -> str:
    """Return "2 warnings, 1 suppressed finding"."""
    kinds = Counter("suppressed finding" if f.suppressed else f.severity for f in findings)
    return ", ".join(counted(number, kind) for kind, number in kinds.items())


def no_error_headline(report: Report) -> str:
    """Return the headline of a report without an error. Some commands look for none."""
    if report.dry_run:
        return dry_run_headline(report.dry_run)
    if report.progress and report.progress.phase not in ENDED:
        return "no error found so far"
    done = {"snapshot": "evidence saved for commsan diagnose", "trace": "trace written"}
    return done.get(report.command, "no error found")


def caveats(report: Report) -> str:
    """Return the counts of findings and gaps that qualify `no_error_headline`."""
    if report.is_incomplete:
        return ""  # its reason ends the line
    gaps = len(merged_gaps(report.gaps))
    parts = (
        count_by_severity(by_importance(report)),
        f"{counted(gaps, 'gap')} in the evidence" if gaps else "",
    )
    return "".join(f", {part}" for part in parts if part)


def location(source: Site | Evidence) -> str:
    return f"{source.file}:{source.line}" if source.line and source.file else source.file


def location_and_code(site: Site | None) -> tuple[str, str]:
    return (location(site), site.code.strip()) if site else ("", "")


def site_remark(site: Site) -> str:
    """Return what follows a site's location: "in main (rank 0): freed here"."""
    words = [f"in {site.function}"] if site.function not in ("", "<module>") else []
    words += [f"(rank {site.rank})"] if site.rank is not None else []
    remark = " ".join(words)
    return f"{remark}: {site.label}" if remark and site.label else remark or site.label


def merged_sides(finding: Finding) -> list[Side]:
    """Return one row for sides that would read the same."""
    alike: dict[Side, list[Side]] = {}
    for side in finding.sides:
        site = side.site and replace(side.site, rank=None)
        alike.setdefault(replace(side, ranks=(), site=site), []).append(side)
    return [
        replace(same[0], ranks=tuple(rank for side in same for rank in side.ranks))
        for same in alike.values()
    ]


def other_sites(finding: Finding) -> list[Site]:
    """Return the sites that the finding's sides do not already show."""
    shown = {(side.site.file, side.site.line) for side in finding.sides if side.site}
    labels = {side.site.label for side in finding.sides if side.site}
    return [
        site
        for site in finding.sites
        if (site.file, site.line) not in shown or site.label not in {"", *labels}
    ]


def other_evidence(finding: Finding) -> list[Evidence]:
    """Return the evidence that does not merely quote a site again."""
    quoted = {(site.file, site.line) for site in finding.sites if site.code}
    return [item for item in finding.evidence if (item.file, item.line) not in quoted]


def quotation(text: str, limit: int) -> str:
    """Fit a log line into `limit` characters, dropping its prefixes first."""
    text = " ".join(text.split())
    if len(text) > limit:
        text = _PREFIXES.sub("... ", text, count=1)
    return clip(text, limit)


def machines(finding: Finding, limit: int) -> list[tuple[str, str]]:
    """Return labelled lists of the hosts, GPUs and pods at fault."""
    kinds = (("host", finding.hosts), ("GPU", finding.gpus), ("pod", finding.pods))
    return [(kind + "s" * (len(names) > 1), listed(names, limit)) for kind, names in kinds if names]


def fallout_phrase(fallout: Fallout) -> str:
    return f"{name_ranks(fallout.ranks)} {fallout.summary}" if fallout.ranks else fallout.summary


def recorder_phrase(report: Report) -> str:
    if report.recorder is None:
        return ""
    how = "by the native recorder" if report.recorder == "native" else "in Python"
    return f"Recorded {how}{report.recorder_reason and ': '}{report.recorder_reason}."


def timing_phrase(timing: Timing) -> str:
    """Return "60 steps of 0.44 s on average, 1.9 times as long as with the work spread evenly"."""
    spans = [
        max(last - before, 0) for before, last in pairwise((timing.first_step - 1, *timing.steps))
    ]
    timed = list(zip(spans, timing.step_s, strict=False))
    count = sum(span for span, _ in timed)
    mean = sum(span * seconds for span, seconds in timed) / count if count else timing.latest_step_s
    steps = counted(timing.step, "round" if timing.is_inferred else "step")
    phrase = f"{steps} of {duration(mean)} on average"
    if timing.slowdown and timing.slowdown >= _NOTABLE_SLOWDOWN:
        return f"{phrase}, {timing.slowdown:.1f} times as long as with the work spread evenly"
    return phrase


def gap_phrase(gap: Gap) -> str:
    ranks = name_ranks(gap.ranks) if gap.ranks else ""
    subject = f"{gap.file} ({ranks})" if gap.file and ranks else gap.file or ranks
    phrase = f"{subject} {gap.summary}".strip()
    return f"{phrase.rstrip('.')}. {gap.remedy}" if gap.remedy else phrase


def merged_gaps(gaps: Iterable[Gap]) -> list[Gap]:
    """Merge gaps that differ only in their file or ranks."""
    alike: dict[tuple[str, str, bool], list[Gap]] = {}
    for gap in gaps:
        alike.setdefault((gap.summary, gap.remedy, bool(gap.file)), []).append(gap)
    merged = []
    for same in alike.values():
        first, others = same[0], len({gap.file for gap in same}) - 1
        file = f"{first.file} (like {counted(others, 'other file')})" if others else first.file
        ranks = tuple(rank for gap in same for rank in gap.ranks)
        merged.append(Gap(summary=first.summary, ranks=ranks, file=file, remedy=first.remedy))
    return merged


def action_phrase(report: Report) -> str:
    return {
        "retry": "retry: another attempt may well succeed",
        "exclude": f"exclude {listed(report.exclude, 8)}, then retry",
        "fix": "fix it first: a retry will fail the same way",
    }.get(report.action, "")


def few_ranks(ranks: Sequence[int]) -> str:
    """Name ranks in a few words, leading with their number where they are many."""
    if len(rank_ranges(ranks, None)) <= _SHORT_RANGES:
        return name_ranks(ranks)
    return f"{len(ranks):,} ranks ({_first_ranges(ranks)})"


def group_name(group: Group) -> str:
    return _description(group) or f"group {group.name}"


def brief_group_rows(groups: Sequence[Group]) -> list[GroupRow]:
    """Where groups are many, give those with no recorded traffic one row for each backend."""
    rows = group_rows(groups)
    if len(rows) <= _FEW_GROUPS:
        return rows
    idle = Counter(_backends(group) for group in groups if not _is_in_use(group))
    return group_rows(filter(_is_in_use, groups)) + [
        GroupRow("no traffic seen", counted(number, "group"), backends, "", "")
        for backends, number in idle.items()
    ]


def group_rows(groups: Iterable[Group]) -> list[GroupRow]:
    """Return one row for each set of similar groups, those with traffic first."""
    alike: dict[tuple[str, int, str, float | None], list[Group]] = {}
    for group in groups:
        key = (_description(group), len(group.ranks), _backends(group), group.timeout_s)
        alike.setdefault(key, []).append(group)
    rows = []
    for (description, size, backends, timeout), same in alike.items():
        members = name_ranks(same[0].ranks) if size else "members unknown"
        name = description or listed([group.name for group in same], 3)
        if len(same) > 1:
            example = f", such as {_first_ranges(same[0].ranks)}" if size else ""
            members = counted(len(same), "group") + (f" of {size:,}{example}" if size else "")
        ops = sum(group.ops for group in same)
        waits = f"timeout {timeout:g} s" if timeout is not None else ""
        rows.append(GroupRow(name, members, backends, counted(ops, "op") if ops else "", waits))
    return sorted(rows, key=lambda row: not row.ops)


def _first_ranges(ranks: Sequence[int]) -> str:
    ranges = rank_ranges(ranks, None)
    return ranges if len(ranges) <= _SHORT_RANGES else f"{', '.join(ranges.split(', ')[:2])}, ..."


def _is_in_use(group: Group) -> bool:
    """A server's calls may all be in CUDA graphs, where none is counted."""
    return bool(group.ops or group.implementations)


def _description(group: Group) -> str:
    return "" if group.description == "undefined" else group.description


def _backends(group: Group) -> str:
    bound = [f"{device}:{name}" for device, name in sorted(group.backends.items())]
    if len(set(group.backends.values())) == 1:
        bound = [*group.backends.values()][:1]
    return " + ".join([", ".join(bound), *group.implementations])
