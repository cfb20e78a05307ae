"""The arguments, variables and versions in which two runs differ, known-bad ones first."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.settings.review import review_settings
from commsan.model.config import Setting
from commsan.model.curves import TrainingRun
from commsan.model.finding import Finding, Gap

# These differ between any two runs, and seldom matter.
_INCIDENTAL = re.compile(
    r"(?i)(save|output|logging|log|tensorboard|dump|cache)_(dir|path|folder|interval|steps|freq)$"
    r"|(^|[._])(wandb|rdzv|master)_|(^|\.)(save|(local_|node_)?rank|run_name|description|port)$"
    r"|VISIBLE_DEVICES|^NCCL_DEBUG|_TEMP_FILE$"
)


class Change(NamedTuple):
    name: str
    a: Setting | None
    b: Setting | None
    known_bad: bool = False


def setup_findings(a: TrainingRun, b: TrainingRun) -> tuple[list[Finding], list[Change]]:
    """Return what is known to be wrong with either run, then a note that lists the changes."""
    ours, theirs = review_settings(a.config), review_settings(b.config)
    shared = {finding.summary for finding in ours} & {finding.summary for finding in theirs}
    own = [
        replace(finding, summary=f"in {run.name} only: {finding.summary}")
        for run, findings in ((b, theirs), (a, ours))
        for finding in findings
        if finding.summary not in shared
    ]
    both = [
        replace(finding, summary=f"in both runs: {finding.summary}")
        for finding in theirs
        if finding.summary in shared and finding.cause == "config.known-bug"
    ]
    own.sort(key=lambda finding: (finding.severity == "note", finding.cause != "config.known-bug"))

    def suspicion(change: Change) -> int:
        return next((i for i, found in enumerate(own) if _concerns(found, change)), len(own))

    changes = [c._replace(known_bad=suspicion(c) < len(own)) for c in _changes(a, b)]
    changes.sort(key=lambda c: (suspicion(c), is_incidental(c), None in (c.a, c.b)))
    return [*own, *([_listing(changes, a, b)] if changes else []), *both], changes


def is_incidental(change: Change) -> bool:
    return not change.known_bad and bool(_INCIDENTAL.search(change.name))


def setup_gaps(a: TrainingRun, b: TrainingRun) -> list[Gap]:
    summary = "shows no arguments, so they were not compared"
    one_sided = bool(a.arguments) != bool(b.arguments)
    return [
        Gap(file=run.name, summary=summary) for run in (a, b) if one_sided and not run.arguments
    ]


def _changes(a: TrainingRun, b: TrainingRun) -> Iterator[Change]:
    # A variable that is not set is not printed. A version or an argument is merely unknown.
    for ours, theirs, suffix, absence_counts in (
        (a.config.variables, b.config.variables, "", True),
        (a.arguments, b.arguments, "", bool(a.arguments and b.arguments)),
        (a.config.versions, b.config.versions, " version", False),
    ):
        for name in sorted(ours.keys() | theirs.keys()):
            x, y = ours.get(name), theirs.get(name)
            if (x.value != y.value) if x and y else absence_counts:
                yield Change(name + suffix, x, y)


def _concerns(finding: Finding, change: Change) -> bool:
    name = re.escape(change.name.removesuffix(" version")).replace("_", "[_-]")
    if re.search(rf"(?i)(?<!\w){name}(?![\w-])", finding.summary.partition(" only: ")[2]):
        return True
    # Arguments that were printed together have one line, which then says nothing of any of them.
    places = {(site.file, site.line) for site in finding.sites}
    own = {(s.site.file, s.site.line) for s in (change.a, change.b) if s and s.site}
    return change.name[0].isupper() and not places.isdisjoint(own)


def _listing(changes: list[Change], a: TrainingRun, b: TrainingRun) -> Finding:
    names = ", ".join(change.name for change in changes[:12]) + ", ..." * (len(changes) > 12)
    count = "1 setting differs" if len(changes) == 1 else f"{len(changes)} settings differ"
    return Finding(
        cause="config.mismatch",
        severity="note",
        certainty="proven",
        summary=f"{count} between the runs: {names}",
        context=tuple(
            f"{change.name}: {_shown(change.a)} in {a.name}, {_shown(change.b)} in {b.name}"
            + " (known to cause trouble)" * change.known_bad
            for change in changes
        ),
    )


def _shown(setting: Setting | None) -> str:
    return "not shown" if setting is None else setting.value or "empty"
