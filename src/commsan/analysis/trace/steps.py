"""Divides a track's time into its training steps."""

from typing import NamedTuple

from commsan.model.recording import RankSummary
from commsan.model.tracks import TimedCall, Track


class StepSpan(NamedTuple):
    """A step lasts from the end of the one before. All that precedes the first is step 0."""

    number: int
    start: int
    end: int
    name: str
    is_step: bool = True  # not the set-up, nor what follows the last step


def last_moment(call: TimedCall) -> int:
    return max(call.issued, call.ended, call.failed)


def has_times(summary: RankSummary) -> bool:
    """Tell whether its recorder timed the ends of steps and the starts of waits."""
    return summary.pace is not None


def extent(track: Track) -> tuple[int, int] | None:
    """Return the times of a track's first and last record."""
    times = [*track.step_ends.values(), *(each.time for each in track.samples)]
    times += [track.calls[0].issued, max(map(last_moment, track.calls))] if track.calls else []
    return (min(times), max(times)) if times else None


def step_spans(track: Track, summary: RankSummary, final_end: int | None) -> list[StepSpan]:
    """Return spans that cover the track, or none if it shows no step.

    `final_end` is the end of the recording, if the track goes on to it.
    """
    ends = track.step_ends if has_times(summary) else _estimated_ends(track, summary)
    current = track.calls[-1].step if track.calls else 0
    if not (ends or current) or not (times := extent(track)):
        return []
    start, spans = times[0], []
    first = min(ends, default=current)
    if first == 1 and (setting_up := _before_first_step(track, ends.get(1, times[1]))):
        spans.append(StepSpan(0, start, setting_up, "set-up", is_step=False))
        start = setting_up
    for number, end in sorted(ends.items(), key=lambda item: item[1]):
        part = " (only its end)" * (number == first > 1)
        spans.append(StepSpan(number, start, max(start, end), f"step {number}{part}"))
        start = max(start, end)
    last = max(ends, default=current - 1)
    if final_end is None:
        return [*spans, StepSpan(last + 1, start, times[1], f"step {last + 1} (only its start)")]
    has_begun = max(current, summary.steps.step if summary.steps else 0) > last
    name = f"step {last + 1} (unfinished)" if has_begun else f"after step {last}"
    return [*spans, StepSpan(last + 1, start, max(start, final_end), name, has_begun)]


def _before_first_step(track: Track, first_ended: int) -> int:
    """Return when the last call before any pass ended, or 0."""
    calls = (call for call in track.calls if not call.step and call.issued < first_ended)
    return min(max(map(last_moment, calls), default=0), first_ended)


def _estimated_ends(track: Track, summary: RankSummary) -> dict[int, int]:
    """Take each step to end with its last call."""
    if not track.calls or not track.calls[-1].step:  # without an optimizer, the count stops at 1
        return {}
    ends: dict[int, int] = {}
    for call in track.calls:
        ends[call.step] = max(ends.get(call.step, 0), last_moment(call))
    ends.pop(0, None)
    if summary.steps and not summary.steps.is_over:
        ends.pop(summary.steps.step, None)
    return ends
