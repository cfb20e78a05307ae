"""Finds the rules that a launch breaks, and values that would not break them."""

from collections.abc import Iterator
from itertools import islice
from math import lcm, prod
from typing import NamedTuple

from commsan.analysis.settings.counts import processes_per_node, world_size
from commsan.analysis.settings.faults import SettingFault, make_fault
from commsan.analysis.settings.layouts.given import given_to_frameworks
from commsan.analysis.settings.layouts.numbers import Met, Number, Numbers, times
from commsan.analysis.settings.view import JobView
from commsan.knowledge.known_bugs.schema import Version
from commsan.knowledge.layouts.schema import WORLD, AtLeast, Equal, Multiple, Refused, Rule
from commsan.knowledge.versions import in_range
from commsan.model.config import Setting
from commsan.model.launch import is_tentative

_MOST_TRIED = 48  # values for one number of a fix


class _Breach(NamedTuple):
    """A broken rule. `numbers` begins with the whole, and is empty for a refused combination."""

    rule: Rule
    met: list[Met]
    numbers: list[Number]


def review_layout(view: JobView) -> Iterator[SettingFault]:
    for given in given_to_frameworks(view):
        numbers = Numbers(given, world_size(view))
        for breach in _breaches(numbers, view).values():
            yield _fault(breach, numbers, view)


def _breaches(numbers: Numbers, view: JobView) -> dict[str, _Breach]:
    found: dict[str, _Breach] = {}
    for rule in numbers.given.framework.rules:
        applies = rule.topic not in found and _has_version(rule.version, view) is not False
        if applies and (breach := _breach(rule, numbers)):
            found[rule.topic] = breach
    return found


def _has_version(wanted: Version | None, view: JobView) -> bool | None:
    if wanted is None:
        return True
    version = view.versions.get(wanted.package)
    return in_range(version.value or "", wanted.since, wanted.before) if version else None


def _breach(rule: Rule, numbers: Numbers) -> _Breach | None:
    met = []
    for condition in rule.when:
        met.append(numbers.test(condition))
        if not met[-1].truth:
            return None
    parts = [] if isinstance(rule.demand, Refused) else _broken(rule.demand, numbers)
    if parts is None:
        return None
    exceptions = map(numbers.test, rule.unless)
    if any(one.truth or (one.truth is None and one.settings) for one in exceptions):
        return None
    return _Breach(rule, met, parts)


def _broken(demand: Multiple | Equal | AtLeast, numbers: Numbers) -> list[Number] | None:
    """Return the numbers of a demand that is not met."""
    if not (whole := numbers.positive(demand.whole)):
        return None
    terms = _terms(demand)
    parts = [number for term in terms if (number := numbers.positive(term))]
    product = prod(part.value for part in parts)
    if isinstance(demand, Multiple):
        is_broken = whole.value % product != 0
    else:
        differs = whole.value != product if isinstance(demand, Equal) else whole.value < product
        is_broken = differs and len(parts) == len(terms)
    return [whole, *parts] if is_broken else None


def _terms(demand: Multiple | Equal | AtLeast) -> tuple[str | int, ...]:
    if isinstance(demand, AtLeast):
        return (demand.least,)
    return demand.of if isinstance(demand, Multiple) else demand.to


def _fault(breach: _Breach, numbers: Numbers, view: JobView) -> SettingFault:
    rule, framework = breach.rule, numbers.given.framework
    shown = [number for i, number in enumerate(breach.numbers) if not i or number.value != 1]
    conditions = [setting for one in breach.met for setting in one.settings]
    at: list[Setting]
    if isinstance(rule.demand, Refused):
        names = [one.shown for one in breach.met]
        summary, fix = rule.demand.summary.format(*names), [rule.demand.fix.format(*names)]
        at, hints = [s for one in breach.met[:2] for s in one.settings], conditions
    else:
        summary = _summary(rule.demand, breach.numbers)
        proposals = list(_proposals(breach, numbers, view))
        fix = [f"Set {', or '.join(text for text, _ in proposals)}."] if proposals else []
        at = [setting for _, number in proposals[:1] for setting in number.settings]
        at += [s for n in shown if not n.formula or n is shown[0] for s in n.settings]
        hints = [*(setting for number in shown for setting in number.settings), *conditions]
    fix += [rule.advice] if rule.advice else []
    consequence = rule.consequence or framework.consequence
    if wanted := rule.version:
        releases = f"before {wanted.before}" if wanted.before else f"from {wanted.since} on"
        consequence += f" This holds for {wanted.package} {releases}."
    is_unsure = _has_version(rule.version, view) is None
    if wanted and is_unsure:
        fix.append(
            f"To be sure, give the version: commsan check --assume {wanted.package}==VERSION"
        )
    is_presumed = numbers.world and numbers.world.is_presumed
    presumes = is_presumed and not _breach(rule, Numbers(numbers.given, None))
    is_open = is_unsure or presumes or numbers.given.is_open or any(map(is_tentative, hints))
    source = rule.source or framework.source
    formulas = [f"{n.label.capitalize()} is {n.formula}." for n in shown if n.formula and n.label]
    return make_fault(
        "config.conflict" if isinstance(rule.demand, Refused) else "config.layout",
        "warning" if is_open and rule.severity == "error" else rule.severity,
        "possible" if is_unsure else "likely",
        summary,
        at=at,
        hints=hints,
        consequence=" ".join((*formulas, consequence)),
        fix=fix or ["Change one of these numbers."],
        sources=[source if "://" in source else f"{framework.repository}/{source}"],
    )


def _summary(demand: Multiple | Equal | AtLeast, numbers: list[Number]) -> str:
    whole, *parts = numbers
    relation = {Multiple: "is not a multiple of", Equal: "differs from", AtLeast: "is less than"}
    is_product = sum(part.value != 1 for part in parts) > 1
    total = f" = {prod(part.value for part in parts)}" if is_product else ""
    return f"{whole} {relation[type(demand)]} {times(parts)}{total}"


def _proposals(breach: _Breach, numbers: Numbers, view: JobView) -> Iterator[tuple[str, Number]]:
    """Yield for each number the nearest values that mend the rule, if they can, and no other."""
    known = _breaches(numbers, view).keys() - {breach.rule.topic}
    demand, names = breach.rule.demand, breach.rule.change
    assert not isinstance(demand, Refused)
    derived = numbers.given.framework.derived
    # No value for the whole is sure to fit, while one of its factors is unknown.
    if any(term in derived and not numbers.of(term) for term in _terms(demand)) and names[1:]:
        names = tuple(name for name in names if name != demand.whole)
    for name in names:
        now = numbers.positive(name)
        if not now or not now.settings or (name != WORLD and name not in numbers.given.entries):
            continue
        values = []
        for side in _candidates(name, now.value, breach, view):
            tried = {v: Numbers(numbers.given, numbers.world, {name: v}) for v in side}
            mending = [v for v, changed in tried.items() if not _breach(breach.rule, changed)]
            sound = (v for v in mending[:8] if _breaches(tried[v], view).keys() <= known)
            values += [(0, v) for v in islice(sound, 1)] or [(1, v) for v in mending[:1]]
        best = [str(value) for rank, value in values if rank == min(values)[0]]
        if best:
            yield f"{now.label} to {' or '.join(best)}", now


def _candidates(name: str, now: int, breach: _Breach, view: JobView) -> tuple[list[int], ...]:
    """Return the values to try below the present one, and those above, the nearest first."""
    demand, (whole, *parts) = breach.rule.demand, breach.numbers
    assert not isinstance(demand, Refused)
    step = prod(part.value for part in parts)
    if name in _terms(demand):
        exact = whole.value * now // step
        values = {*range(1, _MOST_TRIED), *(2**n for n in range(6, 12)), exact}
    elif name != demand.whole and now < _MOST_TRIED:
        values = set(range(1, 2 * _MOST_TRIED))
    else:
        if name == WORLD and (each := processes_per_node(view)) and isinstance(demand, Multiple):
            step = lcm(step, each.value)
        elif name != demand.whole:
            step = max(now * step // whole.value, 1)
        values = {step, *((now // step + n) * step for n in range(-8, 9))}
    return sorted((v for v in values if 0 < v < now), reverse=True), sorted(
        v for v in values if v > now
    )
