"""DDP for four steps, of which the last rank makes as many as the argument says."""

import gc
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(int(sys.argv[1]) if dist.get_rank() else 4):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
del model
gc.collect()  # torch can deadlock when DDP outlives its group
dist.destroy_process_group()
