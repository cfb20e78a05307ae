"""Sets of ranks, as people read them and as recordings keep them."""

from collections.abc import Iterable, Sequence

MAX_RANK = 1 << 20  # an input that claims more is damaged


def rank_ranges(ranks: Iterable[int], limit: int | None = 8) -> str:
    """Return "0-6, 8-511", with at most `limit` ranges and then a count of the rest."""
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    shown = spans[:limit]
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in shown)
    rest = sum(last - first + 1 for first, last in spans[len(shown) :])
    return f"{text} and {rest} more" if rest else text


def name_ranks(ranks: Iterable[int], singular: str = "", plural: str = "") -> str:
    """Return "rank 3" or "ranks 0-2", followed by the form of a verb that agrees with it."""
    distinct = set(ranks)
    noun, verb = ("rank", singular) if len(distinct) == 1 else ("ranks", plural)
    return f"{noun} {rank_ranges(distinct)} {verb}".rstrip()


def name_process(*, where: str = "", local_rank: int | None = None, pid: int | None = None) -> str:
    """Name a process whose global rank is unknown. `where` is its pod or its host."""
    who = f"process {pid}" if pid else "a process"
    who = who if local_rank is None else f"local rank {local_rank}"
    return f"{who} on {where}" if where else who


def runs_of(ranks: Sequence[int]) -> list[tuple[int, int, int]]:
    """Return (first, count, step) runs, which keep a 16,000-rank group to a few bytes."""
    runs: list[tuple[int, int, int]] = []
    for rank in ranks:
        first, count, step = runs[-1] if runs else (0, 0, 0)
        if count == 1:
            runs[-1] = first, 2, rank - first
        elif count and rank == first + count * step:
            runs[-1] = first, count + 1, step
        else:
            runs.append((rank, 1, 1))
    return runs


def expand_runs(runs: Sequence[Sequence[int]]) -> tuple[int, ...]:
    return tuple(first + step * n for first, count, step in runs for n in range(count))
