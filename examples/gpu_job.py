"""A GPU job with 800 million parameters. It works on one node of eight GPUs, and hangs on two."""

import os

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
model = nn.Sequential(*[nn.Linear(8192, 8192) for _ in range(12)]).cuda()
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(1000):
    model(torch.randn(512, 8192, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

    samples = torch.randn(1000, 8192, device="cuda")[rank::size]
    with torch.no_grad():
        scores = model(samples).mean(1)
    everyones = scores.new_empty(size * len(scores))
    dist.all_gather_into_tensor(everyones, scores)

dist.destroy_process_group()
