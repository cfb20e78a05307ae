"""Lays out what a probe measured between ranks, as a matrix."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from commsan.model.report import Link

_MAX_RANKS = 64


class Cell(NamedTuple):
    """One direction of one link."""

    status: str
    value: str
    title: str


class Matrix(NamedTuple):
    """The links between the ranks that are shown, keyed by source and target."""

    ranks: list[int]
    cells: dict[tuple[int, int], Cell]
    unit: str
    hidden_ranks: int


def link_matrix(links: Sequence[Link]) -> Matrix | None:
    """Where there are too many ranks, keep those with the most bad links."""
    if not links:
        return None
    bad_links: Counter[int] = Counter()
    for link in links:
        bad_links.update(dict.fromkeys((link.source, link.target), int(link.status != "ok")))
    kept = set(sorted(bad_links, key=lambda rank: (-bad_links[rank], rank))[:_MAX_RANKS])
    by_bandwidth = any(link.gigabytes_per_s is not None for link in links)
    return Matrix(
        ranks=sorted(kept),
        cells={
            (link.source, link.target): _cell(link, by_bandwidth)
            for link in links
            if link.source in kept and link.target in kept
        },
        unit="bandwidth in GB/s" if by_bandwidth else "latency in microseconds",
        hidden_ranks=len(bad_links) - len(kept),
    )


def _cell(link: Link, by_bandwidth: bool) -> Cell:
    measures = ((link.gigabytes_per_s, "GB/s"), (link.latency_us, "us"))
    facts = [f"{_short(value)} {unit}" for value, unit in measures if value is not None]
    shown = link.gigabytes_per_s if by_bandwidth else link.latency_us
    title = ", ".join([f"rank {link.source} to {link.target}: {link.status}", *facts])
    return Cell(link.status, "" if shown is None else _short(shown), title)


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"
