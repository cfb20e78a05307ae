"""Chooses the ranks of a trace, and shares its size out among them."""

from collections.abc import Iterable, Sequence

from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.errors import InputError
from commsan.model.finding import Finding
from commsan.model.ranges import Ranges

MOST_RANKS = 64  # unless the ranks are named
# A call takes about 600 bytes with its wait, and Perfetto opens a file in a browser's memory.
MOST_CALLS, MOST_CALLS_IN_STEPS = 100_000, 1_000_000
_LEAST_CALLS = 20  # of one rank
_RANKS_OF_A_FINDING = 4

Member = tuple[RecordedWorld, int]


def choose_ranks(
    worlds: Sequence[RecordedWorld], ranks: Ranges | None, findings: Iterable[Finding]
) -> list[Member]:
    """Of too many, prefer the latest attempt's, then those that findings name, then the lowest."""
    every = [(world, rank) for world in worlds for rank in sorted(world.ranks)]
    if ranks:
        if chosen := [(world, rank) for world, rank in every if rank in ranks]:
            return chosen
        recorded = Ranges.of(rank for _, rank in every).named("rank")
        raise InputError(f"nothing to draw of {ranks.named('rank')}: the recording has {recorded}")
    named = {
        rank
        for finding in findings
        for some in (finding.ranks, *(side.ranks for side in finding.sides))
        for rank in some[:_RANKS_OF_A_FINDING]
    }
    best = sorted(every, key=lambda m: (-m[0].attempt, -m[0].size, m[1] not in named, m[1]))
    kept = set(best[:MOST_RANKS])
    return [member for member in every if member in kept]


def shares(members: Sequence[Member], steps: Ranges | None) -> list[int]:
    """Return how many calls each may have. A busier rank needs more to cover the same time."""
    sizes = [max(world.ranks[rank].progress, 1) for world, rank in members]
    most, total = MOST_CALLS_IN_STEPS if steps else MOST_CALLS, sum(sizes)
    return [max(most * size // total, _LEAST_CALLS) for size in sizes]
