"""Jobs to draw: programs.py NAME..., which run one after the other in one world."""

import gc
import sys
import threading
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

STEPS = 6


def ddp_pipeline(stops_in=0):
    """Each step has DDP's buckets, and a message that passes down a pipeline of all ranks."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, STEPS + 1):
        batch = torch.ones(2, 64)
        if rank:
            dist.recv(batch, rank - 1)  # receives
        if rank + 1 < size:
            dist.send(batch, rank + 1)  # sends
        if step == stops_in and rank == 1:
            dist.recv(torch.ones(3), 0, tag=5)  # never sent
        model(batch).sum().backward()  # backward
        optimizer.step()


def overlap():
    handles = [dist.all_reduce(torch.ones(7), async_op=True) for _ in range(3)]  # overlaps
    for handle in handles:
        handle.wait()


def unseen():
    dist.all_reduce(torch.ones(9), async_op=True).get_future().wait()  # future


def from_anyone():
    if rank:
        dist.send(torch.ones(5), 0, tag=1)
    else:
        for _ in range(size - 1):
            dist.recv(torch.ones(5), tag=1)  # from anyone


def in_a_thread():
    thread = threading.Thread(target=dist.all_reduce, args=(torch.ones(11),))
    thread.start()
    thread.join()


def time_out():
    group = dist.new_group([0, 1])
    dist.barrier()  # a timeout closes the group's connections
    if rank == 0:
        with suppress(RuntimeError):
            dist.irecv(torch.ones(13), 1, group).wait(timedelta(seconds=0.05))  # times out
    dist.barrier()


def ddp_hang():
    ddp_pipeline(stops_in=3)


def long_run():
    """It fills four segments."""
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    value = torch.ones(1)
    for _ in range(1000):
        weight.sum().backward()
        for _ in range(100):
            dist.all_reduce(value)
        optimizer.step()


def queue_and_hang():
    """For the stand-in, where rank 1 has queued its receives before rank 0 sends."""
    value = torch.ones(4)
    dist.all_reduce(value)
    side = dist.new_group(backend="gloo")
    for number in range(3):
        if rank:
            dist.recv(torch.ones(4), 0)  # queued
        if number:  # the first message blocks until both have connected
            dist.barrier(side)
        if not rank:
            dist.send(torch.ones(4), 1)
    if rank:
        dist.recv(value, 0)  # stuck on the device
    else:
        dist.all_reduce(value)  # stuck on the device
    value.sum().item()  # reads


def direct():
    """The communicator numbers the ranks the other way round."""
    from real_nccl.library import join

    _, world = join()
    backwards = world.split(0, -rank)
    backwards.all_reduce(3)
    backwards.recv(4, 1) if rank else backwards.send(4, 0)


if "long_run" in sys.argv:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
else:
    dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
for name in sys.argv[1:]:
    globals()[name]()
gc.collect()  # torch can deadlock when DDP outlives its group
dist.barrier()
dist.destroy_process_group()
