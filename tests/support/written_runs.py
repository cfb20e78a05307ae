"""Runs' folders written by hand, and a clock that moves only when their reader sleeps."""

import os

import pytest
from msgspec.structs import replace

from commsan.api import status as api
from commsan.model.finding import Finding
from commsan.model.frames import Frame
from commsan.model.lanes import LaneKey
from commsan.model.ops import Op
from commsan.model.pace_log import PaceLog
from commsan.model.recording import (
    ANY_TAG,
    Ending,
    Lane,
    LeaderMessage,
    NodeState,
    RankSummary,
    RecordedGroup,
    RecordedThread,
    lane_of,
)
from commsan.model.steps import StepSummary
from commsan.readers.recording import live, stored
from commsan.readers.recording.reader import BIRTH_FILE, BIRTH_MAGIC

NOW = 1_800_000_000.0
TRAINING = (Frame("/job/train.py", 20, "main", "dist.all_reduce(loss)"),)
LOADING = (Frame("/job/data.py", 14, "load_batch", "return queue.get()"),)
ERROR = Finding(
    cause="process.exception", severity="error", certainty="proven", summary="it raised", ranks=(1,)
)


def rank(number, size=4, calls=40, **fields):
    """A rank that has ended one step for each of its calls."""
    group = RecordedGroup(
        key="0",
        name="0",
        description="dp",
        ranks=((0, size, 1),),
        backends={"cpu": "gloo"},
        timeout_s=1800,
    )
    usual = {
        "host": f"node{number // 2}",
        "is_fresh": True,
        "groups": (group,),
        "lanes": (Lane(key=LaneKey("0"), count=calls, finished=calls, backend="gloo"),),
        "steps": StepSummary(step=calls, is_over=True),
    }
    return RankSummary(
        recording=f"r{number}", rank=number, size=size, address="a:1", **usual | fields
    )


def waiting(number, size=4, seconds=3.0, **op):
    call = {"group": "0", "kind": "all_reduce", "seq": 41, "backend": "gloo", "frames": TRAINING}
    call = Op(rank=number, index=99, **call | op)
    lane = Lane(key=lane_of(call), count=call.seq, finished=call.seq - 1, backend="gloo", last=call)
    in_order = replace(lane, key=lane.key._replace(tag=ANY_TAG))
    return rank(
        number,
        size,
        lanes=(lane, in_order) if call.is_p2p else (lane,),
        recent=(call,),
        threads=(RecordedThread(is_main=True, frames=TRAINING, waiting=(call,)),),
        is_sampled=True,
        quiet_s=seconds,
        waited_s=seconds,
    )


def loading(number, size=4, seconds=3.0):
    threads = (RecordedThread(is_main=True, frames=LOADING),)
    return rank(number, size, threads=threads, is_sampled=True, quiet_s=seconds, waited_s=seconds)


def ended(number, size=4, **fields):
    return rank(number, size, ending=Ending(how="exited", time_ns=0), **fields)


def paced(number, size, steps):
    """`steps` has the seconds that each took, and those of them spent waiting."""
    log, now = PaceLog(), 10**9
    for step, (took_s, waited_s) in enumerate(steps, 1):
        now += round(took_s * 1e9)
        log.add_wait(round(waited_s * 1e9))
        log.end_step(step, now)
    return rank(number, size, len(steps), pace=log.summary())


class Clock:
    """Stands for the module `time`. Each sleep runs what is in `meanwhile`."""

    def __init__(self):
        self.passed = 0.0
        self.meanwhile = []

    def monotonic(self):
        return self.passed

    def time(self):
        return NOW + self.passed

    def sleep(self, seconds):
        self.passed += seconds
        assert self.passed < 3600, "it never ends"
        for action in self.meanwhile:
            action()

    def every(self, seconds, action):
        due = [self.passed + seconds]

        def when_due():
            if self.passed >= due[0]:
                due[0] += seconds
                action()

        self.meanwhile.append(when_due)


class WrittenRun:
    """Its files' times are `ahead_s` ahead of the reader's clock."""

    def __init__(self, out, clock, name="run-1", ahead_s=0.0):
        self.out, self.path, self.clock, self.ahead_s = out, out / name, clock, ahead_s
        self.states = {}
        self.write(self.path / BIRTH_FILE, BIRTH_MAGIC + b"{}")

    def write(self, path, data):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (self.clock.time() + self.ahead_s,) * 2)

    def state_file(self, node):
        return self.path / f"{node}{stored.NODE_SUFFIX}" / stored.STATE_FILE

    def node(self, name, ranks, **fields):
        self.states[name] = NodeState(
            node=name, run=self.path.name, started_ns=1, ranks=tuple(ranks), **fields
        )
        self.beat(name)

    def beat(self, *names):
        for name in names or self.states:
            state = self.states[name] = replace(self.states[name], beat=self.states[name].beat + 1)
            self.write(self.state_file(name), stored.encode(state))

    def verdict(self, node="a", lowest_rank=0, **fields):
        message = LeaderMessage(lowest_rank=lowest_rank, beat=1, **fields)
        self.write(self.path / f"{node}{stored.VERDICT_SUFFIX}", stored.encode(message))

    def starting(self, node, **fields):
        message = LeaderMessage(lowest_rank=0, beat=1, **fields)
        self.write(self.out / f".{node}{stored.STARTING_SUFFIX}", stored.encode(message))

    def with_ranks(self, ranks, **fields):
        """Put the first half of them on node "a", which leads, and the rest on "b"."""
        self.node("a", ranks[: len(ranks) // 2], **fields)
        self.node("b", ranks[len(ranks) // 2 :], **fields)
        self.verdict()
        return self


@pytest.fixture
def clock(monkeypatch):
    made = Clock()
    for module in (live, api):
        monkeypatch.setattr(module, "time", made)
    return made


@pytest.fixture
def run(tmp_path, clock):
    return WrittenRun(tmp_path / "out", clock)
