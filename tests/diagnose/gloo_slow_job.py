"""DDP on three ranks, of which the one in the second argument loads slowly. Each leaves a dump."""

import os
import pickle
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

OUT, SLOW, STEPS, STEP_S = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), 0.05


def train(rank):
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
    for _ in range(STEPS):
        time.sleep(STEP_S * (3 if rank == SLOW else 1))
        loss = model(torch.ones(4, 64)).sum()
        loss.backward()  # late
        dist.all_reduce(loss.detach())


def run(rank):
    store = dist.FileStore(str(OUT.with_suffix(".store")), 3)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    train(rank)
    dist.barrier()
    dump = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())
    for frame in (frame for entry in dump["entries"] for frame in entry["frames"]):
        _, folder, rest = frame["filename"].rpartition("/site-packages/")
        frame["filename"] = folder + rest if folder else Path(rest).name
    (OUT / f"rank_{rank}").write_bytes(pickle.dumps(dump, 2))
    dist.barrier()
    dist.destroy_process_group()


OUT.mkdir()
children = []
for number in range(3):
    if not (child := os.fork()):  # importing torch once is most of the cost
        try:
            run(number)
        finally:
            os._exit(0)
    children.append(child)
for child in children:
    os.waitpid(child, 0)
