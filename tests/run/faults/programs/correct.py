"""Correct but unusual uses, one to a function. Each prints exactly what it computed."""

import contextlib
import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6))


def train(model, seed):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = torch.randn(3, 4, 6, generator=torch.Generator().manual_seed(seed))
    for batch in batches:
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


def ddp(rank, size):
    return train(DistributedDataParallel(network()), rank)


def fsdp(rank, size):
    return train(fully_shard(network(), mesh=init_device_mesh("cpu", (size,))), rank)


def tensor_parallel(rank, size):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return train(parallelize_module(network(), init_device_mesh("cpu", (size,)), plan), 0) + 0


def uneven_all_to_all(rank, size):
    received = torch.empty(size * (rank + 1), 2)
    sending = list(range(1, size + 1))
    sent = torch.full((sum(sending), 2), float(rank))
    dist.all_to_all_single(received, sent, [rank + 1] * size, sending)
    return received


def rooted_and_objects(rank, size):
    value = torch.full((2,), float(rank))
    pieces = [torch.empty(2) for _ in range(size)] if rank == 1 else None
    dist.gather(value, pieces, dst=1)
    dist.scatter(value, pieces and pieces[::-1], src=1)
    dist.reduce(value.clone(), dst=0)
    names = [None] * size
    dist.all_gather_object(names, "x" * rank)
    dist.monitored_barrier()
    return value + len(names[-1])


def disjoint_buckets(rank, size):
    flat = torch.zeros(4, 64)
    for _ in range(5):
        handles = []
        for index in range(4):
            flat[index] += rank + index
            flat[index].mul_(0.5)
            handles.append(dist.all_reduce(flat[index], async_op=True))
        for handle in handles:
            handle.wait()
    return flat[:, 0]


def async_gathers(rank, size):
    whole = torch.zeros(size * 4)
    mine = whole[rank * 4 : rank * 4 + 4].fill_(rank)
    pieces, shard = [torch.empty(4) for _ in range(size)], torch.empty(4)
    mean = torch.ones(4)
    reduction = dist.ReduceOp.AVG if torch.__version__ >= "2.8" else dist.ReduceOp.SUM
    handles = [
        dist.all_gather_into_tensor(whole, mine, async_op=True),
        dist.all_gather(pieces, torch.ones(4), async_op=True),
        dist.reduce_scatter_tensor(shard, torch.ones(size * 4), async_op=True),
        dist.all_reduce(mean, reduction, async_op=True),
    ]
    time.sleep(0.1)
    for handle in handles:
        handle.wait()
    return torch.cat([whole, *pieces, shard, mean])


def batched_ring(rank, size):
    mine, theirs = torch.full((4,), float(rank)), torch.empty(4)
    for _ in range(3):
        ops = [
            dist.P2POp(dist.isend, mine, (rank + 1) % size),
            dist.P2POp(dist.irecv, theirs, (rank - 1) % size),
        ]
        for handle in dist.batch_isend_irecv(ops):
            handle.wait()
        mine += theirs
    return mine


def reused_after_answer(rank, size):
    value, answer = torch.ones(4), torch.zeros(4)
    if rank == 0:
        handle = dist.isend(value, 1)
        dist.recv(answer, 1)
        value += answer
        handle.wait()
    elif rank == 1:
        dist.recv(value, 0)
        dist.send(value, 0)
    return value


def answered_into_the_same_buffer(rank, size):
    value = torch.ones(4)
    if rank == 0:
        handles = [dist.isend(value, 1), dist.irecv(value, 1)]
        for handle in handles:
            handle.wait()
    elif rank == 1:
        dist.recv(value, 0)
        dist.send(value + 1, 0)
    return value


def one_buffer_to_many(rank, size):
    value = torch.full((4,), float(rank))
    if rank == 0:
        for handle in [dist.isend(value, peer) for peer in range(1, size)]:
            handle.wait()
    else:
        dist.recv(value, 0)
    return value


def neighbours_of_a_message_written(rank, size):
    flat = torch.zeros(3, 4)
    if rank == 0:
        handle = dist.isend(flat[1], 1)
        flat[0] += 1
        flat.data[2].fill_(2)
        handle.wait()
    elif rank == 1:
        dist.recv(flat[1], 0)
    return flat


def polled_then_written(rank, size):
    value = torch.ones(4)
    handle = dist.all_reduce(value, async_op=True)
    while not handle.is_completed():
        time.sleep(0.01)
    value += 1
    handle.wait()
    return value


def own_groups(rank, size):
    dist.new_group([rank])
    value = torch.ones(2)
    if rank < 2:
        dist.all_reduce(value, group=dist.new_group([0, 1], use_local_synchronization=True))
    with dist._coalescing_manager():
        dist.all_reduce(value)
        dist.all_reduce(torch.ones(3))
    return value


def refused_call(rank, size):
    value = torch.ones(2)
    if rank == 0:
        try:
            dist.group.WORLD.allreduce([value, torch.ones(3)])
        except (RuntimeError, ValueError):
            value += 1
    dist.all_reduce(value)
    return value


def collective_in_handler(rank, size):
    try:
        skipped = torch.tensor([1 / rank * 0])
    except ZeroDivisionError:
        skipped = torch.ones(1)
        dist.all_reduce(skipped)
    else:
        dist.all_reduce(skipped)
    return skipped


def released_by_a_thread(rank, size):
    value = torch.zeros(2)
    if rank == 0:
        threading.Timer(4, dist.send, [torch.ones(2), 1]).start()
        dist.recv(value, 1)
    elif rank == 1:
        dist.recv(value, 0)
        dist.send(value, 0)
    return value


def forked_loaders(rank, size):
    total = torch.zeros(())
    for batch in DataLoader(torch.arange(8.0), batch_size=2, num_workers=2):
        total += batch.sum()
        dist.all_reduce(total)
    return total


def python_subclasses(rank, size):
    class Group(dist.ProcessGroup):
        def getBackendName(self):
            return "mine"

    class Handle(dist.Work):
        pass

    refusals = 0
    for call in (lambda: Group(0, 1).allreduce([torch.ones(1)]), Handle().get_future):
        try:
            call()
        except RuntimeError as error:
            refusals += not isinstance(error, RecursionError)
    return torch.tensor([float(refusals)])


def inference_and_sparse(rank, size):
    with torch.inference_mode():
        value = torch.ones(3)
        dist.all_reduce(value, async_op=True).wait()
    sparse = torch.eye(3).to_sparse(1)
    dist.all_reduce(sparse, async_op=True).wait()
    return sparse.to_dense() @ value.clone()


if __name__ == "__main__":
    if os.environ["RANK"] == "1":  # a first try that fails, as in a loop of retries
        with contextlib.suppress(TypeError):
            dist.init_process_group("gloo", timeout="soon")
    dist.init_process_group("gloo")
    uses = [use for use in list(globals().values()) if getattr(use, "__module__", "") == __name__]
    for use in uses[2:]:
        if use.__name__ in sys.argv[1:] or not sys.argv[1:]:
            result = use(dist.get_rank(), dist.get_world_size())
            values = [value.hex() for value in result.flatten().tolist()]
            sys.stdout.write(f"{use.__name__} {dist.get_rank()} {values}\n")
            sys.stdout.flush()
            dist.barrier()
    dist.destroy_process_group()
