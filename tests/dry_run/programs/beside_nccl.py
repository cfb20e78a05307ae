"""Jobs for two ranks that each see one GPU. On a real one, they pass for two hosts."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor, parallel

WIDTH = 1024


def model():
    return nn.Sequential(*[nn.Linear(WIDTH, WIDTH) for _ in range(2)], nn.LayerNorm(WIDTH)).cuda()


def train(module):
    optimizer = torch.optim.AdamW(module.parameters(), foreach=False)
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16):
            output = module(torch.randn(64, WIDTH, device="cuda"))
        output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(output.detach().clone())  # its dtype is autocast's choice


def ddp():
    layers = nn.SyncBatchNorm.convert_sync_batchnorm(model().append(nn.BatchNorm1d(WIDTH).cuda()))
    train(nn.parallel.DistributedDataParallel(layers, device_ids=[0]))


def fsdp1():
    train(fsdp.FullyShardedDataParallel(model(), device_id=0))


def fsdp2():
    layers, mesh = model(), init_device_mesh("cuda", (2,))
    for each in (*layers[:2], layers):
        fsdp.fully_shard(each, mesh=mesh)
    train(layers)
    nn.utils.clip_grad_norm_(layers.parameters(), 1.0)


def tensor_parallel():
    mesh = init_device_mesh("cuda", (2,))
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    train(parallel.parallelize_module(model(), mesh, plan))
    rows = distribute_tensor(torch.ones(WIDTH, WIDTH), mesh, [Shard(0)])
    rows.redistribute(mesh, [Shard(1)]).full_tensor().sum().item()


def pipeline():
    stage = pipelining.PipelineStage(model(), dist.get_rank(), 2, torch.device("cuda", 0))
    schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    batch = torch.randn(256, WIDTH, device="cuda")
    schedule.step(target=batch) if dist.get_rank() else schedule.step(batch)


def odd_arguments():
    """Print, for each call and each odd tensor, whether it is refused."""
    alone = [dist.new_group([rank]) for rank in (0, 1)][dist.get_rank()]

    def plain(like):
        return torch.ones(like.shape, dtype=like.dtype, device=like.device)

    tensors = {
        "transposed": lambda: torch.ones(4, 4, device="cuda").T,
        "strided": lambda: torch.ones(4, 8, device="cuda")[:, ::2],
        "on the host": lambda: torch.ones(4, 4),
        "int16": lambda: torch.ones(4, 4, dtype=torch.int16, device="cuda"),
        "bool": lambda: torch.ones(4, 4, dtype=torch.bool, device="cuda"),
        "complex": lambda: torch.ones(4, 4, dtype=torch.complex64, device="cuda"),
    }
    calls = {
        "all_reduce": lambda x: dist.all_reduce(x, group=alone),
        "broadcast": lambda x: dist.broadcast(x, dist.get_rank(), alone),
        "reduce": lambda x: dist.reduce(x, dist.get_rank(), group=alone),
        "all_gather from": lambda x: dist.all_gather([plain(x)], x, alone),
        "all_gather to": lambda x: dist.all_gather([x], plain(x), alone),
        "gather_into_tensor from": lambda x: dist.all_gather_into_tensor(plain(x), x, alone),
        "gather_into_tensor to": lambda x: dist.all_gather_into_tensor(x, plain(x), alone),
        "reduce_scatter from": lambda x: dist.reduce_scatter(plain(x), [x], group=alone),
        "reduce_scatter to": lambda x: dist.reduce_scatter(x, [plain(x)], group=alone),
        "scatter_tensor from": lambda x: dist.reduce_scatter_tensor(plain(x), x, group=alone),
        "scatter_tensor to": lambda x: dist.reduce_scatter_tensor(x, plain(x), group=alone),
        "all_to_all_single from": lambda x: dist.all_to_all_single(plain(x), x, group=alone),
        "all_to_all_single to": lambda x: dist.all_to_all_single(x, plain(x), group=alone),
        "all_to_all from": lambda x: dist.all_to_all([plain(x)], [x], alone),
        "all_to_all to": lambda x: dist.all_to_all([x], [plain(x)], alone),
        "gather from": lambda x: dist.gather(x, [plain(x)], dist.get_rank(), alone),
        "gather to": lambda x: dist.gather(plain(x), [x], dist.get_rank(), alone),
        "scatter from": lambda x: dist.scatter(plain(x), [x], dist.get_rank(), alone),
        "scatter to": lambda x: dist.scatter(x, [plain(x)], dist.get_rank(), alone),
    }
    for kind, make in tensors.items() if dist.get_rank() == 0 else ():
        for name, call in calls.items():
            try:
                call(make())
                print(f"{name}, {kind}: accepted")
            except (RuntimeError, TypeError, ValueError):
                print(f"{name}, {kind}: refused")


os.environ["NCCL_HOSTID"] = f"host{os.environ['RANK']}"
torch.cuda.set_device(0)
torch.ones(1, device="cuda").item()
dist.init_process_group("nccl")
globals()[sys.argv[1]]()
dist.barrier(device_ids=[0])
dist.destroy_process_group()
