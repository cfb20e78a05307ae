"""Which test comes next, given what is known so far."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import TypeVar

from commsan.analysis.probe.devices import usable_ranks
from commsan.analysis.probe.pairs import tested_pairs
from commsan.analysis.probe.rendezvous import numbering_errors
from commsan.analysis.probe.speed import slow_directions
from commsan.model.probe import ProbeResults, Step, StepResult

T = TypeVar("T")
RankPairs = list[tuple[int, int]]

_LARGEST = {"nccl": 256 << 20, "gloo": 4 << 20}
_VERIFIED = 4 << 20
_SMALLEST = 1 << 16
_LONG_ENOUGH_S = 0.05  # for one message on the slowest link
_TESTS_TO_BE_SLOW = 3
# A rank that has failed with this many partners, and worked with none, is left out.
_FAILURES_TO_BE_DISCONNECTED = 3


def plan(results: ProbeResults, rounds: int) -> Iterator[Step]:
    """Yield steps. The caller adds each one's trials to `results` before it asks for the next."""
    if any(numbering_errors(results)):
        return
    yield Step("device", tuple((member.rank,) for member in results.members))

    members, size = results.by_rank(), _LARGEST[results.backend]
    by_node: dict[str, list[int]] = {}
    for rank in usable_ranks(results):
        by_node.setdefault(members[rank].node, []).append(rank)
    nodes = list(by_node.values())
    yield from _pair_steps(results, _within(nodes))
    yield from _pair_steps(results, islice(_across(nodes), rounds))

    # A pair may look slow by chance, so it is tested again while fewer others are running.
    while to_retest := _pairs_to_retest(results):
        yield from _pair_steps(results, _disjoint(to_retest))

    everyone, pairs = tuple(usable_ranks(results)), tested_pairs(results)
    if len(everyone) > 1 and all(pair.trial.passed for pair in pairs):
        slowest = min(each.gigabytes_per_s for pair in pairs for each in pair.best.values())
        while size > max(slowest * 1e9 * _LONG_ENOUGH_S, _SMALLEST):
            size //= 2
        yield Step("collectives", (everyone,), min(size, _VERIFIED))
        if results.trials[-1].passed:
            yield Step("bandwidth", (everyone,), size)

    if results.backend == "nccl":
        on_cuda = (rank for rank in usable_ranks(results) if "rocm" not in members[rank].versions)
        yield Step("ipc", tuple((rank,) for rank in on_cuda))


def round_robin(items: Sequence[T]) -> Iterator[list[tuple[T, T]]]:
    """Yield rounds of disjoint pairs, until every item has been paired with every other."""
    slots = len(items) + len(items) % 2
    last = slots - 1
    for turn in range(last if len(items) > 1 else 0):
        pairs = [(turn, last)]
        pairs += [((turn + step) % last, (turn - step) % last) for step in range(1, slots // 2)]
        yield [(items[min(g)], items[max(g)]) for g in pairs if max(g) < len(items)]


def _within(nodes: list[list[int]]) -> Iterator[RankPairs]:
    for at_once in zip_longest(*map(round_robin, nodes)):
        yield [team for teams in at_once for team in teams or ()]


def _across(nodes: list[list[int]]) -> Iterator[RankPairs]:
    """Pair ranks of the same index on two nodes, since their NICs usually share a switch."""
    for pairs in round_robin(nodes):
        yield [team for first, second in pairs for team in zip(first, second, strict=False)]


def _disconnected_ranks(trials: list[StepResult]) -> set[int]:
    """Each failure can cost a whole deadline, so leave out the ranks that are plainly cut off."""
    failures = Counter(rank for trial in trials if not trial.passed for rank in trial.ranks)
    often = {rank for rank, number in failures.items() if number >= _FAILURES_TO_BE_DISCONNECTED}
    return often and often.difference(*(trial.ranks for trial in trials if trial.passed))


def _pairs_to_retest(results: ProbeResults) -> RankPairs:
    """Return the pairs that look slow, and have not yet been tested often enough to be sure."""
    usable = set(usable_ranks(results))
    return [
        pair.ranks
        for pair, directions in slow_directions(results, tested_pairs(results)).items()
        if directions and pair.tests < _TESTS_TO_BE_SLOW and usable.issuperset(pair.ranks)
    ]


def _disjoint(teams: RankPairs) -> Iterator[RankPairs]:
    """Split teams into rounds in which no rank is wanted twice."""
    rounds: list[dict[int, tuple[int, int]]] = []
    for team in teams:
        free = next((each for each in rounds if each.keys().isdisjoint(team)), None)
        if free is None:
            rounds.append(free := {})
        free.update(dict.fromkeys(team, team))
    return (list(dict.fromkeys(each.values())) for each in rounds)


def _pair_steps(results: ProbeResults, schedule: Iterable[RankPairs]) -> Iterator[Step]:
    start = len(results.trials)
    for teams in schedule:
        usable = set(usable_ranks(results)) - _disconnected_ranks(results.trials[start:])
        if worthwhile := tuple(team for team in teams if usable.issuperset(team)):
            yield Step("pair", worthwhile, _LARGEST[results.backend])
