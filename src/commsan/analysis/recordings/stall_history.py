"""Remembers stalls that ended by themselves, since the records keep no trace of them."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.verdict.observation import HANGS
from commsan.model.finding import Finding

# Recordings store this sentence to mark a stall as over, so it must never be reworded.
_ENDED = "The wait ended, and the job went on."
_CAUSES = HANGS | {"process.slow", "process.frozen", "timeout.unexplained", "rendezvous.incomplete"}
_KEPT = 8


class StallHistory:
    """The stalls that are going on, and the first few that ended by themselves."""

    def __init__(self) -> None:
        self._current: dict[object, Finding] = {}
        self._rounds: Counter[object] = Counter()
        self._past: dict[object, Finding] = {}

    def with_past(self, findings: Sequence[Finding], is_stalled: bool) -> tuple[Finding, ...]:
        """Take note of the present findings, and return them with the stalls of the past."""
        present = {stall_key(finding) for finding in findings}
        failed = {finding.attempt for finding in findings if finding.severity == "error"}
        if is_stalled:
            for stall in filter(_is_stall, findings):
                self._current[stall_key(stall)] = stall
                self._rounds[stall_key(stall)] += 1
        else:
            # As it ends, a stall may look like another for a moment.
            gone = (key for key, _ in self._rounds.most_common() if key not in present)
            if (last := self._current.get(next(gone, None))) and last.attempt not in failed:
                self._remember(replace(last, context=(_ENDED, *last.context), fallout=()))
            self._current, self._rounds = {}, Counter()
        past = (stall for key, stall in self._past.items() if key not in present)
        return tuple(sorted([*findings, *past], key=lambda finding: finding.severity == "note"))

    def inherit(self, findings: Sequence[Finding]) -> None:
        """Take over from an earlier leader."""
        for finding in findings:
            if has_ended(finding):
                self._remember(finding)

    def _remember(self, stall: Finding) -> None:
        if len(self._past) < _KEPT or stall_key(stall) in self._past:
            self._past[stall_key(stall)] = stall


def has_ended(stall: Finding) -> bool:
    return _ENDED in stall.context


def _is_stall(finding: Finding) -> bool:
    return finding.severity == "warning" and finding.cause in _CAUSES and not finding.slowness


def stall_key(finding: Finding) -> object:
    kind = finding.slowness and finding.slowness.kind
    return finding.cause, finding.ranks, finding.attempt, bool(finding.sides), kind
