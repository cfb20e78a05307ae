"""The report's list of ranks, with those that ended up alike in one row."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from commsan.model.report import RankSet, Role


class RankRole(NamedTuple):
    """What a `RankSet` says of each of its ranks."""

    host: str
    role: Role
    detail: str = ""


def rank_sets(roles: Mapping[int, RankRole]) -> tuple[RankSet, ...]:
    alike: dict[RankRole, list[int]] = defaultdict(list)
    for rank, role in sorted(roles.items()):
        alike[role].append(rank)
    return tuple(
        RankSet(ranks=tuple(ranks), host=each.host, role=each.role, detail=each.detail)
        for each, ranks in alike.items()
    )


def with_culprits(sets: Iterable[RankSet], culprits: Iterable[int]) -> tuple[RankSet, ...]:
    """Give the role of culprit to these ranks and to no others."""
    guilty = set(culprits)
    result = []
    for each in sets:
        innocent: Role = "unknown" if each.role == "culprit" else each.role
        parts: list[tuple[Role, bool]] = [("culprit", True), (innocent, False)]
        for role, wanted in parts:
            if ranks := tuple(rank for rank in each.ranks if (rank in guilty) == wanted):
                result.append(replace(each, ranks=ranks, role=role))
    return tuple(sorted(result, key=lambda each: each.ranks[0]))
