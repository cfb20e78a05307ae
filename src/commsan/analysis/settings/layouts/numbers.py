"""Works out a rule's numbers and conditions from what a framework is given."""

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from commsan.analysis.settings.counts import Counted
from commsan.analysis.settings.layouts.given import Entry, Given
from commsan.knowledge.known_bugs.schema import ANYTHING
from commsan.knowledge.layouts import schema
from commsan.knowledge.layouts.schema import WORLD, Is, Off, Term
from commsan.model.config import Setting
from commsan.model.launch import number_in


class Number(NamedTuple):
    """A number, what to call it, and where it comes from."""

    value: int
    label: str = ""
    settings: tuple[Setting, ...] = ()
    formula: str = ""  # for one that is derived from others

    def __str__(self) -> str:
        if not self.label:
            return str(self.value)
        return f"{self.label} ({self.value})" if " " in self.label else f"{self.label} {self.value}"


class Met(NamedTuple):
    """Whether a condition is met, or None where that is unknown, and by what."""

    truth: bool | None
    shown: str = ""
    settings: tuple[Setting, ...] = ()


class Numbers:
    """The numbers of one launch. `changed` puts others in their place, to try out a fix."""

    def __init__(
        self, given: Given, world: Counted | None, changed: Mapping[str, int] | None = None
    ) -> None:
        self.given, self.world, self.changed = given, world, changed or {}

    def positive(self, term: Term) -> Number | None:
        number = self.of(term)
        return number if number and number.value > 0 else None

    def of(self, term: Term) -> Number | None:
        match term:
            case int():
                return Number(term)
            case str():
                number = self._named(term)
                return number and number._replace(value=self.changed.get(term, number.value))
            case schema.FirstOf(options):
                return next(filter(None, map(self.positive, options)), None)
            case schema.Count(names):
                met = [self.test(Is(name)) for name in names]
                if any(one.truth is None for one in met):
                    return None
                on = [one for one in met if one.truth]
                return Number(len(on), "", tuple(s for one in on for s in one.settings))
            case schema.Product(factors):
                if not (parts := self._all(factors)):
                    return None
                return _derived(prod(p.value for p in parts), parts, times(parts))
            case schema.Quotient(whole, by):
                parts = self._all((whole, *by))
                if not parts or parts[0].value % (divisor := prod(p.value for p in parts[1:])):
                    return None
                below = [part for part in parts[1:] if part.value != 1]
                formula = " / ".join(map(str, (parts[0], *below)))
                return _derived(parts[0].value // divisor, parts, formula)
            case schema.Sum(plus, minus):
                return self._sum(plus, minus)

    def _all(self, terms: Sequence[Term]) -> list[Number] | None:
        parts = [number for term in terms if (number := self.positive(term))]
        return parts if len(parts) == len(terms) else None

    def _sum(self, plus: Sequence[Term], minus: Sequence[Term]) -> Number | None:
        signed = [(s, self.of(term)) for s, terms in ((1, plus), (-1, minus)) for term in terms]
        parts = [(sign, number) for sign, number in signed if number and number.value]
        if not parts or any(number is None for _, number in signed):
            return None
        if len(parts) == 1 and parts[0][0] > 0:
            return parts[0][1]
        formula = " ".join(f"{'+' if sign > 0 else '-'} {number}" for sign, number in parts)
        total = sum(sign * number.value for sign, number in parts)
        return _derived(total, [number for _, number in parts], formula.removeprefix("+ "))

    def _named(self, name: str) -> Number | None:
        framework = self.given.framework
        if name == WORLD:
            return self.world and Number(self.world.value, WORLD, self.world.settings)
        if name in framework.derived:
            number = self.of(framework.derived[name])
            return number if not number or number.label else number._replace(label=name)
        if entry := self.given.entries.get(name):
            value = number_in(entry.setting)
            return None if value is None else Number(value, entry.spelling, (entry.setting,))
        default = framework.defaults.get(name) if self.given.is_whole else None
        if isinstance(default, str):
            return self.of(default)
        return None if default is None else Number(default, f"the default {_spelled(name)}")

    def test(self, condition: Is | Off) -> Met:
        if isinstance(condition, Off):
            truth = self.test(Is(condition.name)).truth
            return Met(None if truth is None else not truth)
        name, pattern = condition.name, condition.value
        framework = self.given.framework
        if name in framework.derived or name in framework.defaults or name in self.changed:
            if number := self.of(name):
                is_met = bool(re.fullmatch(pattern, str(number.value)))
                return Met(is_met, str(number), number.settings)
            if name in framework.derived:
                return Met(None)
        entries = [one for key, one in self.given.entries.items() if re.fullmatch(name, key)]
        for entry in entries:
            value = entry.setting.value
            if pattern == ANYTHING or (value is not None and re.fullmatch(pattern, value)):
                return Met(True, _shown(entry), (entry.setting,))
        unknown = tuple(entry.setting for entry in entries if entry.setting.value is None)
        return Met(False if self.given.is_whole and not unknown else None, "", unknown)


def times(factors: Sequence[Number]) -> str:
    return " x ".join(str(factor) for factor in factors if factor.value != 1) or str(factors[0])


def _derived(value: int, parts: Sequence[Number], formula: str) -> Number:
    return Number(value, "", tuple(s for part in parts for s in part.settings), formula)


def _spelled(name: str) -> str:
    return name.replace("-", "_") if "." in name else name


def _shown(entry: Entry) -> str:
    value = entry.setting.value or ""
    return entry.spelling if value.lower() in ("", "true") else f"{entry.spelling} {value[:40]}"
