"""Keeps the verdict on a world's slowness up to date, and reads segments only when needed."""

from collections.abc import Mapping

from msgspec.structs import replace

from commsan.analysis.recordings.stall_history import stall_key
from commsan.analysis.recordings.timelines import FetchTrack, best_paces, timeline_of
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.analysis.slowness.overview import timing_of
from commsan.analysis.slowness.verdict import SlownessVerdict, explain_slowness
from commsan.model.finding import Finding, Gap
from commsan.model.timing import Timing

_FIRST_LOOK_S, _LOOK_EVERY_S = 3.0, 60.0
_REST_FOR_A_CALL_S, _LONGEST_REST_S = 0.005, 600.0  # replaying a call takes about 15 us
_PAST_KEPT = 4
_IS_PAST = "this was found earlier in the run, and not in its last steps"


class SlownessReview:
    def __init__(self, fetch: FetchTrack) -> None:
        self._fetch = fetch
        self._verdict = SlownessVerdict([], None)
        self._seen: dict[object, tuple[Finding, range]] = {}
        self._began: float | None = None
        self._due = self._timing_due = 0.0
        self._judged_at = -1
        self.timing: Timing | None = None
        self.gaps: list[Gap] = []

    def update(
        self, recorded: RecordedWorld, now: float, final: bool, has_error: bool
    ) -> list[Finding]:
        """With an error in the world, slowness is not reported, and only the times are kept."""
        # A server's workers wait for requests by design.
        is_server = any(summary.worker for summary in recorded.ranks.values())
        if self.gaps or is_server or recorded.is_dry_run:
            return []
        if self._began is None:
            self._began, self._due = now, now + _FIRST_LOOK_S
        if final or now >= self._timing_due:
            self._timing_due = now + recorded.size / 500
            is_due = not has_error and (final or now >= self._due)
            try:
                self._refresh(recorded, now, final, is_due)
            except (ArithmeticError, LookupError, ValueError) as error:
                # Odd times must not cost the job its watch for hangs.
                summary = f"the analysis of step times failed: {error!r}"
                self.gaps.append(Gap(summary=summary, remedy="Please report this as a bug."))
        return [*self._verdict.findings, *self._past()]

    def _refresh(self, recorded: RecordedWorld, now: float, final: bool, is_due: bool) -> None:
        progress = sum(summary.progress for summary in recorded.ranks.values())
        if is_due and (final or progress != self._judged_at):
            timeline, replayed = timeline_of(self._fetch, recorded, final)
            self._verdict, self._judged_at = explain_slowness(timeline, replayed), progress
            for finding in self._verdict.findings:
                if finding.severity == "warning":
                    self._seen[stall_key(finding)] = finding, self._verdict.steps
            calls = sum(len(track.calls) for track in timeline.tracks.values())
            rest = min(max((now - (self._began or 0.0)) / 2, _FIRST_LOOK_S), _LOOK_EVERY_S)
            self._due = now + max(rest, min(calls * _REST_FOR_A_CALL_S, _LONGEST_REST_S))
        judged = self._verdict.timing
        is_current = judged and progress == self._judged_at
        self.timing = (
            judged if is_current else latest_timing(recorded, judged, self._verdict.transfers)
        )

    def _past(self) -> list[Finding]:
        """What was told of stays in the report. If its steps were judged anew, it is a note."""
        present, steps = self._verdict.findings, self._verdict.steps
        keys, blamed = set(map(stall_key, present)), {r for each in present for r in each.ranks}
        past = []
        for key, (finding, then) in self._seen.items():
            if key not in keys:
                stands = (
                    bool(then and steps)
                    and then[-1] < steps[0]
                    and blamed.isdisjoint(finding.ranks)
                )
                severity = finding.severity if stands else "note"
                past.append(replace(finding, severity=severity, context=(_IS_PAST,), fallout=()))
        return past[-_PAST_KEPT:]


def latest_timing(
    recorded: RecordedWorld, judged: Timing | None, transfers: Mapping[int, float] | None = None
) -> Timing | None:
    """Bring an earlier timing up to date from the summaries, unless it needed the records."""
    paces, source = best_paces(recorded)
    if judged and (judged.is_inferred or judged.source != source):
        return judged
    timing = timing_of(paces, source, transfers)
    return timing and replace(timing, slowdown=judged.slowdown if judged else None)
