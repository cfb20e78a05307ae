"""The pairs that were tested, and which node, rank or link the bad ones have in common."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal

from msgspec import Struct, field

from commsan.model.probe import Member, ProbeResults, StepResult, Transfer
from commsan.model.words import listed


class Pair(Struct, eq=False):
    """Two ranks that exchanged messages, with the outcome of all their tests."""

    ends: tuple[Member, Member]
    trial: StepResult  # the failed one, if there was one
    best: dict[int, Transfer] = field(default_factory=dict)  # by sender, over all its trials
    tests: int = 0

    @property
    def ranks(self) -> tuple[int, int]:
        return self.ends[0].rank, self.ends[1].rank

    @property
    def across(self) -> bool:
        return self.ends[0].node != self.ends[1].node


class Suspect(Struct, frozen=True):
    """What some bad pairs have in common. `ranks` is empty where every pair is bad."""

    kind: Literal["node", "rank", "link", "all"]
    ranks: tuple[int, ...]
    pairs: list[Pair]


def tested_pairs(results: ProbeResults) -> list[Pair]:
    members = results.by_rank()
    pairs: dict[tuple[int, ...], Pair] = {}
    for trial in results.of("pair"):
        first, second = ranks = trial.ranks
        pair = pairs.setdefault(ranks, Pair((members[first], members[second]), trial))
        pair.tests += 1
        if pair.trial.passed:
            pair.trial = trial
        for outcome in trial.outcomes:
            for new in outcome.all(Transfer):
                old = pair.best.get(outcome.rank, new)
                pair.best[outcome.rank] = Transfer(
                    min(old.latency_us, new.latency_us),
                    max(old.gigabytes_per_s, new.gigabytes_per_s),
                )
    return list(pairs.values())


def isolate(bad: Sequence[Pair], good: Sequence[Pair]) -> Iterator[Suspect]:
    """Blame a node or a rank only if it is bad with several partners that are good with others."""
    for across in (False, True):
        left = [pair for pair in bad if pair.across == across]
        healthy = [pair for pair in good if pair.across == across]
        if (
            len(left) > 1
            and not healthy
            and len({p.ends[0].node + p.ends[1].node for p in left}) > 1
        ):
            yield Suspect("all", (), left)
            continue
        kinds: tuple[Literal["node", "rank"], ...] = ("node", "rank") if across else ("rank",)
        for kind in kinds:
            cleared = {getattr(end, kind) for pair in healthy for end in pair.ends}
            partners: dict[Hashable, set[Hashable]] = defaultdict(set)
            for pair in left:
                first, second = (getattr(end, kind) for end in pair.ends)
                partners[first].add(second)
                partners[second].add(first)
            at_fault = {
                key
                for key, others in partners.items()
                if key not in cleared and len(others & cleared) > 1
            }
            if at_fault:
                ends = [end for pair in left for end in pair.ends if getattr(end, kind) in at_fault]
                ranks = {end.rank for end in ends}
                yield Suspect(kind, tuple(sorted(ranks)), [p for p in left if ranks & {*p.ranks}])
                left = [pair for pair in left if not ranks & {*pair.ranks}]
        if left:
            yield Suspect("link", tuple(sorted({r for pair in left for r in pair.ranks})), left)


def name_links(pairs: Sequence[Pair]) -> str:
    """Return "rank 1 on node1 and rank 2 on node2", or by host where there are many."""
    if len(pairs) == 1:
        return " and ".join(f"rank {end.rank} on {end.host}" for end in pairs[0].ends)
    hosts = {tuple(end.host for end in pair.ends) for pair in pairs}
    if len(hosts) == 1:
        first, second = hosts.pop()
        return f"{first} and {second}" if first != second else f"{len(pairs)} pairs on {first}"
    return f"{len(pairs)} pairs of ranks ({listed('{} and {}'.format(*p.ranks) for p in pairs)})"
