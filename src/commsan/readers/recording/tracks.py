"""Reads a rank's stored segments as a track of timed calls."""

from collections.abc import Sequence
from contextlib import suppress

from commsan.model.frames import Frame
from commsan.model.ops import ANY_SOURCE, Op
from commsan.model.tracks import Sample, TimedCall, Track
from commsan.readers.recording import stored
from commsan.readers.recording.slots import Decoder, Event
from commsan.readers.recording.unreduced import is_ddps_own
from commsan.readers.recording.waits import UnseenWaits, wait_began
from commsan.recorder import format

_MOST_SEGMENTS, _SEGMENTS_WITHOUT_STEPS = 8, 2
_Call = tuple[Op, tuple[Frame, ...], bool, bool]  # with: from a background thread, from DDP


def read_tracks(
    segments: Sequence[stored.Stored], first_step: int = 0, read_source: bool = False
) -> list[Track]:
    """Return a track for each unbroken run of segments, oldest first, by the host's wall clock.

    Calls before `first_step` may be left out.
    """
    readers: list[_TrackReader] = []
    next_slot = -1
    for segment in segments:
        with suppress(*stored.DAMAGE), stored.within_limits(segment):
            first, data = stored.slots_of(segment)
            if first != next_slot:
                readers.append(_TrackReader(first_step, read_source))
            readers[-1].feed(first, data)
            next_slot = first + len(data) // format.SLOT.size
    return [each.finish() for each in readers]


def last_track(
    segments: Sequence[stored.Stored], first_step: int, read_source: bool = False
) -> Track | None:
    """Return the latest track, from as few segments as reach back to `first_step`."""
    most = _MOST_SEGMENTS if first_step else _SEGMENTS_WITHOUT_STEPS
    start = max(len(segments) - 1, 0)
    while start > max(len(segments) - most, 0):
        if first_step and 0 < stored.opening_step(segments[start]) < first_step - 1:
            break
        start -= 1
    return next(reversed(read_tracks(segments[start:], first_step, read_source)), None)


class _TrackReader:
    def __init__(self, first_step: int, read_source: bool) -> None:
        self._decoder = Decoder(self._on_event, read_source, self._on_time)
        self._first_step = first_step
        self._track = Track(rank=-1)
        self._known: dict[tuple[int, int], _Call | None] = {}
        self._open: dict[int, TimedCall] = {}
        self._left_out: set[int] = set()
        self._unseen = UnseenWaits()
        self._unseen_calls: list[TimedCall] = []
        self._any_source: TimedCall | None = None
        self._active_at = 0

    def feed(self, first_slot: int, data: bytes) -> None:
        decoder, known, calls = self._decoder, self._known, self._track.calls
        for slot, kind, signature, stack, value, time in decoder.records(first_slot, data):
            if kind == format.CHECKPOINT:
                known.clear()
            elif decoder.step.number + 1 < self._first_step:
                continue
            elif kind > format.ISSUE_NATIVE:
                self._finish(kind, value, stack, time + decoder.clock_offset_ns)
            elif found := known.get((signature, stack)) or self._define(signature, stack):
                op, frames, is_background, is_ddps = found
                self._active_at = time = time + decoder.clock_offset_ns
                step = decoder.step.number
                call = TimedCall(op, value, frames, time, 0, 0, step, is_background)
                calls.append(call)
                if is_ddps and kind == format.ISSUE_NATIVE:
                    self._leave_to_ddp(call)
                self._open[slot] = call

    def finish(self) -> Track:
        track = self._track
        track.rank = self._decoder.rank
        track.calls = [call for call in track.calls if id(call) not in self._left_out]
        return track

    def _define(self, signature: int, stack: int) -> _Call | None:
        op, frames = self._decoder.template(signature), self._decoder.frames(stack)
        outermost = self._decoder.whole_stack(stack)[-1:]
        is_background = any(frame.file.endswith("/threading.py") for frame in outermost)
        found = (op, frames, is_background, is_ddps_own(frames)) if op else None
        self._known[signature, stack] = found
        return found

    def _finish(self, kind: int, slot: int, waited: int, time: int) -> None:
        self._active_at = time
        call = self._open.pop(slot, None)
        if call is None:
            return
        if kind == format.DONE:
            call.wait_began, call.ended = wait_began(waited, call.issued, time), time
            # A receive from any source is recorded again as it ends, under its sender.
            first, self._any_source = self._any_source, None
            if call.op.peer == ANY_SOURCE:
                self._any_source = call
            elif first and call.op.kind == "recv" and call.frames == first.frames:
                first.op, first.seq = call.op, call.seq
                self._left_out.add(id(call))
        elif kind == format.FAILED:
            call.failed = time
        elif kind == format.HANDED_OVER:
            self._leave_to_ddp(call)
        elif kind == format.REFUSED:
            self._left_out.add(id(call))

    def _leave_to_ddp(self, call: TimedCall) -> None:
        if not self._unseen.is_pending:
            self._unseen_calls = []
        self._unseen.is_pending = True
        self._unseen_calls.append(call)

    def _on_event(self, event: Event) -> None:
        if event["event"] == "mark" and event["kind"] == "backward":
            self._unseen.drop()

    def _on_time(self, kind: int, flags: int, stack: int, value: int, time: int) -> None:
        track, time = self._track, time + self._decoder.clock_offset_ns
        if kind == format.SAMPLE:
            track.samples.append(self._decoder.sample(flags, stack, value, time))
            return
        if self._unseen.end(kind):
            for call in self._unseen_calls:
                if not call.ended:
                    call.wait_began, call.ended = self._active_at, time
            _forget_lines(track.samples, self._active_at)
        if kind == format.STEP_ENDED and value + 1 >= self._first_step:
            track.step_ends.setdefault(value, time)


def _forget_lines(samples: list[Sample], since: int) -> None:
    for at in reversed(range(len(samples))):
        if samples[at].time < since:
            break
        samples[at] = samples[at]._replace(frames=())
