"""Keeps a dry run within this machine's memory, or its control group's."""

from commsan.analysis.dry_run.cuts import LESS_MEMORY
from commsan.model.dry_run import Cut
from commsan.model.finding import Gap
from commsan.model.words import gigabytes

_LEAST_RESERVE, _RESERVED_SHARE = 200 << 20, 0.02


class MemoryWatch:
    """Leaves a reserve, and room for the job to grow as much as it did since the last look."""

    def __init__(self, spare: int) -> None:
        self.spare = self._at_start = spare
        self._reserve = max(_LEAST_RESERVE, _RESERVED_SHARE * spare)

    def review(self, spare: int) -> Cut | None:
        growth, self.spare = max(self.spare - spare, 0), spare
        if spare > self._reserve + min(growth, self._reserve):
            return None
        summary = (
            f"this machine ran out of memory: {gigabytes(self._at_start)} was free at the start"
        )
        return Cut(gap=Gap(summary=summary, remedy=LESS_MEMORY))
