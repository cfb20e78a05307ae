"""Jobs that hang at a warm site, each in a world of its own: worlds_at_once.py runs them."""

import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from inside_recorder import native_calls

ROUNDS = 24


def turns(rank):
    """Rank 1 never comes for the last."""
    for turn in range(ROUNDS):
        if turn == ROUNDS - 1:
            print(f"native calls: {native_calls()}", flush=True)
            time.sleep(600 if rank == 1 else 0)
        yield


def blocking(rank):
    for _ in turns(rank):
        dist.all_reduce(torch.ones(2))


def waiting(rank):
    for _ in turns(rank):
        dist.all_reduce(torch.ones(2), async_op=True).wait()


def waiting_with_a_timeout(rank):
    for _ in turns(rank):
        dist.all_reduce(torch.ones(2), async_op=True).wait(dist.default_pg_timeout)


def receiving(rank):
    for _ in turns(rank):
        (dist.send if rank else dist.recv)(torch.ones(2), 1 - rank)


def using_a_result(rank):
    for _ in turns(rank):
        functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).tolist()


def in_backward(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for _ in turns(rank):
        model(torch.ones(2)).sum().backward()
