"""Variables that are misspelt, renamed, removed, too new, or never exported."""

import re
from collections.abc import Iterator, Sequence

from commsan.analysis.settings.faults import SettingFault, make_fault
from commsan.analysis.settings.spelling import nearest
from commsan.analysis.settings.view import JobView
from commsan.knowledge.variables import (
    FOREIGN,
    MISNOMERS,
    NCCL_VARIABLES,
    TORCH_VARIABLES,
    UNREAD_TIMEOUTS,
    Variable,
    known_variables,
)
from commsan.knowledge.versions import in_range, release
from commsan.model.config import Setting
from commsan.model.finding import Certainty, Severity
from commsan.model.launch import is_tentative

_OURS = re.compile(r"(TORCH_)?(NCCL|GLOO|FR)_")
_NEARLY_OURS = re.compile(r"(?i)(N[CL]{1,4}|GLO+|(PY)?T[ORCH]{3,5}|CUDA|MASTER)_")
_LONG_GONE = {"nccl": "2.12", "torch": "2.0"}  # with no version given, the job surely has these


def review_names(view: JobView) -> Iterator[SettingFault]:
    known = known_variables()
    for name, setting in view.each_value():
        if (setting.value is None and setting.site is None) or FOREIGN.match(name):
            continue
        if name in known:
            yield from _review_versions(known[name], setting, view)
        elif _NEARLY_OURS.match(name) and len(name) < 100:
            yield from _review_spelling(name, setting, view)
    for name, setting in view.job.unexported.items():
        if name in known and name.startswith(("NCCL", "TORCH", "GLOO", "PYTORCH")):
            yield make_fault(
                "config.conflict",
                "note",
                "likely",
                f"{name} is assigned but not exported",
                at=[setting],
                consequence="The job does not see it, unless the calling shell had exported it.",
                fix=[f"Write: export {name}=..."],
                sources=[known[name].source],
                variables=[name],
            )


def _unread(
    severity: Severity,
    certainty: Certainty,
    summary: str,
    names: Sequence[str],
    setting: Setting,
    fix: str,
    source: str,
    consequence: str = "The setting has no effect.",
) -> SettingFault:
    return make_fault(
        "config.unknown-variable",
        severity,
        certainty,
        summary,
        at=[setting],
        consequence=consequence,
        fix=[fix],
        sources=[source],
        variables=[re.escape(name) for name in names if name],
    )


def _review_spelling(name: str, setting: Setting, view: JobView) -> Iterator[SettingFault]:
    if name in UNREAD_TIMEOUTS:
        summary = f"neither NCCL nor torch reads {name}"
        effect = "It has no effect, unless your framework reads it."
        fix = "Pass timeout= to init_process_group: no variable sets the collectives' timeout."
        yield _unread("note", "likely", summary, [name], setting, fix, TORCH_VARIABLES, effect)
    elif meant := _meant(name):
        severity: Severity = "note" if meant.name in view.variables else "warning"
        summary = f"{meant.reader} does not read {name}; did you mean {meant.name}?"
        opposite = _flipped(name) == meant.name
        fix = f"Rename it to {meant.name}{', and reverse its value' * opposite}."
        yield _unread(severity, "likely", summary, [name, meant.name], setting, fix, meant.source)
    elif _OURS.match(name) and setting.site:
        summary = f"{name} is not a variable of NCCL, torch or Gloo"
        effect = "It has no effect, unless a plugin, a fork or your own code reads it."
        fix = "Remove it if nothing does."
        yield _unread("note", "possible", summary, [name], setting, fix, NCCL_VARIABLES, effect)


def _flipped(name: str) -> str:
    return re.sub("ENABLE|DISABLE", lambda m: "ENABLE" if m[0] == "DISABLE" else "DISABLE", name)


def _shortens(name: str, whole: str) -> bool:
    """Say whether a name is another with one word left out, or with its last word cut short."""
    words = whole.split("_")
    shorter = ["_".join(words[:i] + words[i + 1 :]) for i in range(1, len(words))]
    return name in shorter or (whole.startswith(name) and "_" not in whole[len(name) :])


def _meant(name: str) -> Variable | None:
    known = {n: variable for n, variable in known_variables().items() if not variable.last}
    if name != name.upper() and not _OURS.match(name.upper()):
        return None
    others = (name.upper(), f"TORCH_{name}", f"PY{name}", name.removeprefix("PY"), _flipped(name))
    for other in (*others, MISNOMERS.get(name, "")):
        if other in known:
            return known[other]
    if name.startswith("TORCH_") and _OURS.match(name[6:]) and name[6:] in known:
        return known[name[6:]]
    if _OURS.match(name):
        words = sorted(name.split("_"))
        if reordered := next((n for n in known if sorted(n.split("_")) == words), None):
            return known[reordered]
        if len(words) > 2 and len(longer := [n for n in known if _shortens(name, n)]) == 1:
            return known[longer[0]]
    close = nearest(name, known, 2 if len(name) >= 14 else 1)
    # A number or a whole short word that differs makes another name, such as MASTER_PORT2.
    if not close or re.sub(r"_?\d+$", "", name) == close:
        return None
    extra = set(name.split("_")) - set(close.split("_"))
    missing = set(close.split("_")) - set(name.split("_"))
    if len(extra) == len(missing) == 1 and max(map(len, extra | missing)) <= 3:
        (typed,), (wanted,) = extra, missing
        if not nearest(typed, [wanted], 1):
            return None
    return known[close]


def _review_versions(variable: Variable, setting: Setting, view: JobView) -> Iterator[SettingFault]:
    name, reader, source = variable.name, variable.reader, variable.source
    names = [name, variable.successor]
    version = view.versions.get(variable.package)
    number = version.value or "" if version else ""
    exact = bool(version and not is_tentative(version))
    if variable.last:
        last = release(variable.last)
        if number and release(number)[: len(last)] <= last:
            return
        sure = exact or not in_range(variable.last, _LONG_GONE[variable.package])
        summary = f"{reader} has not read {name} since version {variable.last}"
        fix = f"Use {variable.successor} instead." if variable.successor else "Remove it."
        yield _unread("warning" if sure else "note", "likely", summary, names, setting, fix, source)
    elif number and variable.first and not in_range(f"{number}.99", variable.first):
        older = [v.name for v in known_variables().values() if v.successor == name]
        if setting.site and not any(old in view.variables for old in older):
            summary = f"{reader} {number} does not read {name}, which came in {variable.first}"
            fix = f"Set {older[0]} instead." if older else f"Upgrade {reader}, or remove it."
            yield _unread(
                "warning" if exact else "note", "likely", summary, names, setting, fix, source
            )
    elif variable.successor == f"TORCH_{name}" and variable.successor not in view.variables:
        renamed = in_range(number, "2.2") if number else setting.site is not None
        if renamed:
            summary = f"torch 2.2 renamed {name} to {variable.successor}"
            effect = (
                "torchrun sets the new name to 1, and that wins over the old one."
                if "ASYNC" in name and setting.value != "1"
                else "The old name still works, and warns on every rank."
            )
            fix = f"Rename it to {variable.successor}."
            yield _unread("warning", "likely", summary, names, setting, fix, source, effect)
