"""What stack samples say of a slow rank."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from commsan.analysis.slowness.rounds import LEAST_STEPS
from commsan.analysis.slowness.window import Window
from commsan.model.frames import outside_torch
from commsan.model.hot_lines import MAJORITY, Stack, hot_line, own_frames

SIGMAS = 1.7  # three samples of a line that no peer runs
_AWAITS_DEVICE = re.compile(r"\.(item|cpu|tolist|numpy|wait)\(|synchronize\(|barrier\(")


def line_of(window: Window, own: Sequence[Stack], usual: Sequence[Stack], scale: float) -> Stack:
    """Return where the extra time goes, unless that is only the call of the whole training loop."""
    stack, excess = hot_line(own, usual, scale, SIGMAS)
    track = next(iter(window.timeline.tracks.values()))
    end = bisect_left(track.calls, track.step_ends[window.steps[-1]], key=attrgetter("issued"))
    calls = (call.frames for call in track.calls[max(end - 256, 0) : end])
    if frames := own_frames(stack, {*own, *usual, *calls}):
        return frames
    # Several lines of the loop may lead to one, as a forward and a backward pass do.
    own, usual = ([outside_torch(each)[-1:] for each in side] for side in (own, usual))
    frames, its_excess = hot_line(own, usual, scale, SIGMAS)
    return frames if stack and its_excess >= MAJORITY * excess else ()


def awaits_device(stack: Stack) -> bool:
    """Tell whether a line is one at which a host that runs ahead waits, and so no cause."""
    return any(_AWAITS_DEVICE.search(frame.code) for frame in stack[:1])


def line_since(window: Window, ranks: Sequence[int], step: int) -> Stack:
    """Return where some ranks, or all, spend more time than they did before a step."""
    tracks = window.timeline.tracks
    ranks = [rank for rank in ranks or tracks if rank in tracks]
    before = [n for n in tracks[min(tracks)].step_ends if 2 < n < step]
    before = [n for n in before if all({n - 1, n} <= tracks[r].step_ends.keys() for r in ranks)]
    if len(before) < LEAST_STEPS or window.timeline.source == "device":
        return ()
    usual = [sample.frames for rank in ranks for sample in window.samples(rank, before)]
    stack = line_of(window, window.stacks(ranks), usual, len(window.steps) / len(before))
    return () if window.timeline.source == "launch" and awaits_device(stack) else stack


def late_at(window: Window, work: Sequence[float]) -> Stack:
    """Return the call before which most is saved, if the events take `work`."""
    lost: dict[Stack, float] = defaultdict(float)
    pending: dict[int, float] = defaultdict(float)
    for event, less in zip(window.events, work, strict=True):
        pending[event.rank] += event.work - less
        if event.call and pending[event.rank]:
            lost[event.call.frames] += pending.pop(event.rank)
    return max(lost, key=lost.__getitem__, default=())
