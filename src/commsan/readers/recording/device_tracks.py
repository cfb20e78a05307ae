"""Reads the stored times of a rank's kernels as a track."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

from commsan.model.backends import traits_of
from commsan.model.frames import Frame
from commsan.model.recording import KernelTimes
from commsan.model.tracks import TimedCall, Track
from commsan.readers.recording import stored
from commsan.readers.recording.device_kernels import DeviceSteps, Kernel, KernelDecoder
from commsan.recorder import format

_MOST_SEGMENTS, _SEGMENTS_WITHOUT_STEPS = 8, 2


def last_device_track(
    files: Mapping[str, stored.Stored], times: KernelTimes, host: Track, read_source: bool = False
) -> Track:
    """Return the track of a rank's device, as far back as the steps in its host's track."""
    since = min(host.step_ends.values(), default=times.clock_offset_ns) - times.clock_offset_ns
    most = _MOST_SEGMENTS if times.pace and times.pace.totals else _SEGMENTS_WITHOUT_STEPS
    kernels = last_kernels(stored.segments_of(files, times.recording), since, most, read_source)
    return device_track(kernels, host, times.clock_offset_ns)


def last_kernels(
    segments: Sequence[stored.Stored], since: int, most: int, read_source: bool = False
) -> list[Kernel]:
    """Return an unbroken run of the last kernels, from at most `most` segments.

    Those launched before `since`, by the host's monotonic clock, may be left out.
    """
    kernels: list[Kernel] = []
    later_first = None
    for segment in reversed(segments[-most:]):
        decoder, is_joined = KernelDecoder(read_source), False
        with suppress(*stored.DAMAGE), stored.within_limits(segment):
            first, data = stored.slots_of(segment)
            decoder.feed(first, data)
            is_joined = later_first in (None, first + len(data) // format.SLOT.size)
        if not is_joined:
            break
        kernels[:0], later_first = decoder.kernels, first
        if kernels and kernels[0].reported < since:
            break
    return [kernel for kernel in kernels if kernel.reported >= since]


def device_track(kernels: Sequence[Kernel], host: Track, clock_offset_ns: int) -> Track:
    """`host` is the same rank's track, which gives the steps, the samples and missing lines.

    The GPU's times are moved by one amount, to lie beside the host's. Groups and peers stay the
    communicators'.
    """
    lag = min((kernel.reported - kernel.ended for kernel in kernels), default=0)
    shift = lag + clock_offset_ns
    host_ends = [(number, time - clock_offset_ns) for number, time in host.step_ends.items()]
    if any(kernel.may_be_replayed for kernel in kernels):
        host_ends = []
    steps, times = DeviceSteps(deque(host_ends)), [time for _, time in host_ends]
    step_ends, calls = {}, []
    launches = [call for call in host.calls if traits_of(call.op.backend).runs_ahead]
    for kernel in kernels:
        if ended := steps.end_before(kernel):
            step_ends[ended[0]] = ended[1] + shift
        over = bisect_left(times, kernel.launched)
        step = host_ends[over - 1][0] + 1 if over else host_ends[0][0] if host_ends else 0
        began, end = kernel.began + shift, kernel.ended + shift
        frames = kernel.frames or _callers_frames(kernel, launches, clock_offset_ns)
        fields = kernel.op, kernel.seq, frames, began, began, end, step
        calls.append(TimedCall(*fields, may_overlap=kernel.may_overlap))
    calls.sort(key=lambda call: (call.issued, call.seq))
    return Track(
        rank=host.rank,
        host=host.host,
        clock=f"device {host.rank}",
        calls=calls,
        step_ends=step_ends,
        samples=host.samples,
    )


def _callers_frames(
    kernel: Kernel, calls: Sequence[TimedCall], clock_offset_ns: int
) -> tuple[Frame, ...]:
    """Autograd's thread has no Python frames, but the call just before the launch has a line."""
    after = bisect_right(calls, kernel.launched + clock_offset_ns, key=lambda call: call.issued)
    is_same = after and not kernel.may_be_replayed and calls[after - 1].op.kind == kernel.op.kind
    return calls[after - 1].frames if is_same else ()
