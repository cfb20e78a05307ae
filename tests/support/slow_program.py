"""Small jobs that are slow, or only look it: slow_program.py SCENARIO

They sleep instead of computing, so that a busy machine changes their times little.
"""

import gc
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional

STEPS = 20


def load_batch(seconds):
    time.sleep(seconds)  # load
    return torch.ones(4, 8)


def save_checkpoint():
    time.sleep(2.5)  # save


def compute():
    time.sleep(0.05)


def loop(rank, communicate, seconds=0.3):
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(STEPS):
        batch = load_batch(seconds * (rank == 1))
        compute()
        weight.sum().backward()
        communicate(batch)
        optimizer.step()


def two_causes(rank):
    """DDP waits for the model's buffers before the forward pass, and for its buckets after it."""
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 30):
        model(load_batch(0.3 * (rank == 1))).sum().backward()
        optimizer.step()
        if rank == 0 and step % 12 == 0:
            save_checkpoint()


def overlapped(rank):
    """What a rank does between an issue and its wait is its own work."""

    def communicate(batch):
        handle = dist.all_reduce(batch, async_op=True)
        compute()
        handle.wait()
        result = functional.all_reduce(batch, "sum", dist.group.WORLD)
        compute()
        functional.wait_tensor(result)

    loop(rank, communicate)


def through_futures(rank):
    loop(rank, lambda batch: dist.all_reduce(batch, async_op=True).get_future().wait())


def reading_results(rank):
    def communicate(batch):
        dist.all_reduce(batch)
        return batch.sum().item()

    loop(rank, communicate)


def waiting_in_a_thread(rank):
    """Rank 0's second thread waits for most of the run, while its first one trains."""
    group = dist.new_group()
    meet = threading.Timer(2.0 * rank, dist.barrier, [group])
    meet.start()
    loop(rank, lambda batch: (time.sleep(0.1), dist.all_reduce(batch)), seconds=0)
    meet.join()


def serving(rank):
    for _ in range(STEPS):
        load_batch(0.15 * (rank == 0))
        dist.broadcast(torch.ones(1), 0)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](dist.get_rank())
    gc.collect()  # torch can deadlock when DDP outlives its group
    dist.barrier()
    dist.destroy_process_group()
