"""Finds the data-parallel ranks that train on the same batches."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from commsan.analysis.describe import distinct_sites, hosts_of
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.analysis.vote import parties_by
from commsan.model.finding import Finding
from commsan.model.frames import sites_of
from commsan.model.ops import World
from commsan.model.ranks import name_ranks
from commsan.model.replicas import BatchMark, BatchMarks, Inputs
from commsan.model.words import counted

# Fewer equal batches may be chance, or a warm-up that a running job is yet to leave.
_NEEDED_AT_THE_END, _NEEDED = 3, 6

_FIXES = {
    "unsharded": "Give the DataLoader a DistributedSampler. Its present sampler picks the same "
    "samples on every rank.",
    "iterable": "Shard the IterableDataset by data-parallel rank in its __iter__, as well as by "
    "worker. A DataLoader does not do that for it.",
    "distributed": "Give DistributedSampler the rank and the size of the data-parallel group, "
    "and not the local rank or a constant.",
    "": "Give each data-parallel rank its own shard of the data, or add its rank to the seed that "
    "picks the samples.",
}


class ComparedBatches(NamedTuple):
    """The outcome for one model's inputs within one group."""

    key: str
    group: str
    numbers: list[int]  # of the checks that were compared
    parties: list[list[int]]  # the ranks that had the same inputs in all of them
    constant: frozenset[int]  # the ranks whose inputs never changed, which tell nothing

    @property
    def duplicates(self) -> list[list[int]]:
        return [each for each in self.parties if len(each) > 1 and each[0] not in self.constant]


def compare_batches(recorded: RecordedWorld, final: bool) -> list[ComparedBatches]:
    sets: dict[tuple[str, str], dict[int, BatchMarks]] = defaultdict(dict)
    for rank, summary in sorted(recorded.ranks.items()):
        for each in summary.replicas.batches if summary.replicas else ():
            sets[each.key, each.group][rank] = each
    found = []
    for (key, group), members in sets.items():
        marks = {rank: {m.number: m for m in each.marks} for rank, each in members.items()}
        numbers = sorted(set.intersection(*map(set, marks.values())))
        size = len(recorded.groups[group].ranks) if group in recorded.groups else 0
        if len(members) < (2 if final else size):
            continue
        if len(numbers) >= (_NEEDED_AT_THE_END if final else _NEEDED):
            # The ranks may come to read the same samples later, after a resumption or an epoch.
            whole, late = (_compare(key, group, marks, n) for n in (numbers, numbers[-_NEEDED:]))
            found.append(late if late.duplicates and not whole.duplicates else whole)
    return found


def _compare(
    key: str, group: str, marks: dict[int, dict[int, BatchMark]], numbers: list[int]
) -> ComparedBatches:
    parties = parties_by(marks, lambda rank: tuple(marks[rank][n].digest for n in numbers))
    constant = (rank for rank, own in marks.items() if len({own[n].bulk for n in numbers}) == 1)
    return ComparedBatches(key, group, numbers, parties, frozenset(constant))


def unexplained(compared: ComparedBatches, others: list[ComparedBatches]) -> Iterator[list[int]]:
    """Yield the duplicates, but for ranks that give another model inputs of their own."""
    parties = [
        {rank: index for index, party in enumerate(other.parties) for rank in party}
        for other in others
        if other.group == compared.group and other is not compared
    ]
    for ranks in compared.duplicates:
        if all(len({party.get(rank) for rank in ranks} - {None}) < 2 for party in parties):
            yield ranks


def shares_work(recorded: RecordedWorld, ranks: list[int], inputs: Inputs) -> bool:
    """Tell whether the ranks exchange activations, and so each compute a part of one batch."""
    members = set(ranks)
    for op in inputs.exchanges:
        group = recorded.groups.get(op.group)
        partners = {op.peer} if op.is_p2p else set(group.ranks if group else ())
        if not members.isdisjoint(partners - {ranks[0]}):
            return True
    return False


def duplicate_finding(
    world: World, compared: ComparedBatches, duplicates: list[tuple[int, ...]], inputs: Inputs
) -> Finding:
    ranks = tuple(sorted({rank for each in duplicates for rank in each}))
    first, others = duplicates[0], len(duplicates) - 1
    context = f"the model's inputs were equal in all {len(compared.numbers)} passes compared"
    if others:
        context += f", and likewise within {counted(others, 'other set')} of ranks"
    return Finding(
        cause="input.duplicated",
        severity="warning",
        certainty="likely",
        summary=f"data-parallel {name_ranks(first)} train on the same samples",
        context=(context,),
        ranks=ranks,
        hosts=hosts_of(world, ranks),
        sites=distinct_sites(
            (
                *sites_of(inputs.loader_frames, first[0], "the batch is loaded here"),
                *sites_of(inputs.frames, first[0], "the model takes it here"),
            )
        ),
        fix=(_FIXES.get(inputs.loader, _FIXES[""]),),
        attempt=world.attempt,
        step=inputs.steps.get(compared.numbers[0]) or None,
    )
