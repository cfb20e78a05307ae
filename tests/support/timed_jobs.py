"""Simulates a job's times. It shares no code with the replay, so each checks the other."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from commsan.model.frames import Frame
from commsan.model.ops import Op, TensorMeta
from commsan.model.tracks import Sample, TimedCall, Timeline, Track

LINES = {
    "load_batch": 14,
    "forward": 20,
    "backward": 30,
    "update": 40,
    "save_checkpoint": 50,
    "evaluate": 60,
    "communicate": 70,
    "log": 80,
}
_EPOCH_S = 1000.0


def stack(name):
    code = "print(loss.item())" if name == "log" else f"{name}()"
    line = LINES[name]
    return (
        Frame("/job/parts.py", line, name, code),
        Frame("/job/train.py", 100 + line, "main", f"{name}()"),
        Frame("/job/train.py", 300, "<module>", "main()"),
    )


STACKS = {name: stack(name) for name in LINES}


@dataclass
class Job:
    """Ranks count through tensor, then data, then pipeline parallelism.

    `extra(rank, step, part)` gives more seconds for a part of a step, and `slow(ranks, step)` for a
    transfer.
    """

    data: int = 4
    stages: int = 1
    tensor: int = 1
    microbatches: int = 1
    schedule: str = "1f1b"
    steps: int = 40
    forward_s: float = 0.1
    transfer_s: float = 0.002
    elements: int = 1024
    noise: float = 0.02
    on_a_host: int = 8
    skew_s: float = 0.0  # the most by which a host's clock is wrong
    has_optimizer: bool = True
    seed: int = 0
    extra: object = lambda rank, step, part: 0.0
    slow: object = lambda ranks, step: 0.0
    starved: object = lambda rank: 0.0  # the share of its time
    collects: object = lambda rank, step: False  # in its `update`
    groups: dict = field(init=False)

    def __post_init__(self):
        self.size, self.width = self.data * self.stages * self.tensor, self.data * self.tensor
        members = defaultdict(list)
        for rank in range(self.size):
            for name in self._groups_of(rank):
                members[name].append(rank)
        self.groups = dict(members)

    def _groups_of(self, rank):
        return (
            "world",
            f"data{rank // self.width}.{rank % self.tensor}",
            f"tensor{rank // self.tensor}",
        )

    def program(self, rank, step):
        """Yield a step's parts: (name, seconds), or (kind, group, peer) for a call."""
        stage, count = rank // self.width, self.microbatches
        world, data, tensor = self._groups_of(rank)
        ahead = count if self.schedule == "gpipe" else min(self.stages - 1 - stage, count)
        passes = ["forward"] * ahead + ["forward", "backward"] * (count - ahead)
        yield "load_batch", 0.001
        for name in [*passes, *["backward"] * ahead]:
            way = self.width if name == "forward" else -self.width
            if 0 <= rank - way < self.size:
                yield "recv", world, rank - way
            yield name, self.forward_s * (1 if name == "forward" else 2)
            if self.tensor > 1:
                yield "all_reduce", tensor, None
            if 0 <= rank + way < self.size:
                yield "send", world, rank + way
        if self.data > 1:
            yield "reduce_scatter", data, None
        yield "all_gather", world, None
        yield "update", 0.002
        yield "step", 0.0
        yield from (("save_checkpoint", 0.0), ("evaluate", 0.0))

    def run(self):
        """Return the timeline, and the mean time of a step."""
        self._issued, self._blocked, self._ops = defaultdict(dict), defaultdict(list), {}
        hosts = {rank: f"node{rank // self.on_a_host}" for rank in range(self.size)}
        tracks = {rank: Track(rank=rank, host=host, clock=host) for rank, host in hosts.items()}
        self._free = [self._live(track) for track in tracks.values()]
        while self._free:
            rank = self._free.pop()
            if (key := next(rank, None)) is not None:
                self._blocked[key].append(rank)
        ends = tracks[0].step_ends
        step_s = (ends[self.steps] - ends[1]) / 1e9 / (self.steps - 1)
        for track in () if self.has_optimizer else tracks.values():
            track.step_ends = {}
        return Timeline("host", tracks, self.groups, hosts), step_s

    def _live(self, track):
        rank, now, counts = track.rank, 0.0, Counter()
        rng = random.Random(f"{self.seed}/{rank}")
        sampled = rng.uniform(0, 0.25)
        zero = _EPOCH_S + self.skew_s * random.Random(f"{self.seed}/{track.host}").uniform(-1, 1)

        def clock(seconds):
            return round((zero + seconds) * 1e9)

        def sample(frames, until, has_collected=False):
            nonlocal sampled
            sampled = until if has_collected else sampled
            while sampled <= until:
                starved = round(self.starved(rank) * sampled * 1e9)
                track.samples.append(Sample(clock(sampled), frames, starved, has_collected))
                sampled += rng.uniform(0.19, 0.31)

        for step in range(1, self.steps + 1):
            for name, *rest in self.program(rank, step):
                if name == "step":
                    track.step_ends[step] = clock(now)
                elif len(rest) == 1:
                    now += rest[0] * (1 + rng.uniform(-1, 1) * self.noise)
                    now += self.extra(rank, step, name)
                    sample(STACKS[name], now, name == "update" and self.collects(rank, step))
                else:
                    group, peer = rest
                    ends = {"send": (rank, peer), "recv": (peer, rank)}.get(name)
                    counts[lane := ends or group] += 1
                    key, began = (lane, counts[lane]), now
                    issued = self._issued[key]
                    issued[rank] = now
                    issued["last"] = max(issued.get("last", 0.0), now)
                    needed = {"send": [], "recv": [peer]}.get(name, self.groups[group])
                    if name == "send" or len(issued) > len(needed) > 1:
                        self._free += self._blocked.pop(key, ())
                    elif name != "recv" or peer not in issued:
                        yield key
                    if name != "send":  # a send is buffered
                        ready = issued[peer] if name == "recv" else issued["last"]
                        now = max(now, ready + self.transfer_s + self.slow(ends or needed, step))
                    now += 1e-5
                    sample((), now)
                    times = clock(began), clock(began), clock(now)
                    op, frames = self._op(name, group, peer), STACKS["communicate"]
                    track.calls.append(TimedCall(op, counts[lane], frames, *times, step))

    def _op(self, *call):
        if call not in self._ops:
            kind, group, peer = call
            tensors = (TensorMeta("float32", (self.elements,)),)
            fields = {"inputs": tensors, "outputs": tensors, "backend": "gloo", "seq": None}
            self._ops[call] = Op(rank=-1, index=0, kind=kind, group=group, peer=peer, **fields)
        return self._ops[call]
