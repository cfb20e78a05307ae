"""Sets of ranks, as people read them."""

from collections.abc import Iterable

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
