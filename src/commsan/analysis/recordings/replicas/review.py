"""Follows one world's checks, reading full records only where the digests call for it."""

from collections.abc import Sequence

from commsan.analysis.grouping import grouped_by
from commsan.analysis.recordings.replicas import duplicates
from commsan.analysis.recordings.replicas.digests import Compared, compare_copies, odd_ranks
from commsan.analysis.recordings.replicas.divergence import Divergence, find_divergence
from commsan.analysis.recordings.replicas.duplicates import ComparedBatches, compare_batches
from commsan.analysis.recordings.replicas.records import Records
from commsan.analysis.recordings.replicas.wording import divergence_finding
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.finding import Finding
from commsan.model.ops import World
from commsan.model.replicas import Inputs

_READ_IN_ONE_ROUND = 8  # sets of copies, and as many ranks' inputs


class ReplicaReview:
    """Makes the findings of one world's weights and batches."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self.copies: list[Compared] = []
        self.batches: list[ComparedBatches] = []
        self.reported: set[tuple[str, str]] = set()  # the families that are in a finding
        self._found: dict[tuple[str, str], Divergence] = {}  # by family
        self._read_at: dict[tuple[str, str], int] = {}
        self._inputs: dict[tuple[str, int], Inputs] = {}

    def findings(
        self, recorded: RecordedWorld, world: World, errors: Sequence[Finding], final: bool
    ) -> list[Finding]:
        """`errors` are those of the calls, after which the copies may well differ."""
        if not any(summary.replicas for summary in recorded.ranks.values()):
            return []
        self.copies = compare_copies(recorded, final)
        self.batches = compare_batches(recorded, final)
        diverged = [
            each
            for each in self._diverged(recorded, world, final)
            if not any((error.step or 0) <= (each.step or 0) for error in errors)
        ]
        return [*diverged, *self._duplicated(recorded, world)]

    def _diverged(self, recorded: RecordedWorld, world: World, final: bool) -> list[Finding]:
        families = grouped_by((each for each in self.copies if each.differs), lambda c: c.family)
        due = [sets[0] for sets in families.values() if final or self._is_due(sets[0])]
        for compared in due[: _READ_IN_ONE_ROUND * (4 if final else 1)]:
            self._read_at[compared.family] = compared.mark.number
            found = find_divergence(recorded, compared, self._records)
            known = self._found.get(compared.family)
            # The records of the first difference may have gone since they were read.
            if found and not (known and known.check.mark.number < found.check.mark.number):
                self._found[compared.family] = found
        graded = [
            (finding.severity, found)
            for found in sorted(self._found.values(), key=_earliest_first)
            if (finding := divergence_finding(world, found, ()))
        ]
        self.reported = {found.compared.family for _, found in graded}
        findings = []
        for alike in grouped_by(graded, lambda pair: pair[0]).values():
            first = alike[0][1]
            # One fault shows in each group that its rank has copies in.
            sets = [
                each
                for _, found in alike
                if found.check.mark.step == first.check.mark.step
                for each in families.get(found.compared.family, [found.compared])
            ]
            findings.append(divergence_finding(world, first, odd_ranks(sets)))
        return sorted(filter(None, findings), key=lambda each: each.severity != "error")[:1]

    def _is_due(self, compared: Compared) -> bool:
        """A difference that has proved to be no fault is read again ever more rarely."""
        last = self._read_at.get(compared.family, 0)
        return compared.family not in self.reported and compared.mark.number >= 2 * last

    def _duplicated(self, recorded: RecordedWorld, world: World) -> list[Finding]:
        alike = grouped_by(self.batches, lambda each: each.group)
        suspects = [
            (compared, ranks)
            for compared in self.batches
            for ranks in duplicates.unexplained(compared, alike[compared.group])
        ]
        for compared, ranks in suspects[:_READ_IN_ONE_ROUND]:
            key, rank = compared.key, ranks[0]
            if (key, rank) not in self._inputs:
                summary = recorded.ranks[rank]
                self._inputs[key, rank] = self._records.inputs(recorded.nodes[rank], summary, key)
            inputs = self._inputs[key, rank]
            # Without its records, there is no telling whether the ranks share their work.
            if inputs.frames and not duplicates.shares_work(recorded, ranks, inputs):
                every = list(dict.fromkeys(map(tuple, [ranks, *(each for _, each in suspects)])))
                return [duplicates.duplicate_finding(world, compared, every, inputs)]
        return []


def _earliest_first(found: Divergence) -> tuple[int, bool]:
    return found.step, not found.reason.name
