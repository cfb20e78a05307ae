"""The arguments, variables and versions in which two runs differ, known-bad ones first."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec.structs import replace

from commsan.analysis.settings.faults import SettingFault
from commsan.analysis.settings.options import flag_name
from commsan.analysis.settings.review import faults_of_started_job
from commsan.model.config import Setting
from commsan.model.curves import TrainingRun
from commsan.model.finding import Finding, Gap

# These differ between any two runs, and seldom matter.
_INCIDENTAL = re.compile(
    r"(?i)(save|output|logging|log|tensorboard|dump|cache)_(dir|path|folder|interval|steps|freq)$"
    r"|(^|[._])(wandb|rdzv|master)_|(^|\.)(save|(local_|node_)?rank|run_name|description|port)$"
    r"|VISIBLE_DEVICES|^NCCL_DEBUG|_TEMP_FILE$"
)


Kind = Literal["variable", "argument", "version"]


class Change(NamedTuple):
    """A setting whose value differs between the runs. None is one that a run does not show."""

    kind: Kind
    key: str  # the name of the variable, the argument or the package
    a: Setting | None
    b: Setting | None
    known_bad: bool = False

    @property
    def name(self) -> str:
        return f"{self.key} version" if self.kind == "version" else self.key


def setup_findings(a: TrainingRun, b: TrainingRun) -> tuple[list[Finding], list[Change]]:
    """Return what is known to be wrong with either run, then a note that lists the changes."""
    ours, theirs = faults_of_started_job(a.config), faults_of_started_job(b.config)
    shared = {f.finding.summary for f in ours} & {f.finding.summary for f in theirs}
    own = [
        fault._replace(finding=_prefixed(f"in {run.name} only", fault.finding))
        for run, faults in ((b, theirs), (a, ours))
        for fault in faults
        if fault.finding.summary not in shared
    ]
    both = [
        _prefixed("in both runs", fault.finding)
        for fault in theirs
        if fault.finding.summary in shared and fault.finding.cause == "config.known-bug"
    ]
    own.sort(key=lambda f: (f.finding.severity == "note", f.finding.cause != "config.known-bug"))

    changes = list(_changes(a, b))
    blamed = [_blamed(fault, changes) for fault in own]

    def suspicion(change: Change) -> int:
        return next((i for i, names in enumerate(blamed) if change.name in names), len(own))

    changes = [change._replace(known_bad=suspicion(change) < len(own)) for change in changes]
    changes.sort(key=lambda c: (suspicion(c), is_incidental(c), None in (c.a, c.b)))
    listing = [_listing(changes, a, b)] if changes else []
    return [*(fault.finding for fault in own), *listing, *both], changes


def _prefixed(where: str, finding: Finding) -> Finding:
    return replace(finding, summary=f"{where}: {finding.summary}")


def is_incidental(change: Change) -> bool:
    return not change.known_bad and bool(_INCIDENTAL.search(change.name))


def setup_gaps(a: TrainingRun, b: TrainingRun) -> list[Gap]:
    summary = "shows no arguments, so they were not compared"
    one_sided = bool(a.arguments) != bool(b.arguments)
    return [
        Gap(file=run.name, summary=summary) for run in (a, b) if one_sided and not run.arguments
    ]


def _changes(a: TrainingRun, b: TrainingRun) -> Iterator[Change]:
    yield from _differing("variable", a.config.variables, b.config.variables)
    # A variable that is not printed is not set. A version or an argument is merely unknown.
    if a.arguments and b.arguments:
        yield from _differing("argument", a.arguments, b.arguments)
    versions = _differing("version", a.config.versions, b.config.versions)
    yield from (change for change in versions if change.a and change.b)


def _differing(
    kind: Kind, ours: dict[str, Setting], theirs: dict[str, Setting]
) -> Iterator[Change]:
    for key in sorted(ours.keys() | theirs.keys()):
        x, y = ours.get(key), theirs.get(key)
        if not (x and y and x.value == y.value):
            yield Change(kind, key, x, y)


def _blamed(fault: SettingFault, changes: list[Change]) -> set[str]:
    """Return the names of the changes that give one run a fault which the other lacks.

    The flags and versions of a known bug mostly say where it applies, so a variable comes first.
    """
    variables = {c.name for c in changes if c.kind == "variable" and fault.has_variable(c.key)}
    return variables or {
        change.name
        for change in changes
        if (change.kind == "argument" and fault.has_flag(flag_name(change.key)))
        or (change.kind == "version" and change.key in fault.packages)
    }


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
