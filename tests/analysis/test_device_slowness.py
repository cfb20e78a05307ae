"""Worlds on NCCL whose hosts are alike, judged by the written times of their kernels."""

from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from commsan.analysis.recordings.slowness import SlownessReview
from commsan.analysis.recordings.worlds import recorded_worlds
from commsan.model.frames import Frame
from commsan.model.lanes import GRAPH_REPLAYS, LaneKey
from commsan.model.ops import Op
from commsan.model.pace import Pause
from commsan.model.recording import (
    Communicator,
    KernelTimes,
    Lane,
    NcclCalls,
    NodeState,
    RankSummary,
)
from commsan.model.tracks import Sample, Track
from commsan.readers.recording import limits
from commsan.readers.recording.device_kernels import Kernel
from commsan.readers.recording.device_pace import DevicePace
from commsan.readers.recording.device_tracks import device_track
from commsan.readers.recording.pace import PaceReader
from commsan.readers.recording.slots import Decoder
from commsan.readers.source import Unreadable
from commsan.recorder import format

MS, STEPS, KEY = 1_000_000, 40, "libnccl/a"
LOOP = Frame("train.py", 30, "main")


# A step: milliseconds of work, launches of an all_reduce, and waits for the nth last of them.
LAUNCH, WAIT, WAIT_BEFORE = "launch", -1, -2
ONE_CALL = (90, LAUNCH, WAIT)
SCHEDULES = {
    "tensor parallel": (30, LAUNCH, WAIT) * 10,
    "buckets": (100, *(20, LAUNCH) * 10, WAIT),
    "prefetching": (8, LAUNCH, *(LAUNCH, WAIT_BEFORE, 30) * 20, WAIT, 30),
}


class Job:
    """Each device computes on one stream, and runs kernels of 10 ms on another.

    `slowness` gives what a rank's work in a step is multiplied by. The hosts run far ahead.
    """

    def __init__(self, size, slowness, schedule=ONE_CALL, gather_in=0, flags=0, late_ms=None):
        self._flags = flags
        self.kernels = {rank: [] for rank in range(size)}
        self.samples, self.fetched, self._counts, self._now = {}, set(), Counter(), 0
        reached, ends = [0] * size, []
        for step in range(1, STEPS + 1):
            factors = [slowness(rank, step) for rank in range(size)]
            reached = [time + (late_ms or {}).get(r, 0) * MS for r, time in enumerate(reached)]
            for part in schedule:
                if part == LAUNCH:
                    starts = [max(each, self._now) for each in reached]
                    self._now = max(starts) + 10 * MS
                    ends.append(self._now)
                    for rank, began in enumerate(starts):
                        self._add(rank, step, began, "all_reduce")
                elif part < 0:
                    reached = [max(each, ends[part]) for each in reached]
                else:
                    reached = [
                        t + int(part * MS * f) for t, f in zip(reached, factors, strict=True)
                    ]
            for rank in range(1, size) if step == gather_in else ():
                self._now += MS
                self._add(rank, step, self._now - MS, "send", 0)
                self._add(0, step, self._now - MS, "recv", rank)
        self.took = self._now
        self.summaries = [self._summary(rank) for rank in range(size)]

    def _add(self, rank, step, began, kind, peer=None):
        op = Op(rank=rank, index=0, group=KEY, kind=kind, seq=None, peer=peer, backend="libnccl")
        self._counts[rank, peer] += 1
        timer = (1 + rank) * 10**12
        times = step * MS, self._now, timer + began, timer + self._now
        self.kernels[rank].append(
            Kernel(op, self._counts[rank, peer], (LOOP,), *times, self._flags)
        )

    def _summary(self, rank):
        host, size = PaceReader(Decoder(lambda event: None)), len(self.kernels)
        for step in range(1, STEPS + 1):
            host.take_time(format.STEP_ENDED, 0, 0, step, step * MS + 1, 0)
        device = DevicePace(host)
        for kernel in self.kernels[rank]:
            device.take(kernel)
        times = KernelTimes(recording="", count=len(self.kernels[rank]), pace=device.summary(0))
        communicators = (Communicator(key=KEY, rank=rank, size=size, is_torchs=True),)
        return RankSummary(
            recording=str(rank),
            rank=rank,
            size=size,
            address="",
            lanes=(Lane(key=LaneKey("0"), count=STEPS, backend="nccl"),),
            pace=host.summary(STEPS * MS),
            nccl=NcclCalls(recording="", communicators=communicators, kernels=times),
        )

    def change(self, rank, **fields):
        self.summaries[rank] = replace(self.summaries[rank], **fields)

    def _fetch(self, node, summary, first_step, source):
        rank, ends = summary.rank, {step: step * MS + 1 for step in range(1, STEPS + 1)}
        self.fetched.add(rank)
        host = Track(rank=rank, step_ends=ends, samples=self.samples.get(rank, []))
        return device_track(self.kernels[rank], host, 0) if source == "device" else host

    def verdict(self):
        node = NodeState(node="node", run="", started_ns=0, ranks=tuple(self.summaries))
        review = SlownessReview(self._fetch)
        self.findings = review.update(*recorded_worlds([node]), 0.0, True, False)
        self.timing = review.timing
        return [(f.slowness.kind, f.ranks, round(f.slowness.gain, 2)) for f in self.findings]


def slow(*ranks, factor=190 / 90):
    return lambda rank, step: factor if rank in ranks else 1


def test_a_large_worlds_slow_device_is_among_the_few_that_are_read():
    job = Job(300, slow(217))

    assert job.verdict() == [("rank", (217,), 2.0)]
    assert job.timing.source == "device" and len(job.fetched) <= 128


@pytest.mark.parametrize("factor", [1.2, 3])
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_the_gain_is_that_of_a_job_without_the_slow_device(schedule, factor):
    job = Job(4, slow(2, factor=factor), schedule)

    ((kind, ranks, gain),) = job.verdict()
    assert (kind, ranks) == ("rank", (2,))
    # The slow device's own work beside its kernels is not seen either.
    assert 0.8 <= gain / (job.took / Job(4, slow(), schedule).took) <= 1.1


@pytest.mark.parametrize("name", ["buckets", "prefetching"])
def test_a_small_lead_is_not_counted_again_at_each_kernel(name):
    assert Job(4, slow(), SCHEDULES[name], late_ms={2: 9}).verdict() == []


def test_on_the_default_stream_every_delay_counts():
    schedule, flags = SCHEDULES["tensor parallel"], format.ON_DEFAULT_STREAM
    job = Job(4, slow(2, factor=2), schedule, flags=flags, late_ms={0: 30, 1: 30, 3: 30})

    assert job.verdict() == [("rank", (2,), round(700 / 430, 2))]


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_devices_that_differ_by_a_few_percent_are_no_finding(schedule):
    chance = Random(0)
    job = Job(4, lambda rank, step: 1 + rank / 100 + chance.uniform(0, 0.05), schedule)

    assert (job.verdict(), job.timing.source) == ([], "device")


def test_the_messages_of_a_gather_make_no_pipeline():
    assert Job(4, slow(2), gather_in=20).verdict() == [("rank", (2,), 2.0)]


def test_with_graphs_the_steps_are_inferred():
    job = Job(4, slow(2))
    job.change(0, unseen=(GRAPH_REPLAYS,))

    assert job.verdict() == [("rank", (2,), 2.0)] and job.timing.is_inferred


@pytest.mark.parametrize("lack", ["times", "own id"])
def test_the_hosts_times_serve_where_a_device_cannot_be_matched(lack):
    job = Job(4, slow(2))
    own, other = job.summaries[3].nccl, job.summaries[0].nccl
    job.change(3, nccl=replace(own, kernels=None) if lack == "times" else other)

    assert (job.verdict(), job.timing.source) == ([], "launch")


@pytest.mark.parametrize(("code", "line"), [("batch = decode(path)", 12), ("loss.item()", 30)])
def test_a_line_is_blamed_unless_the_host_only_waits_there_for_its_device(code, line):
    job = Job(4, slow(2))
    for rank in range(4):
        inner = Frame("train.py", 12, "step", code) if rank == 2 else Frame("train.py", 9, "step")
        job.samples[rank] = [Sample(number, (inner, LOOP)) for number in range(50)]

    assert job.verdict() == [("rank", (2,), 2.0)]
    assert job.findings[0].sites[0].line == line


def test_a_state_with_impossible_times_of_a_device_is_refused():
    summary = Job(2, slow()).summaries[0]
    kernels = replace(summary.kernels, pace=replace(summary.kernels.pace, stride=0))
    damaged = replace(summary, nccl=replace(summary.nccl, kernels=kernels))

    limits.check_state(NodeState(node="node", run="", started_ns=0, ranks=(summary,)))
    with pytest.raises(Unreadable, match="step times"):
        limits.check_state(NodeState(node="node", run="", started_ns=0, ranks=(damaged,)))


def test_a_devices_pause_has_the_line_of_its_hosts():
    job = Job(4, lambda rank, step: 12 if rank == 1 and step % 10 == 0 else 1)
    line = Frame("train.py", 44, "main", "save(model)")
    pauses = [Pause(step=step, extra_s=0.9, frames=(line,), branch=line) for step in (10, 20, 30)]
    job.change(1, pace=replace(job.summaries[1].pace, pauses=tuple(pauses)))

    assert [each[:2] for each in job.verdict()] == [("pause", (1,))]
    assert job.findings[0].sites[0].line == 44
