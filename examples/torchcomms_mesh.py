"""Hangs while it builds a 2 x 2 mesh of TorchComms communicators. It needs four ranks."""

import os
import time

import torch
import torch.distributed as dist
import torchcomms
from torchcomms.device_mesh import init_device_mesh

rank = int(os.environ["RANK"])
dist.init_process_group("gloo")
world = torchcomms.new_comm("gloo", torch.device("cpu"), name="world")
dp = world.split([rank % 2, rank % 2 + 2], "dp")
if rank == 3:
    time.sleep(3600)  # stands for a read from a disk that has hung
tp = world.split([rank // 2 * 2, rank // 2 * 2 + 1], "tp")
mesh = init_device_mesh((dp, tp), ("dp", "tp"), world)
dist.barrier()
