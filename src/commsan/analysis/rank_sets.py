"""The report's list of ranks, with those that ended up alike in one row."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.grouping import grouped_by
from commsan.model.report import RankSet, Role


class RankRole(NamedTuple):
    """What a `RankSet` says of each of its ranks."""

    host: str
    role: Role
    detail: str = ""


def rank_sets(roles: Mapping[int, RankRole]) -> tuple[RankSet, ...]:
    alike = grouped_by(sorted(roles), lambda rank: roles[rank])
    return tuple(
        RankSet(ranks=tuple(ranks), host=each.host, role=each.role, detail=each.detail)
        for each, ranks in alike.items()
    )


def with_culprits(sets: Iterable[RankSet], culprits: Iterable[int]) -> tuple[RankSet, ...]:
    """Give the role of culprit to these ranks and to no others."""
    blamed = set(culprits)
    parts = []
    for each in sets:
        inside = tuple(rank for rank in each.ranks if rank in blamed)
        outside = tuple(rank for rank in each.ranks if rank not in blamed)
        role: Role = "unknown" if each.role == "culprit" else each.role
        parts.append(replace(each, ranks=inside, role="culprit"))
        parts.append(replace(each, ranks=outside, role=role))
    return tuple(sorted((each for each in parts if each.ranks), key=lambda each: each.ranks[0]))
