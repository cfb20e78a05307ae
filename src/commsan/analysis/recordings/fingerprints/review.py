"""What one run's fingerprints show: data that changed on its way, and where NaN came from."""

from collections import Counter

from commsan.analysis.recordings.fingerprints.corruption import CorruptionSearch, FetchFingerprints
from commsan.analysis.recordings.fingerprints.non_finite import review_non_finite
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.finding import Finding, Gap
from commsan.model.ops import World
from commsan.model.words import counted

__all__ = ["FetchFingerprints", "FingerprintReview"]


class FingerprintReview:
    """Makes the findings and the gaps of one world's fingerprints."""

    def __init__(self, fetch: FetchFingerprints) -> None:
        self._corruptions = CorruptionSearch(fetch)

    def findings(
        self, recorded: RecordedWorld, world: World, now: float, final: bool
    ) -> list[Finding]:
        if not recorded.fingerprints:
            return []
        corrupted = self._corruptions.findings(recorded, world, now, final)
        return review_non_finite(recorded, world, final, corrupted)

    def gaps(self, recorded: RecordedWorld) -> list[Gap]:
        unread: Counter[str] = Counter()
        for each in recorded.fingerprints.values():
            unread |= Counter(each.unread)
        ranks = tuple(rank for rank, each in recorded.fingerprints.items() if each.unread)
        listed = ", ".join(counted(count, kind) for kind, count in unread.most_common())
        text = f"had results that could not be read at their wait, and were not checked: {listed}"
        own = [Gap(summary=text, ranks=ranks)] if ranks else []
        racing = tuple(
            rank
            for rank, each in recorded.fingerprints.items()
            if any(lane.is_unordered for lane in each.lanes)
        )
        if racing:
            text = "called one group from several threads at once, so its values were not compared"
            own.append(Gap(summary=text, ranks=racing))
        return [*self._corruptions.gaps(), *own]
