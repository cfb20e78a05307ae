"""Jobs on simulated devices, and the timed Flight Recorder dumps that NCCL would have left.

A host queues work and runs ahead. A kernel starts when its device gets to it, and ends when its
peers' have started and the transfer is done. Each group's watchdog notices that at its next look.
"""

import pickle
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from simulated_dumps import START_NS

LAUNCH_S = 0.0001


class Compute(NamedTuple):
    seconds: float


class Host(NamedTuple):
    """The host works by itself, after it has waited for its device if `syncs`."""

    seconds: float
    syncs: bool = False


class Collective(NamedTuple):
    kind: str
    group: str
    line: int
    transfer_s: float = 0.002
    overlaps: bool = False  # the device goes on computing, until the next call in the world


class Messages(NamedTuple):
    """One kernel, of kinds and peers. Several are a batch."""

    parts: Sequence[tuple[str, int]]
    group: str
    line: int
    transfer_s: float = 0.002
    is_eager: bool = False  # a send fits the buffers, and ends without its receive


Action = Compute | Host | Collective | Messages


class Kernel(NamedTuple):
    call: Collective | Messages
    created: float
    start: float
    end: float


@dataclass
class Devices:
    size: int
    groups: Mapping[str, Sequence[int]]
    step: Callable[[int, int], Iterable[Action]]  # of a rank and a step's number
    steps: int = 30
    jitter: float = 0.02
    seed: int = 0
    kernels: dict[int, list[Kernel]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self.groups = {"world": range(self.size), **self.groups}
        self._starts: dict[object, dict[int, float]] = defaultdict(dict)
        running = [self._run(rank) for rank in range(self.size)]
        while running:
            before = len(running), sum(map(len, self._starts.values()))
            running = [each for each in running if next(each, False)]
            assert before != (len(running), sum(map(len, self._starts.values()))), "deadlock"

    @property
    def seconds(self) -> float:
        return max(kernels[-1].end for kernels in self.kernels.values())

    def _run(self, rank: int) -> Iterator[bool]:
        rng, counts = random.Random(f"{self.seed}/{rank}"), Counter()
        host, device, busy = 0.0, 0.0, defaultdict(float)
        for action in (each for step in range(self.steps) for each in self.step(rank, step)):
            if isinstance(action, Host):
                host = max(host, device * action.syncs) + action.seconds
                continue
            host += LAUNCH_S
            if isinstance(action, Compute):
                device = max(device, host) + action.seconds * rng.gauss(1, self.jitter)
                continue
            streams = busy.values() if action.group == "world" else [busy[action.group]]
            start, awaited = max(device, host, *streams), []
            for lane, parties in self._lanes(rank, action):
                counts[lane] += 1
                starts = self._starts[lane, counts[lane]]
                starts[rank] = start
                awaited.append((starts, parties))
            while any(len(starts) < parties for starts, parties in awaited):
                yield True
            met = max(max(starts.values()) if parties else start for starts, parties in awaited)
            end = met + action.transfer_s
            self.kernels[rank].append(Kernel(action, host, start, end))
            if isinstance(action, Collective) and action.overlaps:
                busy[action.group] = end
            else:
                device = end

    def _lanes(self, rank: int, call: Collective | Messages) -> list[tuple[object, int]]:
        if isinstance(call, Collective):
            return [(call.group, len(self.groups[call.group]))]
        return [
            ((rank, peer), 0 if call.is_eager else 2) if kind == "send" else ((peer, rank), 2)
            for kind, peer in call.parts
        ]


@dataclass
class Watchdog:
    devices: Devices
    ring: int = 2000
    skew_s: float = 0.0  # how far the ranks' clocks may be from the truth
    is_timed: bool = True
    backend: str = "nccl"  # or nccl2, which the generic hook records
    cut_s: Callable[[int], float] = lambda rank: float("inf")  # when a rank's dump is taken

    def write(self, folder: Path, ranks: Iterable[int] | None = None) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        for rank in ranks or range(self.devices.size):
            (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(self.dump(rank), 2))
        return folder

    def clock_ns(self, rank: int, seconds: float) -> int:
        skew = random.Random(f"clock/{rank}").uniform(-self.skew_s, self.skew_s)
        return START_NS + round((seconds + skew) * 1e9)

    def dump(self, rank: int) -> dict[str, Any]:
        groups = self.devices.groups
        names = {key: str(number) for number, key in enumerate(groups)}
        own = [key for key, members in groups.items() if rank in members]
        rng, counts = random.Random(f"watchdog/{self.devices.seed}/{rank}"), Counter()
        poll_s, zero_ns = 0.1 if self.backend == "nccl" else 1.0, self.clock_ns(rank, 0)
        looks = {key: rng.uniform(0, poll_s) for key in own}
        entries: list[dict[str, Any]] = []
        for call, created, start, end in self.devices.kernels[rank]:
            if created > self.cut_s(rank):
                break
            while looks[call.group] < end:
                looks[call.group] += poll_s + rng.uniform(0, 0.001)
            looks[call.group] += 1e-6
            noticed = zero_ns + round(looks[call.group] * 1e9)
            is_p2p = isinstance(call, Messages)
            counts[call.group, is_p2p] += 1
            entry = {
                "frames": [{"name": "train", "filename": "train.py", "line": call.line}],
                "pg_id": own.index(call.group),
                "process_group": (names[call.group], call.group),
                "collective_seq_id": counts[call.group, False],
                "p2p_seq_id": counts[call.group, True],
                "op_id": counts[call.group, False] + counts[call.group, True],
                "time_created_ns": zero_ns + round(created * 1e9),
                **dict.fromkeys(("input_sizes", "output_sizes"), ((4096, 1024),)),
                **dict.fromkeys(("input_dtypes", "output_dtypes"), ("Float",)),
                "state": "scheduled",
                "retired": False,
                "timeout_ms": 600_000,
                "is_p2p": is_p2p,
            }
            outcome: dict[str, Any] = {}
            if looks[call.group] <= self.cut_s(rank):
                outcome = {"state": "completed", "retired": True}
                outcome["time_discovered_completed_ns"] = noticed
                outcome |= {"duration_ms": (end - start) * 1e3} if self.is_timed else {}
            entries += self._entries(rank, call, entry, outcome)
        entries = [entry | {"record_id": number} for number, entry in enumerate(entries)]
        config = {names[key]: {"desc": key, "ranks": str(list(groups[key]))} for key in own}
        return {"version": "2.10", "pg_config": config, "entries": entries[-self.ring :]}

    def _entries(
        self, rank: int, call: Collective | Messages, entry: dict[str, Any], outcome: dict[str, Any]
    ) -> list[dict[str, Any]]:
        if isinstance(call, Collective):
            titles = [call.kind]
        else:
            place = list(self.devices.groups[call.group]).index
            arrows = {"send": "->", "recv": "<-"}
            titles = [f"{kind} {place(rank)}{arrows[kind]}{place(p)}" for kind, p in call.parts]
        members = [entry | {"profiling_name": f"{self.backend}:{title}"} for title in titles]
        if len(members) == 1:
            return [members[0] | outcome]
        if self.backend == "nccl":
            return [*members, entry | outcome | {"profiling_name": "nccl:coalesced"}]
        at_once = {"time_discovered_completed_ns": entry["time_created_ns"] + 20_000}
        return [each | at_once | {"state": "completed", "retired": True} for each in members]


def _no_delay(rank: int, step: int) -> float:
    return 0.0


def sharded(
    size: int = 8,
    width: int = 2,
    speeds: Mapping[int, float] | None = None,
    delay_s: Callable[[int, int], float] = _no_delay,
    layers: int = 3,
    layer_s: float = 0.03,
    syncs: bool = True,
    overlaps: bool = False,
    **options: Any,
) -> Devices:
    """Tensor-parallel layers of sharded weights. `speeds` says how many times as long they take."""
    groups = {f"tp{n}": range(n * width, (n + 1) * width) for n in range(size // width)}
    groups |= {f"dp{slot}": range(slot, size, width) for slot in range(width)}

    def step(rank: int, number: int) -> Iterator[Action]:
        tp, dp, layer = f"tp{rank // width}", f"dp{rank % width}", (speeds or {}).get(rank, 1)
        layer *= layer_s
        yield Host(0.002 + delay_s(rank, number), syncs)
        for _ in range(layers):
            yield Collective("_all_gather_base", dp, 20)
            yield from (Compute(layer), Collective("all_reduce", tp, 21))
        for _ in range(layers):
            yield from (Compute(2 * layer), Collective("all_reduce", tp, 30))
            yield Collective("_reduce_scatter_base", dp, 31, layer_s / 3, overlaps)
        yield Collective("all_reduce", "world", 40, 0.0002)

    return Devices(size, groups, step, **options)


def pipelined(
    stages: int = 4,
    width: int = 2,
    weights: Mapping[int, float] | None = None,
    microbatches: int = 6,
    is_batched: bool = True,
    forward_s: float = 0.02,
    **options: Any,
) -> Devices:
    """One forward, one backward if batched; or else all forwards first, with eager sends."""
    size = stages * width
    groups = {f"dp{n}": range(n * width, (n + 1) * width) for n in range(stages)}
    groups |= {f"pp{slot}": range(slot, size, width) for slot in range(width)}

    def step(rank: int, number: int) -> Iterator[Action]:
        stage, pipe = rank // width, f"pp{rank % width}"
        forward = Compute(forward_s * (weights or {}).get(stage, 1))
        backward, before, after = Compute(2 * forward.seconds), rank - width, rank + width

        def talk(peer: int, line: int, *kinds: str) -> Iterator[Messages]:
            if 0 <= peer < size:
                parts, transfer_s = [(kind, peer) for kind in kinds], 0.002 if is_batched else 3e-4
                yield Messages(parts, pipe, line, transfer_s, not is_batched)

        warmup = min(stages - stage - 1, microbatches) if is_batched else microbatches
        for _ in range(warmup):
            yield from (*talk(before, 50, "recv"), forward, *talk(after, 51, "send"))
        for left in reversed(range(microbatches - warmup)):
            if left == microbatches - warmup - 1:
                yield from talk(before, 52, "recv")
            yield from (forward, *talk(after, 53, "send", "recv"), backward)
            yield from talk(before, 54, "send", "recv") if left else talk(before, 55, "send")
        for _ in range(warmup):
            yield from (*talk(after, 56, "recv"), backward, *talk(before, 57, "send"))
        yield Collective("all_reduce", f"dp{stage}", 60, 0.01)
        yield Collective("all_reduce", pipe, 61, 0.0002)
        yield Host(0.002, syncs=True)

    return Devices(size, groups, step, **options)
