"""How soon the leading supervisor names one stalled rank, in simulated recordings of a large job.

The job has tensor, pipeline and data parallelism, and eight ranks to a node. Each node's state is
a real file, which is rewritten before every round, so that the leader reads all of them each time.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from commsan.model.digest import SITE_DIGESTS, hash_of
from commsan.model.frames import Frame
from commsan.model.lanes import LaneKey
from commsan.model.ops import Op, TensorMeta
from commsan.model.pace import Pace
from commsan.model.pace_log import PaceLog
from commsan.model.recording import (
    ANY_TAG,
    Lane,
    NodeState,
    RankSummary,
    RecordedGroup,
    RecordedThread,
)
from commsan.readers.recording.lanes import LaneTotals
from commsan.supervisor.nodes.leader import Leader
from commsan.supervisor.nodes.node import beat_period
from commsan.supervisor.nodes.publisher import Publisher, abridged
from commsan.supervisor.nodes.run_folder import RunFolder
from commsan.supervisor.notifier import Notifier
from commsan.supervisor.options import RunOptions
from commsan.supervisor.ranks.spool import Spool

TENSOR, STAGES, CALLS = 8, 8, 30_000
BUFFER = (TensorMeta("bfloat16", (4096, 1, 8192)),)
STACK = tuple(Frame(f"/job/model/part{n}.py", 40 + n, "forward", "x = layer(x)") for n in range(12))
LOADER = (Frame("/job/data.py", 88, "__next__", "return self.queue.get()"), *STACK[-3:])


def lane_after(calls: int) -> Lane:
    totals = LaneTotals()
    for seq in range(1, calls + 1):
        totals.add(seq, hash_of("the same everywhere"), 0, 12345, 67890)
    marks = {mark.seq: mark for mark in totals.marks()}.values()
    return Lane(
        key=LaneKey(""),
        count=calls,
        finished=calls,
        digests={mark.seq: mark.digest for mark in marks},
        sites=b"".join(SITE_DIGESTS.pack(mark.lines, mark.subjects) for mark in marks),
        backend="nccl",
    )


def pace_after(steps: int) -> Pace:
    log = PaceLog(entries=32)
    for step in range(1, steps + 1):
        log.end_step(step, step * 10**9)
    return log.summary()


DONE, ISSUED, PACE = lane_after(CALLS), lane_after(CALLS + 1), pace_after(1000)


def summary(rank: int, size: int, stalled: int | None) -> RankSummary:
    """The stalled rank holds its tensor group, that its pipeline, and that everybody else."""
    per_stage = size // STAGES
    tensor, pipe, data = (
        f"{rank // TENSOR}t",
        f"{rank % per_stage}p",
        f"{rank % 8}d{rank // per_stage}",
    )
    runs = {
        "0": (0, size, 1),
        tensor: (rank - rank % TENSOR, TENSOR, 1),
        pipe: (rank % per_stage, STAGES, per_stage),
        data: (rank - rank % per_stage + rank % TENSOR, per_stage // TENSOR, TENSOR),
    }
    before, after = rank - per_stage, rank + per_stage
    peers = [peer for peer in (before, after) if 0 <= peer < size]
    keys = [LaneKey(group) for group in ("@init", "@create", "0", tensor, data)]
    keys += [
        LaneKey(pipe, way, p, tag)
        for way in ("send", "recv")
        for p in peers
        for tag in (0, ANY_TAG)
    ]
    lanes = {key: replace(DONE, key=key) for key in keys}
    for key in keys:
        if key.direction or key.group.startswith("@"):
            lanes[key] = replace(DONE, key=key, sites=b"")
    done = Op(rank=rank, index=0, group=tensor, kind="all_reduce", seq=0, inputs=BUFFER)
    done = replace(done, outputs=BUFFER, backend="nccl", state="completed", frames=STACK)
    recent = [replace(done, index=n, seq=CALLS - 11 + n) for n in range(12)]
    busy: tuple[str, ...] = ()
    if stalled not in (None, rank):
        key = LaneKey(data)
        if rank // TENSOR == stalled // TENSOR:
            key = LaneKey(tensor)
        elif rank % per_stage // TENSOR == stalled % per_stage // TENSOR:
            key = LaneKey(pipe, "recv", before if rank > stalled else after, 0)
        op = replace(done, index=12, group=key.group, seq=CALLS + 1)
        op = replace(op, kind="recv", peer=key.peer, inputs=None) if key.direction else op
        lanes[key] = replace(ISSUED, key=key, last=op)
        recent, busy = [*recent[1:], op], (key.group,)
    waited_s = 0.0 if stalled is None else 61.0
    return RankSummary(
        recording=f"{rank}",
        rank=rank,
        size=size,
        address="node0:29500",
        host=f"node{rank // TENSOR}",
        position=recent[-1].index,
        quiet_s=waited_s,
        waited_s=waited_s,
        is_fresh=True,
        is_sampled=stalled is not None,
        groups=tuple(
            RecordedGroup(
                key=key,
                name=key,
                description="",
                ranks=(run,),
                backends={"cuda": "nccl"},
                timeout_s=600,
            )
            for key, run in runs.items()
        ),
        lanes=tuple(lanes.values()),
        recent=tuple(recent),
        threads=(RecordedThread(is_main=True, frames=LOADER if rank == stalled else STACK),),
        device_busy=busy,
        versions={"torch": "2.13.0"},
        pace=PACE,
    )


def publish(run: Path, size: int, stalled: int | None, beat: int) -> NodeState:
    """Write every node's state but the leader's own, which is returned."""
    for node in reversed(range(size // TENSOR)):
        ranks = tuple(abridged(summary(node * TENSOR + n, size, stalled)) for n in range(TENSOR))
        state = NodeState(node=f"node{node}", run=run.name, started_ns=0, beat=beat, ranks=ranks)
        folder = RunFolder(run, state.node)
        folder.own.mkdir(parents=True, exist_ok=True)
        folder.publish(state)
    return state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16384, help="a multiple of 128")
    size = parser.parse_args().ranks
    culprit = size * 5 // 8 + 3
    with tempfile.TemporaryDirectory() as out:
        run, options = Path(out, "run"), RunOptions(out=Path(out))
        publisher = Publisher("node0", options, Spool(Path(out, "spool")), None, print)
        publisher.folder = RunFolder(run, "node0")
        bench = Leader(options, publisher, Notifier(options))
        rounds = []
        for beat, stalled in enumerate((None, None, culprit)):
            publisher.state = publish(run, size, stalled, beat)
            began = time.process_time()
            verdict = bench.tick(2.0 * beat)
            rounds.append(time.process_time() - began)
            assert [f.ranks for f in verdict.findings] == ([(culprit,)] if stalled else []), verdict
        megabytes = sum(path.stat().st_size for path in run.glob("*/state")) / 1e6
    # The leader sees the wait grow, and begins a round once the states must show the stall. They
    # may be a beat old both when it looks and when it looks again.
    worst = 2 * beat_period(size) + rounds[2]
    print(f"{size} ranks, {megabytes:.0f} MB of states; a round takes {rounds[1]:.1f} s of CPU")
    print(f"the round that names rank {culprit} takes {rounds[2]:.1f} s")
    print(f"so the warning comes at most {worst:.1f} s after --stall-after has passed")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


if __name__ == "__main__":
    main()
