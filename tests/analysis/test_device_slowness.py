"""Worlds on NCCL whose hosts are alike, judged by the written times of their kernels."""

from collections import Counter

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
from commsan.readers.recording.device_kernels import Kernel
from commsan.readers.recording.device_pace import DevicePace
from commsan.readers.recording.device_tracks import device_track
from commsan.readers.recording.pace import PaceReader
from commsan.readers.recording.slots import Decoder
from commsan.recorder import format

MS, STEPS, KEY = 1_000_000, 40, "libnccl/a"
LOOP = Frame("train.py", 30, "main")


class Job:
    """Each step is some work and an all_reduce of 10 ms. The hosts run far ahead."""

    def __init__(self, size, work_ms, gather_in=0):
        self.kernels = {rank: [] for rank in range(size)}
        self.samples, self.fetched, self._counts, self._now = {}, set(), Counter(), 0
        for step in range(1, STEPS + 1):
            starts = [self._now + work_ms(rank, step) * MS for rank in range(size)]
            self._now = max(starts) + 10 * MS
            for rank, began in enumerate(starts):
                self._add(rank, step, began, "all_reduce")
            for rank in range(1, size) if step == gather_in else ():
                self._now += MS
                self._add(rank, step, self._now - MS, "send", 0)
                self._add(0, step, self._now - MS, "recv", rank)
        self.summaries = [self._summary(rank) for rank in range(size)]

    def _add(self, rank, step, began, kind, peer=None):
        op = Op(rank=rank, index=0, group=KEY, kind=kind, seq=None, peer=peer, backend="libnccl")
        self._counts[rank, peer] += 1
        timer = (1 + rank) * 10**12
        times = step * MS, self._now, timer + began, timer + self._now
        self.kernels[rank].append(Kernel(op, self._counts[rank, peer], (LOOP,), *times, False))

    def _summary(self, rank):
        host, size = PaceReader(Decoder(lambda event: None)), len(self.kernels)
        for step in range(1, STEPS + 1):
            host.take_time(format.STEP_ENDED, 0, 0, step, step * MS + 1, 0)
        device = DevicePace(host)
        for kernel in self.kernels[rank]:
            device.take(kernel)
        times = KernelTimes(recording="", count=STEPS, pace=device.summary(0))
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


def slow(*ranks):
    return lambda rank, step: 190 if rank in ranks else 90


def test_a_large_worlds_slow_device_is_among_the_few_that_are_read():
    job = Job(300, slow(217))

    assert job.verdict() == [("rank", (217,), 2.0)]
    assert job.timing.source == "device" and len(job.fetched) <= 128


def test_evenly_slow_devices_are_no_finding():
    job = Job(4, lambda rank, step: 190 + (rank * 7 + step * 3) % 5)

    assert (job.verdict(), job.timing.source) == ([], "device")


def test_the_messages_of_a_gather_make_no_pipeline():
    assert Job(4, slow(2), gather_in=1).verdict() == [("rank", (2,), 2.0)]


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


def test_a_devices_pause_has_the_line_of_its_hosts():
    job = Job(4, lambda rank, step: 1090 if rank == 1 and step % 10 == 0 else 90)
    line = Frame("train.py", 44, "main", "save(model)")
    pauses = [Pause(step=step, extra_s=0.9, frames=(line,), branch=line) for step in (10, 20, 30)]
    job.change(1, pace=replace(job.summaries[1].pace, pauses=tuple(pauses)))

    assert [each[:2] for each in job.verdict()] == [("pause", (1,))]
    assert job.findings[0].sites[0].line == 44
