"""Reads the stored times of a rank's kernels as a track."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from commsan.model.tracks import TimedCall, Track
from commsan.readers.recording import stored
from commsan.readers.recording.device_kernels import DeviceSteps, Kernel, KernelDecoder
from commsan.recorder import format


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
    """`host` is the same rank's track, which gives the steps and the samples.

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
    for kernel in kernels:
        if ended := steps.end_before(kernel):
            step_ends[ended[0]] = ended[1] + shift
        over = bisect_left(times, kernel.launched)
        step = host_ends[over - 1][0] + 1 if over else host_ends[0][0] if host_ends else 0
        began, end = kernel.began + shift, kernel.ended + shift
        calls.append(TimedCall(kernel.op, kernel.seq, kernel.frames, began, began, end, step))
    calls.sort(key=lambda call: (call.issued, call.seq))
    return Track(
        rank=host.rank,
        host=host.host,
        clock=f"device {host.rank}",
        calls=calls,
        step_ends=step_ends,
        samples=host.samples,
    )
