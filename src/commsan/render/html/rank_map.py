"""Lays out every rank by its host."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from commsan.model.report import RankSet
from commsan.render.html.standings import Standing

Cell = tuple[int, Standing]

# For each size of cell: the largest job that uses it, its CSS class, and the cells in a row.
_SCALES = ((64, "large", 8), (512, "medium", 32), (2048, "small", 64), (math.inf, "tiny", 64))


class Tile(NamedTuple):
    """One host and its ranks."""

    host: str
    cells: list[Cell]
    at_fault: bool
    is_warned: bool


class RankMap(NamedTuple):
    """All ranks by host. `selected` is the rank whose evidence is shown at first."""

    scale: str
    hosts: list[Tile]
    without_host: list[list[Cell]]  # in rows
    counts: Counter[Standing]
    selected: int


def rank_map(rank_sets: Sequence[RankSet], roles: Mapping[int, Standing]) -> RankMap | None:
    by_rank = {rank: each for each in rank_sets for rank in each.ranks}
    if not by_rank:
        return None
    hosts: dict[str, list[Cell]] = {}
    for rank, each in sorted(by_rank.items()):
        hosts.setdefault(each.host, []).append((rank, roles[rank]))
    scale, row = next((name, row) for most, name, row in _SCALES if len(by_rank) <= most)
    without_host = hosts.pop("", [])
    return RankMap(
        scale=scale,
        hosts=[_tile(host, hosts[host]) for host in sorted(hosts, key=_natural_order)],
        without_host=[
            without_host[start : start + row] for start in range(0, len(without_host), row)
        ],
        counts=Counter(roles.values()),
        selected=min(
            by_rank, key=lambda rank: (roles[rank] != "culprit", roles[rank] != "warned", rank)
        ),
    )


def _tile(host: str, cells: list[Cell]) -> Tile:
    roles = {role for _, role in cells}
    return Tile(host, cells, "culprit" in roles, "warned" in roles)


def _natural_order(host: str) -> str:
    return re.sub(r"\d+", lambda digits: digits.group().zfill(12), host)
