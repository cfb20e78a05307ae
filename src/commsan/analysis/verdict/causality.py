"""Orders observations, and folds effects under their causes, by the table in `rules`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from commsan.analysis.describe import distinct
from commsan.analysis.findings import names_a_branch, with_note
from commsan.analysis.verdict.observation import Kind, Observation, first_error, observe
from commsan.analysis.verdict.rules import (
    ORDER,
    SYMPTOM,
    WITH_CROSSED_CALLS,
    WITHIN_SOURCE,
    Fold,
    Rule,
)
from commsan.model.finding import Fallout, Finding
from commsan.model.grades import CERTAINTIES
from commsan.model.ranks import name_ranks

T = TypeVar("T")

_STAGE = {kind: stage for stage, kinds in enumerate(ORDER) for kind in kinds}
_POSITION = {kind: position for position, kind in enumerate(_STAGE)}
_QUOTES_KEPT = 2


def first_of(candidates: Mapping[Kind, Callable[[], T | None]]) -> T | None:
    """Return the candidate of the first kind that has one. Later kinds are not searched for."""
    found = (candidates[kind]() for kind in _POSITION if kind in candidates)
    return next((each for each in found if each is not None), None)


def in_order(observations: Iterable[Observation]) -> list[Observation]:
    """Return the errors, the likeliest origin first, and then the rest as they came."""

    def key(each: Observation) -> tuple[int, ...]:
        if not each.is_error:
            return (len(ORDER),)
        return _STAGE[each.kind], each.facts.turn, _POSITION[each.kind]

    return sorted(observations, key=key)


def explains(
    cause: Observation, effect: Observation, rules: Sequence[Rule] = WITHIN_SOURCE
) -> Fold | None:
    """Return how `effect` folds under `cause`, or None if it does not follow from it."""
    if cause.finding.attempt != effect.finding.attempt:
        return None
    for rule in rules:
        if cause.kind in rule.causes and effect.kind in rule.effects and rule.when(cause, effect):
            return rule.fold
    return None


def may_explain(kind: Kind, effect: Observation) -> bool:
    """Return whether any fault of this kind would explain `effect`, before one is searched for."""
    blank = Finding(
        cause="", severity="error", certainty="possible", summary="", attempt=effect.finding.attempt
    )
    return explains(observe(blank, kind), effect) is not None


def fold_effects(observations: Sequence[Observation]) -> list[Observation]:
    """Return the observations of one source that none of its other errors explains."""
    kept = _folded(observations, WITHIN_SOURCE, lambda each: each.is_error)
    if not any(each.kind is Kind.CROSSED_CALLS for each in kept):
        return kept
    kept = _folded(kept, WITH_CROSSED_CALLS, lambda e: e.is_error or e.kind is Kind.CROSSED_CALLS)
    return in_order(kept)


def _folded(
    observations: Sequence[Observation],
    rules: Sequence[Rule],
    is_weighed: Callable[[Observation], bool],
) -> list[Observation]:
    kept = dict(enumerate(observations))
    weighed = [index for index, each in kept.items() if is_weighed(each)]
    for index in weighed:
        for other in (other for other in weighed if other != index and other in kept):
            if fold := explains(kept[other], kept[index], rules):
                kept[other] = with_effect(kept[other], kept.pop(index), fold)
                break
    return list(kept.values())


def without_covered_warnings(observations: Sequence[Observation]) -> list[Observation]:
    """Drop the warnings that the root cause accounts for: slowness, and more of its own kind."""
    root = first_error(observations)
    covered = ("process.slow", root.finding.cause) if root else ()
    return [each for each in observations if each.is_error or each.finding.cause not in covered]


def with_effect(cause: Observation, effect: Observation, fold: Fold) -> Observation:
    if fold is Fold.NOTHING:
        return cause
    if fold is Fold.CAUSE:
        return _as_origin(cause, effect)
    rows = _fallout(cause, effect) if fold is Fold.ALL else [_row(effect)]
    cause = cause.amended(
        fallout=distinct([*cause.finding.fallout, *rows]),
        evidence=distinct([*cause.finding.evidence, *effect.finding.evidence[:_QUOTES_KEPT]]),
    )
    if effect.kind is Kind.HANG and cause.kind is not Kind.HANG:
        return replace(cause, finding=_with_awaited(cause.finding, effect.finding))
    return cause


def _as_origin(crossed: Observation, effect: Observation) -> Observation:
    """Return one error for crossed calls and the mismatch or the hang that they led to."""
    ours, theirs = crossed.finding, effect.finding
    is_traced = names_a_branch(theirs) or ours.sites[:1] == theirs.sites[:1]
    if is_traced and (theirs.step or 0) <= (ours.step or 0) + 1:  # ours may say "after" a step
        return effect
    cause = "collective.op-mismatch"
    if effect.kind is Kind.HANG:
        cause = ours.cause if crossed.is_error else theirs.cause
    # A branch that explains only the last of the calls that were out of step is not at fault.
    rows = () if names_a_branch(theirs) else (_row(effect),)
    fallout = distinct([*ours.fallout, *rows, *theirs.fallout])
    return crossed.amended(cause=cause, severity="error", fallout=fallout)


def _row(effect: Observation) -> Fallout:
    return Fallout(summary=effect.finding.summary)  # without ranks, as the summary names its own


def _fallout(cause: Observation, effect: Observation) -> list[Fallout]:
    """Return the effect's own fallout, after a line for the effect itself if that adds anything."""
    ours, theirs = cause.finding, effect.finding
    blames_others = bool(ours.ranks and set(theirs.ranks) - set(ours.ranks))
    is_told_by_waiters = effect.kind is Kind.HANG and theirs.fallout and not blames_others
    is_told_by_cause = effect.kind in SYMPTOM and ours.fallout and not theirs.ranks
    return [*([] if is_told_by_waiters or is_told_by_cause else [_row(effect)]), *theirs.fallout]


def _with_awaited(failure: Finding, hang: Finding) -> Finding:
    """A failure whose log names no rank is most likely that of the one rank that is missing."""
    if failure.ranks or not hang.ranks:
        return failure
    failure = with_note(failure, f"the job waited for {name_ranks(hang.ranks)}")
    if len(hang.ranks) > 1 or not failure.cause.startswith(("process.", "device.")):
        return failure
    certainty = max(failure.certainty, hang.certainty, "likely", key=CERTAINTIES.index)
    return replace(failure, ranks=hang.ranks, certainty=certainty)
