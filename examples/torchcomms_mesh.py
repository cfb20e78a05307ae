"""Builds a 2 x 2 mesh of TorchComms communicators, and hangs. It needs torchcomms and four ranks.

One rank waits for the others before it has made the second dimension.
"""

import os

import torch
import torchcomms
from torchcomms.device_mesh import init_device_mesh

rank = int(os.environ["RANK"])
members = {"dp": [rank % 2, rank % 2 + 2], "tp": [rank // 2 * 2, rank // 2 * 2 + 1]}

world = torchcomms.new_comm("gloo", torch.device("cpu"), name="world")
dp = world.split(members["dp"], "dp")
if rank == 3:
    world.barrier(async_op=False)
tp = world.split(members["tp"], "tp")
mesh = init_device_mesh((dp, tp), ("dp", "tp"), world)
torch.distributed.all_reduce(torch.ones(4), group=mesh.get_group("dp"))
