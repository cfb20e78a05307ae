"""The DDP job of dry_run.py, as it is written for GPUs: 67 million parameters, and a DataLoader."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WIDTH, BLOCKS, CLASSES, BATCH, STEPS = 4096, 4, 10, 32, 2

gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(BLOCKS)]
layers = nn.Sequential(nn.Embedding(CLASSES, WIDTH), *blocks, nn.Linear(WIDTH, CLASSES))
model = DistributedDataParallel(layers.cuda(), device_ids=[gpu])
optimizer = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.arange(STEPS * BATCH * dist.get_world_size()) % CLASSES)
for (labels,) in DataLoader(data, BATCH, sampler=DistributedSampler(data), pin_memory=True):
    labels = labels.cuda(non_blocking=True)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(labels), labels)
    loss.backward()
    optimizer.step()
    dist.all_reduce(loss.detach())
dist.destroy_process_group()
