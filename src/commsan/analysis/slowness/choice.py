"""Which ranks of a large world to replay: those that work longest, and ordinary ones like them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, zip_longest
from statistics import fmean, median_low

from commsan.analysis.slowness.stages import by_stage, pipelines, stage_numbers

MOST_RANKS, MOST_CALLS = 128, 400_000
_SUSPECTS = 16


def ranks_to_replay(
    work: Mapping[int, Sequence[float]],
    groups: Mapping[str, Sequence[int]],
    messages: Collection[tuple[int, int]],
    most: int = MOST_RANKS,
) -> list[int]:
    """`work` has each rank's own work in the same few steps. A pipeline is taken whole."""
    if len(work) <= most:
        return sorted(work)
    stages = stage_numbers(work, messages)
    excess = excess_work(work, stages)
    mean = {rank: fmean(each or [0]) for rank, each in excess.items()}
    always = sorted(work, key=lambda rank: -mean[rank])[:_SUSPECTS]
    ranks = list(excess)
    in_one_step = [ranks[step.index(max(step))] for step in zip(*excess.values(), strict=False)]
    suspects = [r for r in chain(*zip_longest(always, in_one_step[::-1])) if r is not None]
    groups_of = defaultdict(list)
    for members in sorted(groups.values(), key=len):
        for rank in set(suspects).intersection(members):
            groups_of[rank].append(members)
    linked = pipelines(messages)
    chosen: set[int] = set()
    for suspect in dict.fromkeys(suspects):
        wanted = [suspect]
        for members in groups_of[suspect]:
            peers = (r for r in members if stages.get(r) == stages[suspect] and r not in chosen)
            wanted += sorted(set(peers) - {*suspects, *wanted}, key=lambda r: abs(mean[r]))[:2]
        more = {rank for each in wanted for rank in linked.get(each, [each]) if rank in work}
        if chosen and len(chosen | more) > most:
            break
        chosen |= more
    # Messages may link every rank with every other, and the first suspect's then are too many.
    return sorted(sorted(chosen, key=lambda rank: rank not in suspects)[: max(most, MOST_RANKS)])


def excess_work(
    work: Mapping[int, Sequence[float]], stages: dict[int, int]
) -> dict[int, list[float]]:
    """Return how much longer each rank worked in each step than most of its stage."""
    excess = {}
    for ranks in by_stage(stages, work).values():
        usual = list(map(median_low, zip(*(work[rank] for rank in ranks), strict=False)))
        for rank in ranks:
            excess[rank] = [own - other for own, other in zip(work[rank], usual, strict=False)]
    return excess
