"""Checks a job against the entries of `knowledge.known_bugs`."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from commsan.analysis.settings.faults import SettingFault, make_fault
from commsan.analysis.settings.view import JobView
from commsan.knowledge.known_bugs import schema as when
from commsan.knowledge.known_bugs.catalogue import ENTRIES
from commsan.knowledge.versions import in_range
from commsan.model.config import Setting
from commsan.model.launch import HOLES, is_tentative, number_in, shape_of


class _Outcome(NamedTuple):
    """Whether a condition holds, or None where that is unknown, and the settings that show it."""

    truth: bool | None
    blamed: Sequence[Setting] = ()
    hints: Sequence[Setting] = ()


def review_combinations(view: JobView) -> Iterator[SettingFault]:
    settled = set()
    for entry in ENTRIES:
        if entry.topic not in settled and (found := _apply(entry, view)):
            settled.add(entry.topic)
            yield found


def _apply(entry: when.Entry, view: JobView) -> SettingFault | None:
    outcomes = []
    for condition in entry.when:
        outcomes.append(_test(condition, view))
        if not outcomes[-1].truth:
            return None
    presumed = [_test(condition, view) for condition in entry.presumes]
    if any(o.truth is False for o in presumed) or any(_test(c, view).truth for c in entry.unless):
        return None
    unsure = [c for c, o in zip(entry.presumes, presumed, strict=True) if o.truth is None]
    blamed = [setting for outcome in (*outcomes, *presumed) for setting in outcome.blamed]
    packages = [condition.package for condition in unsure if isinstance(condition, when.Version)]
    # Clusters often replace the NCCL that torch came with.
    if (nccl := view.versions.get("nccl")) and is_tentative(nccl) and nccl in blamed:
        packages.append("nccl")
    asks = [f"To be sure, give the version: commsan check --assume {p}==VERSION" for p in packages]
    doubtful = bool(unsure or packages)
    fault = make_fault(
        entry.cause,
        entry.if_unsure if doubtful else entry.severity,
        "possible" if doubtful else entry.certainty,
        entry.summary,
        at=blamed,
        hints=[setting for outcome in (*outcomes, *presumed) for setting in outcome.hints],
        consequence=entry.consequence,
        fix=(*entry.fix, *asks),
        sources=entry.sources,
    )
    tested = list(_leaves((*entry.when, *entry.presumes, *entry.unless)))
    pairs = [(c.first, c.second) for c in tested if isinstance(c, when.Differ | when.Exceeds)]
    return fault._replace(
        variables=(*(c.name for c in tested if isinstance(c, when.Var)), *chain(*pairs)),
        flags=tuple(c.name for c in tested if isinstance(c, when.Flag)),
        packages=tuple(c.package for c in tested if isinstance(c, when.Version)),
    )


def _leaves(conditions: Sequence[when.Condition]) -> Iterator[when.Condition]:
    """Yield the simple conditions within these, apart from hints, which are not at fault."""
    for condition in conditions:
        if isinstance(condition, when.AnyOf):
            yield from _leaves(condition.options)
        elif isinstance(condition, when.Not):
            yield from _leaves([condition.condition])
        elif not isinstance(condition, when.Hint):
            yield condition


def _test(condition: when.Condition, view: JobView) -> _Outcome:
    match condition:
        case when.Var(name, value):
            named = [s for n, s in view.variables.items() if _is_named(name, n)]
            return _match(named, value) if named else _absent(view)
        case when.Flag(name, value):
            named = [s for n, s in view.options.items() if _is_named(name, n)]
            return _match(named[-1:], value)
        case when.Runs(program):
            words = [word for name, word in view.names if re.fullmatch(program, name)]
            return _Outcome(bool(words), words[:1])
        case when.Version(package, since, before, pattern):
            if not (version := view.versions.get(package)):
                return _Outcome(None)
            text = version.value or ""
            return _Outcome(
                in_range(text, since, before) and bool(re.fullmatch(pattern, text)), [version]
            )
        case when.Has(fact, value):
            return _match([view.facts[fact]], value) if fact in view.facts else _Outcome(None)
        case when.Nodes(count):
            nodes = view.nodes
            return _Outcome(None if nodes is None else bool(re.fullmatch(count, str(nodes))))
        case when.Differ(first, second):
            pair = [s for n in (first, second) if (s := view.variables.get(n)) and s.value]
            return _Outcome(len({setting.value for setting in pair}) == 2, pair)
        case when.Exceeds(first, second):
            pair = [s for n in (first, second) if (s := view.variables.get(n)) and number_in(s)]
            numbers = [number_in(setting) or 0 for setting in pair]
            return _Outcome(len(pair) == 2 and numbers[0] > numbers[1], pair)
        case when.AnyOf(options):
            outcomes = [_test(option, view) for option in options]
            if true := [outcome for outcome in outcomes if outcome.truth]:
                blamed = [setting for outcome in true for setting in outcome.blamed]
                return _Outcome(True, blamed, true[0].hints)
            return _Outcome(None if any(o.truth is None for o in outcomes) else False)
        case when.Not(inner):
            truth = _test(inner, view).truth
            return _Outcome(None if truth is None else not truth)
        case when.Hint(inner):
            outcome = _test(inner, view)
            return _Outcome(outcome.truth, (), (*outcome.blamed, *outcome.hints))


def _is_named(pattern: str, name: str) -> bool:
    if pattern.replace("-", "_").isidentifier():
        return pattern == name
    return bool(re.fullmatch(pattern, name))


def _absent(view: JobView) -> _Outcome:
    return _Outcome(False if view.job.config.complete else None)


def _match(settings: Sequence[Setting], pattern: str) -> _Outcome:
    """A value with unknown parts matches by its known ones, and never fails to match."""
    matching = [
        setting
        for setting in settings
        if pattern == when.ANYTHING
        or (
            (setting.value is not None or shape_of(setting).strip(HOLES))
            and re.fullmatch(pattern, shape_of(setting)[:1000])
        )
    ]
    if matching:
        return _Outcome(True, matching)
    return _Outcome(None if any(setting.value is None for setting in settings) else False)
