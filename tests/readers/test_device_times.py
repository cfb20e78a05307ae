"""Written records of kernels, read as tracks and as a device's pace."""

import json
import random

import pytest
from msgspec.structs import replace

from commsan.model.frames import Frame
from commsan.model.ops import Op
from commsan.model.pace import PACKED, Pace
from commsan.model.tracks import Sample, TimedCall, Track
from commsan.readers.recording import stored
from commsan.readers.recording.device_kernels import Kernel
from commsan.readers.recording.device_pace import DevicePace
from commsan.readers.recording.device_tracks import device_track, last_kernels
from commsan.readers.recording.pace import PaceReader
from commsan.readers.recording.slots import Decoder
from commsan.recorder import format

OP = Op(rank=0, index=0, group="libnccl/1", kind="all_reduce", seq=None)
TIMER, WALL = 10**15, 10**18


def kernel(launched, began, ended, seq=1, may_be_replayed=False):
    """All three are by the host's clock, from which the GPU's timer is far."""
    times = launched, ended + seq, TIMER + began, TIMER + ended
    return Kernel(OP, seq, (), *times, may_be_replayed)


def pace_of(host_ends, kernels):
    host = PaceReader(Decoder(lambda event: None))
    for number, time in host_ends:
        host.take_time(format.STEP_ENDED, 0, 0, number, time, 0)
    pace = DevicePace(host)
    for each in kernels:
        pace.take(each)
    return pace.summary(WALL)


def segment(first, numbers):
    signature = {"event": "signature", "id": 7, "group": OP.group, "kind": OP.kind}
    text, size = json.dumps(signature).encode(), format.TEXT_BYTES
    parts = [text[at : at + size] for at in range(0, len(text), size)]
    kinds = [format.TEXT_START, *[format.TEXT_MORE] * (len(parts) - 2), format.TEXT_END]
    slots = [(format.SLOT, format.CHECKPOINT, 0, 0, 0, 0, 0)]
    slots += [(format.TEXT, kind, len(part), part) for kind, part in zip(kinds, parts, strict=True)]
    for number in numbers:
        slots.append((format.SLOT, format.KERNEL_LAUNCHED, 0, 7, 0, number, number * 10_000))
        slots.append((format.SLOT, format.KERNEL_RAN, 0, 3, 0, TIMER, TIMER + number))
    packed = [form.pack(*fields, stamp) for stamp, (form, *fields) in enumerate(slots, first + 1)]
    header = stored.HEADER.pack(stored.SEGMENT_MAGIC, format.VERSION, first)
    return header + b"".join(packed), first + len(slots)


def test_a_host_that_runs_ahead_gives_each_kernel_its_step():
    host = Track(rank=3, step_ends={4: WALL + 25, 5: WALL + 45}, samples=[Sample(WALL, ())])
    kernels = [kernel(10 * n, 1000 * n, 1000 * n + 100, n) for n in (1, 2, 4, 3, 5)]

    track = device_track(kernels, host, WALL)

    start = WALL + 1  # the quickest news of a kernel's end took 1 ns
    assert [(c.seq, c.step, c.issued - start, c.ended - start) for c in track.calls] == [
        (n, step, 1000 * n, 1000 * n + 100) for n, step in enumerate((4, 4, 5, 5, 6), 1)
    ]
    assert all(call.wait_began == call.issued for call in track.calls)
    assert track.step_ends == {4: start + 2100, 5: start + 4100}
    assert (track.rank, track.samples) == (3, host.samples)
    assert track.clock != device_track(kernels, Track(rank=2), WALL).clock


def test_replays_are_given_no_steps():
    ends = [(n, 10 * n + 5) for n in range(1, 9)]
    plain, replayed = (
        [kernel(10 * n, 1000 * n, 1000 * n + 100, n, is_replay) for n in range(1, 9)]
        for is_replay in (False, True)
    )

    track = device_track(replayed, Track(rank=0, step_ends=dict(ends)), 0)

    assert (track.step_ends, {call.step for call in track.calls}) == ({}, {0})
    assert pace_of(ends, replayed) == Pace(active_s=7100e-9, long_waits_s=800e-9)
    assert pace_of(ends, plain).step == 7


def test_kernels_at_the_start_alone_say_nothing_of_a_job():
    ends = [(n, 10 * n + 5) for n in range(1, 9)]

    assert pace_of(ends, [kernel(10 * n, 1000 * n, 1000 * n + 100) for n in (1, 2, 3)]) is None


def test_a_kernel_without_a_line_takes_that_of_the_like_call_just_before():
    lines = [(Frame("train.py", line, "main"),) for line in (1, 2, 3)]
    ops = [replace(OP, backend="nccl"), replace(OP, backend="gloo")]
    ops.append(replace(OP, backend="nccl", kind="broadcast"))
    calls = [TimedCall(op, 1, lines[n], WALL + 10 * n + 10) for n, op in enumerate(ops)]
    kernels = [kernel(n, 100 * n, 100 * n + 1) for n in (5, 15, 25, 35)]

    track = device_track(kernels, Track(rank=0, calls=calls), WALL)

    assert [call.frames for call in track.calls] == [(), lines[0], lines[0], ()]


@pytest.mark.parametrize("seed", range(20))
def test_kernels_that_overlap_block_the_device_once(seed):
    chance = random.Random(seed)
    kernels, blocked = [kernel(0, 0, 100)], []
    for step in range(1, 6):
        starts = [100 * step + chance.randrange(90) for _ in range(chance.randrange(8))]
        spans = [(start, start + chance.randrange(11)) for start in starts]
        spans.append((100 * step + 99, 100 * step + 100))
        chance.shuffle(spans)
        kernels += [kernel(step * 2, *span) for span in spans]
        blocked.append(len({time for span in spans for time in range(*span)}))
    twice = [(step + 1, step * 2 + 1) for step in range(6) for _ in range(2)]  # two optimizers

    pace = pace_of(twice, [*kernels, kernel(99, 700, 701)])

    assert (pace.first_step, pace.step, pace.ended_ns) == (2, 6, WALL + 601)
    times = [
        (round(took * 1e9), round(blocked * 1e9))
        for _, took, blocked, *_ in PACKED.iter_unpack(pace.recent)
    ]
    assert times == [(100, each) for each in blocked]


def test_only_the_last_unbroken_run_of_segments_is_read():
    first, end = segment(0, (1, 2))
    second, end = segment(end + 100, (5, 6))
    third, end = segment(end, (7, 8))

    def numbers(segments, since=0, most=8):
        return [each.seq for each in last_kernels(segments, since, most)]

    assert numbers([first, second, third]) == [5, 6, 7, 8]
    assert numbers([first, second, third], since=63_000) == [6, 7, 8]
    assert numbers([second, third], most=1) == numbers([second, b"damaged", third]) == [7, 8]
    assert numbers([second, third[: -format.SLOT.size]]) == [5, 6, 7]
