"""NCCL jobs, one to a function, whose ranks can share one GPU. The argument names one."""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def exchange(rank, size, skip=False):
    ops = [dist.P2POp(dist.irecv, ones(10), (rank - 1) % size)]
    if not skip:
        ops.append(dist.P2POp(dist.isend, ones(10), (rank + 1) % size))
    for handle in dist.batch_isend_irecv(ops):  # fault
        handle.wait()


def trains(rank, size):
    torch.manual_seed(0)
    for wrap in (DistributedDataParallel, fully_shard):
        model = wrap(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)).cuda())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            loss = model(ones(4, 6) * (rank + 1)).square().mean()
            loss.backward()
            optimizer.step()
        sys.stdout.write(f"result {rank} {loss.item().hex()}\n")
    exchange(rank, size)


def healthy(rank, size):
    trains(rank, size)
    value = ones(8)
    for _ in range(3):
        exchange(rank, size)
        dist.broadcast(value, 1)
        dist.reduce(value, 0)
        dist.all_gather([ones(n + 1) for n in range(size)], ones(rank + 1))
        dist.reduce_scatter_tensor(ones(4), ones(4 * size))
        sending = list(range(1, size + 1))
        dist.all_to_all_single(
            ones((rank + 1) * size), ones(sum(sending)), [rank + 1] * size, sending
        )
        dist.gather(value, [ones(8) for _ in range(size)] if rank == 0 else None, 0)
        with dist._coalescing_manager():
            dist.all_reduce(value)
            dist.all_reduce(ones(3))
        handles = [dist.all_reduce(each, async_op=True) for each in ones(4, 8)]
        handles[-1].wait()
        dist.barrier()
    if rank == 0:
        time.sleep(4)
    dist.all_reduce(value)
    sys.stdout.write(f"result {rank} {value.sum().item().hex()}\n")


def two_backends(rank, size):
    group = dist.new_group(backend="cpu:gloo,cuda:nccl")
    dist.all_reduce(ones(4), group=group)
    tensors = [torch.ones(2), ones(4)][:: 1 - 2 * rank]
    for handle in [dist.all_reduce(each, group=group, async_op=True) for each in tensors]:
        handle.wait()


def captured(rank, size):
    value, graph = ones(8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        time.sleep(1)  # lets the sampler look during the capture
        dist.all_reduce(value, async_op=True).wait()
    graph.replay()
    assert value.sum().item() == 8 * size
    del graph


def steps(count, work):
    for _ in range(count):
        work()
        value = ones(8)
        dist.all_reduce(value)
        value.sum().item()


def slow_host(rank, size):
    steps(12, lambda: time.sleep(1.5 * (rank == 2)))


def slow_device(rank, size):
    steps(20, lambda: torch.cuda._sleep(int(2e8) * (rank == 2)))


def trains_until_told(rank, size):
    """After six steps, the last rank waits for a file."""
    model = DistributedDataParallel(nn.Linear(6, 6).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 9):
        while (rank, step) == (size - 1, 7) and not os.path.exists("enough"):
            time.sleep(0.1)
        loss = model(ones(4, 6) * rank).sum()
        loss.backward()
        optimizer.step()
        loss.item()


def late(rank, size):
    steps(1, lambda: time.sleep(15 * (rank == 2)))


def slow_until_told(rank, size):
    done = ones(1).zero_()
    while not done.item():
        time.sleep(3 * rank)
        done.fill_(os.path.exists("enough"))
        dist.all_reduce(done)


def leaves_early(rank, size):
    """Rank 0 aborts its groups, and both ranks go on with work of their own."""
    if rank == 0:
        dist.distributed_c10d._abort_process_group()
    time.sleep(30)
    sys.exit()


def message_dtype(rank, size):
    if rank == 0:
        dist.send(ones(10, dtype=torch.int64), 1)  # fault
    else:
        dist.recv(ones(10), 0)


def other_collective(rank, size):
    if rank == 1:
        dist.broadcast(ones(1024), 0)  # fault
    else:
        dist.all_reduce(ones(1024))


def other_size(rank, size):
    dist.all_reduce(ones(1 << (20 if rank == 1 else 22)))  # fault


def absent(rank, size):
    if rank == 2:
        time.sleep(600)  # fault
    for _ in range(40):
        dist.all_reduce(ones(8))


def both_receive(rank, size):
    for first, second in [(dist.send, dist.recv)[:: 1 - 2 * rank], (dist.recv, dist.send)]:
        first(ones(8), 1 - rank)  # fault
        second(ones(8), 1 - rank)


def both_send_first(rank, size):
    dist.send(ones(8), 1 - rank)
    dist.recv(ones(8), 1 - rank)


def skipped_send(rank, size):
    for step in range(3):
        exchange(rank, size, skip=(rank, step) == (1, 2))
        torch.cuda.synchronize()


def stalled_device(rank, size):
    if rank == 1:
        torch.cuda._sleep(int(1e11))
    dist.all_reduce(ones(8))


def out_of_memory(rank, size):
    if rank == 1:
        torch.ones(1 << 40, device="cuda")  # fault
    dist.all_reduce(ones(8))


def buffer_touched(rank, size, touch):
    for _ in range(2):
        value = ones(1 << 22)
        if rank == 0:
            handle = dist.isend(value, 1)
            touch(value)
            handle.wait()
        else:
            time.sleep(0.5)
            dist.recv(value, 0)
            sys.stdout.write(f"received {value.min().item()}\n")


def buffer_written(rank, size):
    buffer_touched(rank, size, lambda value: value.zero_())  # fault


def buffer_freed(rank, size):
    buffer_touched(rank, size, lambda value: setattr(value, "data", ones(1)))


if __name__ == "__main__":
    # NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own.
    os.environ.update(NCCL_HOSTID=f"host{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(0)
    ones(8).zero_().sum().item()  # loading a kernel later would block behind a stuck operation
    dist.init_process_group(
        "nccl",
        timeout=timedelta(seconds=int(os.environ.get("TIMEOUT_S", 90))),
        device_id=torch.device("cuda", 0) if "EAGER" in os.environ else None,
    )
    dist.all_reduce(ones(8))
    torch.cuda.synchronize()
    if "READY_PREFIX" in os.environ:
        open(f"{os.environ['READY_PREFIX']}{dist.get_rank()}", "w").close()
    globals()[sys.argv[1]](dist.get_rank(), dist.get_world_size())
    torch.cuda.synchronize()
    dist.destroy_process_group()
