"""Reports of every shape, for testing how they are shown."""

import math
from statistics import fmean

from msgspec.structs import replace

from commsan.model.finding import Evidence, Fallout, Finding, Gap, Side, Site
from commsan.model.report import Call, Curve, Group, Link, RankSet, Report, StackGroup, Stage, Wait
from commsan.model.timing import RankTiming, Slowness, Timing

SEND = Site(rank=0, file="train.py", line=26, function="main", code="dist.isend(tokens, 1)")
RECV = Site(rank=1, file="train.py", line=36, function="main", code="dist.irecv(buffer, 0)")

MISMATCH = Finding(
    cause="p2p.dtype-mismatch",
    severity="error",
    certainty="proven",
    summary="rank 0 sends int64, rank 1 receives float32",
    ranks=(0, 1),
    context=("group mesh_pp (ranks 0-1, nccl), message 1 from rank 0 to rank 1",),
    sides=(
        Side(ranks=(0,), action="send", payload="int64[10]", size="80 bytes", site=SEND),
        Side(ranks=(1,), action="recv", payload="float32[10]", size="40 bytes", site=RECV),
    ),
    sites=(SEND, RECV),
    fix=("Allocate the receive buffer with the sender's dtype.",),
    fallout=(Fallout(summary="wait for rank 1 in all_reduce #88", ranks=tuple(range(2, 512))),),
)


def pipeline(size: int = 16) -> Report:
    """Two stages disagree on a dtype, and all the other ranks wait for them, eight to a host."""
    others = tuple(range(2, size))
    finding = replace(
        MISMATCH,
        hosts=("node000",),
        evidence=(Evidence(file="rank1.log", line=142, text="message truncated", rank=1),),
        fallout=(Fallout(summary="wait for rank 1 in all_reduce #88", ranks=others),),
    )
    reduced = [
        Call(rank=rank, kind="all_reduce", group="0", seq=87, payload="float32[4096]")
        for rank in range(4)
    ]
    message = Call(rank=0, kind="send", group="1", seq=1, peer=1, state="issued", mismatched=True)
    return Report(
        command="run",
        scope=f"{size} ranks",
        action="fix",
        findings=(finding,),
        groups=(
            Group(name="0", description="default_pg", ranks=tuple(range(size)), ops=88),
            *(
                Group(
                    name=str(1 + first // 2),
                    description="mesh_pp",
                    ranks=(first, first + 1),
                    backends={"cuda": "nccl"},
                    ops=1,
                    timeout_s=600,
                )
                for first in range(0, size, 2)
            ),
        ),
        gaps=(Gap(summary="left no dump", ranks=(3,)),),
        ranks=tuple(
            RankSet(
                ranks=(rank,),
                host=f"node{rank // 8:03}",
                role="culprit" if rank < 2 else "unknown" if rank == 3 else "waiting",
                detail=f"uses {1000 + rank} MiB of host memory",
            )
            for rank in range(size)
        ),
        waits=(
            Wait(waiters=(0,), blockers=(1,), operation="send in mesh_pp"),
            Wait(waiters=(1,), blockers=(0,), operation="recv in mesh_pp"),
            Wait(waiters=(2, *others[2:]), blockers=(0, 1), operation="all_reduce #88"),
        ),
        timeline=(
            *(replace(call, state="completed") for call in reduced[:3]),
            replace(message, payload="int64[10]", site=SEND),
            replace(message, rank=1, kind="recv", peer=0, payload="float32[10]", site=RECV),
            replace(reduced[2], seq=88, state="issued"),
        ),
        stacks=(
            StackGroup(ranks=(0,), frames=(Site(file="torch/c10d.py", line=9, function="w"), SEND)),
            StackGroup(ranks=others, frames=(Site(file="train.py", line=50, function="step"),)),
        ),
        versions={"torch": "2.9.0", "nccl": "2.27.5"},
        settings={"NCCL_IB_DISABLE": "1"},
    )


def comparison(length: int = 200) -> Report:
    steps, parting = tuple(range(1, length + 1)), length // 2
    good = tuple(round(1 + 4 * math.exp(-3 * step / length), 4) for step in steps)
    bad = tuple(round(v + max(s - parting + 1, 0) / length, 4) for s, v in enumerate(good, 1))
    finding = Finding(
        cause="data.diverged",
        severity="error",
        certainty="proven",
        summary=f"the loss parts at step {parting}",
    )
    curve = Curve(run="good.log", metric="loss", steps=steps, values=good, parting_step=parting)
    return Report(
        command="compare",
        findings=(finding,),
        curves=(curve, replace(curve, run="bad.log", values=(*bad[:-1], None))),
    )


def probed(size: int = 4) -> Report:
    """The link from the last rank but one to the last is slow, and the way back is blocked."""
    bad = {(size - 2, size - 1): "slow", (size - 1, size - 2): "failed"}
    return Report(
        command="probe",
        scope=f"{size} ranks",
        stages=(
            Stage(name="rendezvous", status="passed", detail="all ranks joined"),
            Stage(name="CUDA IPC", status="skipped", detail="no GPU"),
        ),
        links=tuple(
            Link(source=a, target=b, status=bad.get((a, b), "ok"), gigabytes_per_s=2.5)
            for a in range(size)
            for b in range(size)
            if a != b
        ),
    )


def slowed(size: int = 8, steps: int = 100, rows: int = 64, entries: int = 100) -> Report:
    """From the middle of the run on, one rank works 0.8 s of each step and the others 0.3 s."""
    slow, stride, across = size * 5 // 8, math.ceil(steps / entries), math.ceil(size / rows)
    ends = (*range(stride, steps, stride), steps)
    step_s = tuple(0.9 if end > steps // 2 else 0.4 for end in ends)

    def row(ranks: range) -> RankTiming:
        work = [took - 0.1 if slow in ranks else 0.3 for took in step_s]
        return RankTiming(
            ranks=tuple(ranks),
            work_s=fmean(work),
            waiting_s=fmean(step_s) - fmean(work) - 0.1,
            transfer_s=0.1,
            blocked=tuple(1 - own / took for own, took in zip(work, step_s, strict=True)),
        )

    finding = Finding(
        cause="process.slow",
        severity="warning",
        certainty="likely",
        summary=f"rank {slow} has worked 0.50 s longer in each step since step {steps // 2 + 1}",
        ranks=(slow,),
        step=steps // 2 + 1,
        slowness=Slowness(kind="rank", gain=1.6, step_s=0.25),
    )
    return Report(
        command="run",
        scope=f"{size} ranks",
        findings=(finding,),
        ranks=tuple(
            RankSet(ranks=tuple(range(size)[r : r + 8]), host=f"node{r // 8:03}", role="finished")
            for r in range(0, size, 8)
        ),
        timing=Timing(
            source="host",
            step=steps,
            latest_step_s=0.9,
            first_step=1,
            steps=ends,
            step_s=step_s,
            ranks=tuple(row(range(size)[r : r + across]) for r in range(0, size, across)),
            slowdown=1.6,
        ),
    )


def flood(size: int) -> Report:
    """Every rank has something long and different to say."""
    ranks = range(size)
    sites = tuple(replace(SEND, rank=rank, line=rank + 1, code="x" * 500) for rank in ranks)
    finding = replace(
        MISMATCH,
        ranks=tuple(ranks[::2]),
        hosts=tuple(f"node{rank}" for rank in ranks[::8]),
        context=tuple(f"context {rank}" for rank in ranks),
        sides=tuple(Side(ranks=(r,), action=f"send to {r}", site=RECV) for r in ranks),
        sites=sites,
        evidence=tuple(Evidence(file=f"{r}.log", text="long line " * 90, rank=r) for r in ranks),
        fix=tuple(f"Try remedy {rank}." for rank in ranks),
        fallout=tuple(Fallout(summary=f"saw error {rank}", ranks=(rank,)) for rank in ranks),
    )
    return replace(
        pipeline(size),
        findings=(finding, *[replace(finding, severity="warning")] * 60),
        gaps=tuple(Gap(file=f"{rank}.log", summary=f"ends at byte {rank}") for rank in ranks),
    )
