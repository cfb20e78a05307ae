"""Three ranks that go wrong in several ways in turn, and dump Gloo's Flight Recorder each time."""

import os
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

OUT, RANKS = Path(sys.argv[1]), 3


def healthy(rank):
    data, pair = torch.ones(4), dist.new_group([1, 2])
    dist.all_reduce(data)
    dist.gather(data, [torch.empty(4) for _ in range(RANKS)] if rank == 0 else None)
    dist.scatter(data, [torch.ones(4) for _ in range(RANKS)] if rank == 0 else None)
    dist.all_to_all_single(torch.empty(6), torch.ones(3 * rank + 3), [1, 2, 3], [rank + 1] * 3)
    if rank:
        dist.broadcast(data, 1, group=pair)
    if rank == 0:  # tags, and a receive from any rank, pair these otherwise than their order does
        for work in [dist.isend(torch.ones(size), 1, tag=size) for size in (1, 2, 3)]:
            work.wait()
    elif rank == 1:
        for size, source in ((3, 0), (2, None), (1, 0)):
            dist.recv(torch.empty(size), source, tag=size)
    dist.barrier()


def missing(rank):
    group = dist.new_group()
    dist.all_reduce(torch.ones(4), group=group)
    if rank < 2:  # the group's counter now runs ahead on these two
        (dist.send, dist.recv)[rank](torch.ones(1), 1 - rank, group)
    dist.all_reduce(torch.ones(4), group=group)
    group.set_timeout(timedelta(seconds=0.5))
    if rank != 1:
        group.allreduce(torch.ones(4)).wait()  # fault


def dtype(rank):
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 2 else torch.float32))  # fault
    dist.barrier()


def cycle(rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.barrier(group)
    for group in groups:
        group.set_timeout(timedelta(seconds=0.5))
    groups[rank == 0].allreduce(torch.ones(4)).wait()  # fault


def run(scenario, rank):
    folder = OUT / scenario.__name__
    folder.mkdir(exist_ok=True)
    store = dist.FileStore(str(OUT / f"{scenario.__name__}.store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    with suppress(RuntimeError):
        scenario(rank)
    (folder / f"rank_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
    (folder.with_suffix(".json")).mkdir(exist_ok=True)
    text = torch._C._distributed_c10d._dump_fr_trace_json()
    (folder.with_suffix(".json") / f"rank_{rank}").write_bytes(text)
    store.set(f"done{rank}", "")
    store.wait([f"done{each}" for each in range(RANKS)])


for each in (healthy, missing, dtype, cycle):
    children = []
    for number in range(RANKS):
        if not (child := os.fork()):  # importing torch once is most of the cost
            try:
                run(each, number)
            finally:
                os._exit(0)
        children.append(child)
    for child in children:
        os.waitpid(child, 0)
