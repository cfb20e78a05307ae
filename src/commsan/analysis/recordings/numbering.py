"""Gives an elastic job's attempts one numbering, although each node counts only those it saw."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from commsan.analysis.grouping import grouped_by
from commsan.model.recording import NodeState, RankSummary

_WorldKey = tuple[str, int]  # its name and its size


@dataclass(eq=False)
class _Counter:
    """One node's generations, and the attempts that they have been matched to so far."""

    node: NodeState
    by_generation: dict[int, list[RankSummary]]
    attempts: dict[int, int] = field(default_factory=dict)  # by generation
    missed: int = 0

    def ranks_in(self, attempt: int) -> list[RankSummary]:
        generation = attempt - self.missed
        return [] if generation in self.attempts else self.by_generation.get(generation, [])


def attempt_numbers(nodes: Sequence[NodeState]) -> list[dict[int, int]]:
    """Return, for each node, the job's attempt behind each of its generations."""
    counters = [_Counter(node, grouped_by(node.ranks, lambda s: s.generation)) for node in nodes]
    waiting = sorted(counters, key=lambda counter: counter.node.started_ns)
    while waiting := [c for c in waiting if len(c.attempts) < len(c.by_generation)]:
        attempt = min(min(c.by_generation.keys() - c.attempts) + c.missed for c in waiting)
        present = [counter for counter in waiting if counter.ranks_in(attempt)]
        absent = _latecomers(present, attempt)
        for counter in present:
            if counter in absent:
                counter.missed += 1
            else:
                counter.attempts[attempt - counter.missed] = attempt
    return [counter.attempts for counter in counters]


def _latecomers(present: list[_Counter], attempt: int) -> set[_Counter]:
    """Return the nodes whose ranks belong not to this attempt but to a later one."""
    members: dict[_WorldKey, set[_Counter]] = defaultdict(set)
    taken: dict[_WorldKey, set[int]] = defaultdict(set)
    joins_later: dict[_WorldKey, set[_Counter]] = defaultdict(set)
    replacements: dict[_Counter, _WorldKey] = {}
    for counter in present:
        world = _world(counter.ranks_in(attempt)[0])
        ranks = {s.rank for s in counter.ranks_in(attempt) if _world(s) == world}
        if taken[world].isdisjoint(ranks):
            taken[world] |= ranks
            members[world].add(counter)
        else:
            replacements[counter] = world
        for generation, summaries in counter.by_generation.items():
            if generation + counter.missed > attempt:
                joins_later[_world(summaries[0])].add(counter)
    late = {c for c, world in replacements.items() if joins_later[world] - {c}}
    for world, counters in members.items():
        _, size = world
        if len(taken[world]) < size and joins_later[world] - counters - replacements.keys():
            late |= counters
    return late if len(late) < len(present) else set()


def _world(summary: RankSummary) -> _WorldKey:
    return summary.world_name, summary.size
