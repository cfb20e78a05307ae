"""Loops in which rank 1 skips a step or runs out of data, and ones that only look like that."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

kept = []  # torch can deadlock when DDP is freed


def trainer():
    model = DDP(nn.Linear(4, 1))
    kept.append(model)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def loader(batches):
    return DataLoader(torch.arange(1.0, batches + 1).repeat(4, 1).t())


def skips_a_bad_loss(rank):
    model, optimizer = trainer()
    for step in range(1, 13):
        loss = model(torch.full((1, 4), torch.nan if (rank, step) == (1, 4) else 1.0)).sum()
        if loss.isnan():  # skips_a_bad_loss
            continue
        loss.backward()
        optimizer.step()
    dist.barrier()


def skips_a_batch(rank):
    model, optimizer = trainer()
    for batch in loader(12):
        if batch[0, 0] == 2:
            continue  # as every rank does
        if batch[0, 0] * rank == 6:  # skips_a_batch
            continue
        model(batch).sum().backward()
        optimizer.step()
    dist.destroy_process_group()


def steps_without_backward(rank):
    model, optimizer = trainer()
    for step in range(1, 9):
        loss = model(torch.ones(1, 4)).sum() * (step * rank != 3)
        if loss != 0:  # steps_without_backward
            loss.backward()
        optimizer.step()
    dist.barrier()


def skips_among_crops(rank):
    model, optimizer = trainer()
    for step in range(1, 31):
        loss = 0
        for crop in torch.ones(3, 1, 4):
            loss = loss + model(crop).sum() * (step * rank != 25)
        if loss == 0:  # skips_among_crops
            continue
        loss.backward()
        optimizer.step()
    dist.barrier()


def allocate(fails):
    if fails:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return torch.ones(1, 4)


def runs_out_of_memory(rank):
    model, optimizer = trainer()
    for step in range(1, 9):
        try:
            model(allocate(step * rank == 5)).sum().backward()
        except RuntimeError:  # runs_out_of_memory
            continue
        optimizer.step()
    dist.barrier()


def short_shard(rank):
    model, optimizer = trainer()
    shard = loader(5 - rank)
    for _ in range(3):
        for batch in shard:  # short_shard
            model(batch).sum().backward()
            optimizer.step()
    dist.barrier()


def skips_unseen(rank):
    model, optimizer = trainer()
    for step in range(1, 9):  # skips_unseen
        if step * rank == 3:  # skips_unseen
            continue
        model(torch.ones(1, 4)).sum().backward()
        optimizer.step()
    dist.barrier()


def filters_and_evaluates_alone(rank):
    model, optimizer = trainer()
    step = 0
    for batch in loader(12):
        if batch[0, 0] + rank == 2 and step:
            continue
        model(batch).sum().backward()
        optimizer.step()
        step += 1
        if step == 5 and rank == 0:  # filters_and_evaluates_alone
            dist.barrier()


def filters_and_gets_stuck(rank):
    model, optimizer = trainer()
    for batch in loader(12):
        if batch[0, 0] * rank == 2:
            continue
        if batch[0, 0] * rank == 6:
            time.sleep(600)  # filters_and_gets_stuck
        model(batch).sum().backward()
        optimizer.step()
