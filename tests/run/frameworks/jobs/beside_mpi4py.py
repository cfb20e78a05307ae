"""A job that learns its rank from mpi4py: beside_mpi4py.py SCENARIO"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from mpi4py import MPI

WORLD = MPI.COMM_WORLD


def healthy(rank):
    dist.all_reduce(torch.ones(4))


def raising(rank):
    dist.barrier()
    if rank == 1:
        raise ValueError("no batch")
    dist.barrier()


def cycle(rank):
    dist.recv(torch.ones(4), 1 - rank)


def waits_behind_mpi(rank):
    if rank == 1:
        WORLD.recv(source=0)
    dist.barrier()


def hangs_in_mpi(rank):
    Path(f"ready{rank}").touch()
    WORLD.recv(source=1 - rank)


def reduces_through_mpi(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        with model.no_sync():
            model(torch.full((2,), float(rank))).sum().backward()
        for parameter in model.parameters():
            parameter.grad.copy_(torch.tensor(WORLD.allreduce(parameter.grad.numpy())))
        optimizer.step()


dist.init_process_group("gloo", rank=WORLD.rank, world_size=WORLD.size)
globals()[sys.argv[1]](WORLD.rank)
dist.destroy_process_group()
