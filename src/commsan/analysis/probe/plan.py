"""Which test comes next, given what is known so far."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import TypeVar

from commsan.analysis.probe.devices import fit_ranks
from commsan.analysis.probe.pairs import tested_pairs
from commsan.analysis.probe.rendezvous import misnumbering
from commsan.analysis.probe.speed import lags
from commsan.model.probe import ProbeResults, Step, StepResult

T = TypeVar("T")
Teams = list[tuple[int, int]]

_LARGEST = {"nccl": 256 << 20, "gloo": 4 << 20}
_VERIFIED = 4 << 20
_SMALLEST = 1 << 16
_LONG_ENOUGH_S = 0.05  # for one message on the slowest link
_TESTS_TO_BE_SLOW = 3
_HOPELESS = 3  # partners that a rank has failed with, with no success, before it is left out


def plan(survey: ProbeResults, rounds: int) -> Iterator[Step]:
    """Yield steps. The caller adds each one's trials to `survey` before it asks for the next."""
    if any(misnumbering(survey)):
        return
    yield Step("device", tuple((member.rank,) for member in survey.members))

    members, size = survey.by_rank(), _LARGEST[survey.backend]
    by_node: dict[str, list[int]] = {}
    for rank in fit_ranks(survey):
        by_node.setdefault(members[rank].node, []).append(rank)
    nodes = list(by_node.values())
    yield from _pair_steps(survey, _within(nodes))
    yield from _pair_steps(survey, islice(_across(nodes), rounds))

    # Noise passes and a bad link stays, so what looks slow gets more chances, in quieter rounds.
    while doubtful := _doubtful(survey):
        yield from _pair_steps(survey, _disjoint(doubtful))

    everyone, pairs = tuple(fit_ranks(survey)), tested_pairs(survey)
    if len(everyone) > 1 and all(pair.trial.passed for pair in pairs):
        slowest = min(each.gigabytes_per_s for pair in pairs for each in pair.best.values())
        while size > max(slowest * 1e9 * _LONG_ENOUGH_S, _SMALLEST):
            size //= 2
        yield Step("collectives", (everyone,), min(size, _VERIFIED))
        if survey.trials[-1].passed:
            yield Step("bandwidth", (everyone,), size)

    if survey.backend == "nccl":
        on_cuda = (rank for rank in fit_ranks(survey) if "rocm" not in members[rank].versions)
        yield Step("ipc", tuple((rank,) for rank in on_cuda))


def tournament(players: Sequence[T]) -> Iterator[list[tuple[T, T]]]:
    """Yield rounds in which each plays at most once, until everyone has met everyone."""
    seats = len(players) + len(players) % 2
    last = seats - 1
    for turn in range(last if len(players) > 1 else 0):
        games = [(turn, last)]
        games += [((turn + step) % last, (turn - step) % last) for step in range(1, seats // 2)]
        yield [(players[min(g)], players[max(g)]) for g in games if max(g) < len(players)]


def _within(nodes: list[list[int]]) -> Iterator[Teams]:
    for at_once in zip_longest(*map(tournament, nodes)):
        yield [team for teams in at_once for team in teams or ()]


def _across(nodes: list[list[int]]) -> Iterator[Teams]:
    """Pair each rank with the one in the same place on the other node: rails are wired so."""
    for games in tournament(nodes):
        yield [team for first, second in games for team in zip(first, second, strict=False)]


def _hopeless(trials: list[StepResult]) -> set[int]:
    """Each failure can cost a whole deadline, so leave out the ranks that are plainly cut off."""
    failures = Counter(rank for trial in trials if not trial.passed for rank in trial.ranks)
    often = {rank for rank, number in failures.items() if number >= _HOPELESS}
    return often and often.difference(*(trial.ranks for trial in trials if trial.passed))


def _doubtful(survey: ProbeResults) -> Teams:
    """Pairs that look slow, but have chances left."""
    fit = set(fit_ranks(survey))
    return [
        pair.ranks
        for pair, lagging in lags(survey, tested_pairs(survey)).items()
        if lagging and pair.tests < _TESTS_TO_BE_SLOW and fit.issuperset(pair.ranks)
    ]


def _disjoint(teams: Teams) -> Iterator[Teams]:
    """Split teams into rounds in which no rank is wanted twice."""
    rounds: list[dict[int, tuple[int, int]]] = []
    for team in teams:
        free = next((each for each in rounds if each.keys().isdisjoint(team)), None)
        if free is None:
            rounds.append(free := {})
        free.update(dict.fromkeys(team, team))
    return (list(dict.fromkeys(each.values())) for each in rounds)


def _pair_steps(survey: ProbeResults, schedule: Iterable[Teams]) -> Iterator[Step]:
    start = len(survey.trials)
    for teams in schedule:
        hopeful = set(fit_ranks(survey)) - _hopeless(survey.trials[start:])
        if worthwhile := tuple(team for team in teams if hopeful.issuperset(team)):
            yield Step("pair", worthwhile, _LARGEST[survey.backend])
