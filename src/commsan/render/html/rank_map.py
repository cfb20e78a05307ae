"""Lays out every rank by its host."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from commsan.model.report import RankSet, Role

Cell = tuple[int, Role]

# For each size of cell: the largest job that uses it, its CSS class, and the cells in a row.
_SCALES = ((64, "large", 8), (512, "medium", 32), (2048, "small", 64), (math.inf, "tiny", 64))


class Tile(NamedTuple):
    """One host and its ranks."""

    host: str
    cells: list[Cell]
    at_fault: bool


class RankMap(NamedTuple):
    """All ranks by host. `selected` is the rank whose evidence is shown at first."""

    scale: str
    hosts: list[Tile]
    without_host: list[list[Cell]]  # in rows
    counts: Counter[Role]
    selected: int


def rank_map(rank_sets: Sequence[RankSet]) -> RankMap | None:
    by_rank = {rank: each for each in rank_sets for rank in each.ranks}
    if not by_rank:
        return None
    hosts: dict[str, list[Cell]] = {}
    for rank, each in sorted(by_rank.items()):
        hosts.setdefault(each.host, []).append((rank, each.role))
    scale, row = next((name, row) for most, name, row in _SCALES if len(by_rank) <= most)
    without_host = hosts.pop("", [])
    return RankMap(
        scale=scale,
        hosts=[
            Tile(host, hosts[host], any(role == "culprit" for _, role in hosts[host]))
            for host in sorted(hosts, key=_natural_order)
        ],
        without_host=[
            without_host[start : start + row] for start in range(0, len(without_host), row)
        ],
        counts=Counter(each.role for each in by_rank.values()),
        selected=min(by_rank, key=lambda rank: (by_rank[rank].role != "culprit", rank)),
    )


def _natural_order(host: str) -> str:
    return re.sub(r"\d+", lambda digits: digits.group().zfill(12), host)
