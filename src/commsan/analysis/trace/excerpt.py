"""The part of one rank's records that a trace shows."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from commsan.analysis.recordings.direct_calls import with_global_ranks
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.analysis.trace.steps import StepSpan, extent, step_spans
from commsan.model.backends import traits_of
from commsan.model.lanes import owning_group
from commsan.model.ops import ANY_SOURCE, Op
from commsan.model.ranges import Ranges
from commsan.model.recording import RankSummary, RecordedGroup
from commsan.model.tracks import Sample, TimedCall, Track

# Takes a node, a recording, and the steps or else how many of the last calls are wanted. Returns
# tracks that hold at least those, and whether they go on to the recording's end.
ReadExcerpt = Callable[[str, str, Ranges | None, int | None], tuple[list[Track], bool]]

_LONGEST_QUIET_S = 1e8


@dataclass(eq=False)
class Excerpt:
    """Times are nanoseconds by the rank's host's clock."""

    world: RecordedWorld
    summary: RankSummary
    groups: dict[str, RecordedGroup]  # with those that span worlds, which `summary` lacks
    calls: list[TimedCall] = field(default_factory=list)  # in the order of their issue
    steps: list[StepSpan] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    breaks: list[tuple[int, int]] = field(default_factory=list)  # where records are missing
    has_records: bool = False
    end: int = 0  # of the recording, or 0 if the excerpt stops before that
    cut_at: int = 0  # what came before was left out for its size
    unfinished: set[int] = field(default_factory=set)  # the `id`s of calls
    offset: int | None = None  # what to subtract for the common clock, where that is known

    @property
    def is_empty(self) -> bool:
        return not self.calls and not self.steps

    @property
    def start(self) -> int:
        firsts = [*(c.issued for c in self.calls[:1]), *(s.start for s in self.steps[:1])]
        return min([*firsts, *(each.time for each in self.samples[:1])])

    @property
    def runs_ahead(self) -> bool:
        """Tell whether some of its calls only queue work on a device."""
        return any(traits_of(each).runs_ahead for each in {c.op.backend for c in self.calls})

    def place_in(self, op: Op) -> int | None:
        """Return the rank's number in a group that spans worlds, by which its peers know it."""
        group = self.groups.get(owning_group(op.group))
        return group.member if group else None

    def cut(self, time: int) -> None:
        """Leave out what came before a moment, but for the calls that never finished."""
        self.cut_at = time
        self.calls = [c for c in self.calls if c.issued >= time or id(c) in self.unfinished]
        self.samples = [each for each in self.samples if each.time >= time]
        self.breaks = [(max(start, time), end) for start, end in self.breaks if end > time]
        self.steps = [each for each in self.steps if each.end > time]
        if self.steps and (first := self.steps[0]).start < time:
            name = first.name if "(" in first.name else f"{first.name} (only its end)"
            self.steps[0] = first._replace(start=time, name=name)


def excerpt_of(
    world: RecordedWorld, rank: int, read: ReadExcerpt, steps: Ranges | None, most: int | None
) -> Excerpt:
    """Read a rank's steps, or all that is stored. It may hold more than the `most` calls needed."""
    summary, node = world.ranks[rank], world.nodes[rank]
    whole = next(each for each in node.ranks if each.recording == summary.recording)
    excerpt = Excerpt(world, summary, {group.key: group for group in whole.groups})
    tracks, is_latest = read(node.node, summary.recording, steps, most)
    direct: list[Track] = []
    if summary.nccl and summary.nccl.recording == summary.recording:
        direct = tracks
    elif summary.nccl:  # its ring knows no steps
        direct, _ = read(node.node, summary.nccl.recording, None, None if steps else most)
    excerpt.has_records = not is_latest or any(each.rank >= 0 for each in tracks)
    timed = [(track, times) for track in tracks if (times := extent(track))]
    end = _end_of(summary, [*tracks[-1:], *direct[-1:]]) if is_latest else None
    for track, _ in timed:
        excerpt.steps += step_spans(track, summary, end if track is timed[-1][0] else None)
        excerpt.samples += track.samples
        excerpt.calls += track.calls if tracks is not direct else []
    excerpt.calls += with_global_ranks((c for each in direct for c in _launched(each)), whole)
    excerpt.calls.sort(key=lambda call: call.issued)
    excerpt.end = end or 0
    if steps:
        _keep_steps(excerpt, steps)
    else:
        excerpt.breaks = [(a[1], b[0]) for (_, a), (_, b) in pairwise(timed) if a[1] < b[0]]
    return excerpt


def _launched(track: Track) -> list[TimedCall]:
    """Let messages begin when NCCL was called, in place of the record that stood for them.

    The plugin learns their peers only at the launch, which may first have to connect.
    """
    calls: list[TimedCall] = []
    standing: dict[str, TimedCall] = {}  # by communicator
    for call in track.calls:
        if call.op.peer == ANY_SOURCE:
            standing[call.op.group] = call
            continue
        before = standing.get(call.op.group)
        if before and call.issued > before.ended:
            del standing[call.op.group]
        elif before and call.op.is_p2p:
            call.issued = call.wait_began = before.issued
        calls.append(call)
    return calls + [call for call in standing.values() if not call.ended]


def _end_of(summary: RankSummary, tracks: Sequence[Track]) -> int:
    """Return when the rank was last seen. One that waits may have written nothing for long."""
    times = [found[1] for track in tracks if (found := extent(track))]
    if summary.ending:
        times.append(summary.ending.time_ns)
    elif summary.recent and 0 < summary.quiet_s < _LONGEST_QUIET_S:
        times.append((summary.recent[-1].time_ns or 0) + int(summary.quiet_s * 1e9))
    return max(times, default=0)


def _keep_steps(excerpt: Excerpt, steps: Ranges) -> None:
    every, ends = excerpt.steps, [each.end for each in excerpt.steps]

    def is_kept(time: int) -> bool:
        at = bisect_left(ends, time)
        return at < len(every) and every[at].start <= time and every[at].number in steps

    excerpt.calls = [call for call in excerpt.calls if is_kept(call.issued)]
    excerpt.samples = [each for each in excerpt.samples if is_kept(each.time)]
    excerpt.steps = [each for each in every if each.number in steps]
