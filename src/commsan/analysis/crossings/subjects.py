"""Tells calls that serve different modules or parameters from those that name one differently."""

from collections.abc import Iterator, Sequence

from commsan.analysis.crossings.pairs import Crossing, Pair
from commsan.model.frames import Frame, path_of
from commsan.model.ops import Identity, Op


def crossed_subjects(pairs: Sequence[Pair]) -> Iterator[Crossing]:
    named = [(a, b, a.identity, b.identity) for a, b in pairs if a.identity and b.identity]
    met = {(mine.key, theirs.key) for _, _, mine, theirs in named}
    loops = {a.frames for a, _, mine, theirs in named if mine.key == theirs.key}
    for one, other, mine, theirs in named:
        if mine.key == theirs.key:
            is_crossed = _are_two_models(one, other, mine, theirs)
        elif mine.kind == "tensor" or theirs.kind == "tensor":
            # Pipeline stages add up the gradients of tied weights, which have two names.
            is_crossed = (theirs.key, mine.key) in met or (
                mine.scope == theirs.scope and _is_in_a_loop(one, other, loops)
            )
        else:
            is_crossed = mine.scope == theirs.scope or _contradicts(mine, theirs, met)
        if is_crossed and mine.kind == theirs.kind:
            yield Crossing("subjects", (one, other))


def admits_no_other_reading(pair: Pair) -> bool:
    """Both ranks have both modules under the same names, and shard them in this group."""
    mine, theirs = (op.identity for op in pair)
    if mine is None or theirs is None or mine.kind not in ("unit", "module", "dtensor"):
        return False
    return mine.scope == theirs.scope and mine.key != theirs.key


def _are_two_models(one: Op, other: Op, mine: Identity, theirs: Identity) -> bool:
    """Ranks may wrap a model's parts in any order, and then only their numbers differ."""
    is_another = mine.instance != theirs.instance and one.subject != other.subject
    return is_another and mine.scope == theirs.scope


def _is_in_a_loop(one: Op, other: Op, loops: set[tuple[Frame, ...]]) -> bool:
    """Tell whether both come from a line that at other times reduces a parameter with itself."""
    return one.frames in loops and path_of(one.frames) == path_of(other.frames)


def _contradicts(mine: Identity, theirs: Identity, met: set[tuple[int, int]]) -> bool:
    """Whatever two ranks call their modules, each must always meet the same one.

    Any other subject is renamed when a larger model is found to hold it, so it proves nothing.
    """
    others = {(mine.key, mine.key), (theirs.key, theirs.key), (theirs.key, mine.key)}
    return mine.kind in ("unit", "replica") and not met.isdisjoint(others)
