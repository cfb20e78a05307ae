"""Which ranks do the same work, so that their times can be compared."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable


def pipelines(messages: Collection[tuple[int, int]]) -> dict[int, list[int]]:
    """Return, for each rank that sends or receives, all those that messages link it with."""
    if not messages:
        return {}
    import networkx  # slow to import, and most jobs have no pipeline

    linked = map(sorted, networkx.connected_components(networkx.Graph(list(messages))))
    return {rank: ranks for ranks in linked for rank in ranks}


def stage_numbers(ranks: Iterable[int], messages: Collection[tuple[int, int]]) -> dict[int, int]:
    """Return each rank's place in its pipeline. Without one, every rank is in stage 0."""
    linked = pipelines(messages)
    ends = Counter(rank for pair in set(map(frozenset, messages)) for rank in pair)
    places = {
        rank: at
        for first, each in linked.items()
        if first == each[0] and not _is_star([ends[rank] for rank in each])
        for at, rank in enumerate(each)
    }
    return {rank: places.get(rank, 0) for rank in ranks}


def _is_star(partners: list[int]) -> bool:
    """Tell whether one rank serves all the others, from how many partners each has."""
    return partners != [1, 2, 1] and partners.count(1) == len(partners) - 1


def by_stage(stages: dict[int, int], ranks: Iterable[int]) -> dict[int, list[int]]:
    found = defaultdict(list)
    for rank in sorted(ranks):
        found[stages[rank]].append(rank)
    return dict(sorted(found.items()))
