"""Small jobs, one to a function, that each run in a world of their own.

The first argument is a JSON file of names to [function, ranks, options, port]. Ranks are forked, so
that torch is imported once. With `--on-gpu FUNCTION OPTIONS`, this is one rank on NCCL.
"""

import json
import os
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

DTYPES = (torch.float64, torch.bfloat16, torch.float16, torch.int8, torch.int64, torch.complex64)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 40), nn.Tanh(), nn.Linear(40, 8))


def batch(rank, step, change):
    """`change` is the rank and the step at which one value is other, and what is added to it."""
    data = torch.randn(
        4, 8, generator=torch.Generator().manual_seed(10 * step + rank), device="cpu"
    )
    if change and change[:2] == [rank, step]:
        data[1, 2] += float(change[2])
    return data.to(torch.get_default_device())


def train(rank, wrap="ddp", steps=5, change=None, scaled=False, timed=False, extra_at=None):
    model = network()
    if wrap == "fsdp":
        mesh = init_device_mesh(torch.get_default_device().type, (dist.get_world_size(),))
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if wrap == "hooked":
        model.register_comm_hook(None, allreduce_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=4.0, enabled=scaled)
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(batch(rank, step, change)).square().mean()
        scaler.scale(loss).backward()  # backward
        scaler.step(optimizer)
        scaler.update()
        if timed:
            dist.all_reduce(torch.tensor([time.perf_counter()]))  # timing
        if step == extra_at:
            dist.all_reduce(torch.ones(3))  # extra
        if rank == 0:
            print(f"step {step} loss {loss.item()!r}")
    dist.broadcast(torch.full((20,), loss.item()), 0)
    dist.barrier()


def pipeline(rank, change=None):
    torch.manual_seed(rank)
    module = nn.Linear(8, 8)
    stage = PipelineStage(module, rank, 3, torch.get_default_device())
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        data = batch(rank, step, change)
        inputs, target = ((data,), None) if rank == 0 else ((), data if rank == 2 else None)
        schedule.step(*inputs, target=target)  # schedule
        optimizer.step()


def everything(rank):
    """Every kind of call, and all that a job may do to its buffers by right."""
    size = dist.get_world_size()
    on_gloo = dist.get_backend() == "gloo"

    def own(*shape, dtype=torch.float32):
        return (torch.arange(torch.Size(shape).numel()).view(shape) % 7 + rank).to(dtype)

    for dtype in DTYPES:
        dist.all_reduce(own(5001, dtype=dtype))
        dist.broadcast(own(3, dtype=dtype), 1)
    dist.all_gather([own(3, dtype=torch.bool) for _ in range(size)], own(3, dtype=torch.bool))
    dist.all_reduce(own(0))
    dist.all_reduce(own(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))
    whole = own(size * 4)
    dist.all_gather_into_tensor(whole, whole[4 * rank : 4 * rank + 4])
    dist.reduce_scatter_tensor(own(4), own(4 * size))
    dist.all_to_all_single(own(size), own(size))
    dist.reduce(own(6), 0)
    dist.gather(own(2), [own(2) for _ in range(size)] if rank == 0 else None, 0)
    dist.scatter(own(2), [own(2) for _ in range(size)] if rank == 0 else None, 0)
    dist.all_reduce(torch.full((2,), -torch.inf), dist.ReduceOp.MAX)
    dist.all_gather_object([None] * size, "x" * (os.getpid() % 97) + str(os.getpid()))
    dist.all_reduce(torch.tensor([time.time()], dtype=torch.float64), dist.ReduceOp.MIN)
    functional.all_reduce(own(9), "sum", dist.group.WORLD).mul(rank)
    with torch.inference_mode(), torch.autocast(torch.get_default_device().type):
        dist.all_reduce(own(9))

    views = own(3, 8).unbind()
    for handle in reversed([dist.all_reduce(view, async_op=True) for view in views]):
        handle.wait()
    early = own(8)
    handle = dist.all_reduce(early, async_op=True)
    dist.barrier()
    early.add_(rank)
    handle.wait()
    ring = [
        dist.P2POp(dist.irecv, own(4), (rank - 1) % size),
        dist.P2POp(dist.isend, own(2, 2), (rank + 1) % size),
    ]
    for handle in dist.batch_isend_irecv(ring):
        handle.wait()
    if on_gloo:
        dist.all_reduce(own(4).to_sparse())
        for _ in range(size - 1 if rank == 0 else 0):
            dist.recv(own(4))
        if rank:
            dist.send(own(4), 0)


def messages(rank, spoiled=None):
    for number in range(1, 101):
        data = torch.full((64,), float(number))
        if rank == 0:
            dist.send(data, 1)  # send
            continue
        handle = dist.irecv(data.zero_(), 0)  # receive
        if number in (spoiled or ()):
            while data[-1] != number:
                time.sleep(0.01)
            data.numpy()[7] = 0
        handle.wait()


def overtaken_send(rank):
    """On NCCL, a large send cannot leave before its receive is posted."""
    data = torch.ones(1 << 25)
    (dist.recv if rank else dist.send)(data, 1 - rank)
    data.data.add_(0)  # loading a kernel would wait for the send
    if rank == 0:
        handle = dist.isend(data, 1)
        data.data.add_(1)
        handle.wait()
    else:
        time.sleep(3)
        dist.recv(data, 0)
    torch.cuda.synchronize()


def result_overwritten(rank):
    store = dist.distributed_c10d._get_default_store()
    for step in range(3):
        data = torch.ones(64)
        handle = dist.all_reduce(data, async_op=True)  # reduce
        if (rank, step) == (2, 1):
            while not bool((data == 3).all()):
                time.sleep(0.01)
            store.wait(["done0", "done1"])  # or the change could still reach them
            data.numpy()[:2] = 2, 4
        handle.wait()
        if step == 1:
            store.set(f"done{rank}", "")


def interleaved(rank, backwards=False):
    if backwards:
        dist.new_group()
    groups = [dist.new_group(group_desc=name) for name in ("one", "other")]
    for step in range(4):
        order = groups[::-1] if backwards else groups
        values = [torch.full((32,), step + rank + groups.index(group)) for group in order]
        for handle in [
            dist.all_reduce(value, group=group, async_op=True)
            for value, group in zip(values, order, strict=True)
        ]:
            handle.wait()


def two_lines(rank, extra_at=None, swapped_at=None):
    def one(value):
        dist.all_reduce(torch.full((32,), value))  # one

    def other(value):
        dist.all_reduce(torch.full((32,), -value))  # other

    for step in range(1, 5):
        for call in (other, one) if step == swapped_at else (one, other):
            call(step)
        if step == extra_at:
            dist.all_reduce(torch.full((32,), 9))  # third


def masked(rank):
    for _ in range(3):
        dist.broadcast(torch.full((4, 4), -torch.inf).triu(1), 1)


def sum_overflows(rank):
    dist.all_reduce(torch.full((4,), 40000.0, dtype=torch.float16))


def long(rank, change_at=None):
    for first in range(0, 7000, 20):
        values = (call + (call == change_at) for call in range(first, first + 20))
        for handle in [
            dist.all_reduce(torch.full((32,), value), async_op=True) for value in values
        ]:
            handle.wait()


def run_rank(function, options, backend="gloo"):
    dist.init_process_group(backend, timeout=timedelta(seconds=100))
    globals()[function](dist.get_rank(), **options)
    dist.destroy_process_group()


def fork_world(name, function, ranks, options, port):
    children = []
    for rank in range(ranks):
        children.append(os.fork())
        if children[-1] == 0:
            os.environ.update(
                MASTER_ADDR="127.0.0.1", MASTER_PORT=port, RANK=str(rank), WORLD_SIZE=str(ranks)
            )
            sys.stdout = open(f"{name}.log", "a", buffering=1)  # noqa: SIM115
            try:
                run_rank(function, options)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * ranks, name
    return children


if __name__ == "__main__":
    if sys.argv[1] == "--on-gpu":
        # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"host-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
        torch.set_default_device("cuda:0")
        run_rank(sys.argv[2], json.loads(sys.argv[3]), "nccl")
    else:
        worlds = json.loads(Path(sys.argv[1]).read_text())
        pids = {name: fork_world(name, *world) for name, world in worlds.items()}
        Path("pids.json").write_text(json.dumps(pids))
