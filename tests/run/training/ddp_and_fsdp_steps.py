"""Training loops that end in a call on which the ranks disagree, so that a finding shows the step.

Each function that the command line names runs in a world of its own.
"""

import gc
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

DEVICE = torch.empty(0).device


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def loss_of(model, x=None):
    return model(torch.randn(2, 4) if x is None else x).square().mean()


def clashing():
    return torch.zeros(1, dtype=(torch.int32, torch.float32)[dist.get_rank()])


def plain(model=None, optimizer=None):
    model = model or DDP(network())
    optimizer = optimizer or sgd(model)
    for _ in range(3):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def after_three_steps():
    plain()
    dist.all_reduce(clashing())


def within_the_fourth():
    loss = loss_of(plain())
    dist.all_reduce(clashing())
    loss.backward()


def evaluation_between_steps():
    model = plain()
    with torch.no_grad():
        for x in DataLoader(torch.randn(6, 4), 2):
            loss_of(model, x)
    dist.all_reduce(clashing())


def accumulation():
    model = DDP(network())
    optimizer = sgd(model)
    for n, x in enumerate(DataLoader(torch.randn(16, 4), 2), 1):
        if n == 7:
            dist.all_reduce(clashing())
        loss_of(model, x).backward()
        if n % 3 == 0:
            optimizer.step()


def two_optimizers():
    models = [DDP(network()), DDP(network())]
    optimizers = [sgd(model) for model in models]
    for step in range(1, 5):
        for model, optimizer in zip(models, optimizers, strict=True):
            loss = loss_of(model)
            if step == 3 and model is models[1]:
                dist.all_reduce(clashing())
            loss.backward()
            optimizer.step()


def a_new_optimizer():
    plain(plain())
    dist.all_reduce(clashing())


def nested_optimizers():
    model = DDP(network())
    plain(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01))
    dist.all_reduce(clashing())


def overflowing_scaler():
    model = DDP(network())
    optimizer, scaler = sgd(model), torch.amp.GradScaler(DEVICE.type)
    for step in range(3):
        scaler.scale(loss_of(model) * (1 if step == 1 else torch.inf)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    dist.all_reduce(clashing())


def fsdp1():
    loss = loss_of(plain(FullyShardedDataParallel(network(), device_id=DEVICE)))
    dist.all_reduce(clashing())
    loss.backward()


def fsdp2_with_recomputation():
    model, mesh = network(), init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = sgd(model)
    for _ in range(3):
        x = torch.randn(2, 4, requires_grad=True)
        checkpoint(model, x, use_reentrant=True).sum().backward()
        optimizer.step()
    dist.all_reduce(clashing())


def no_optimizer():
    model = DDP(network())
    for _ in range(3):
        loss_of(model).backward()
    dist.all_reduce(clashing())


def raises():
    model = plain()
    if dist.get_rank() == 1:
        loss_of(model, torch.randn(2, 5))
    dist.barrier()


for name in sys.argv[1:]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{os.path.abspath(name)}", rank=rank, world_size=size)
    globals()[name]()
    gc.collect()  # torch can deadlock when DDP outlives its group
    dist.barrier()
    dist.destroy_process_group()
