"""Starts a rank for each GPU."""

import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

MASTER = "node-1.invalid"  # only the cluster knows it


def work(rank, size):
    dist.init_process_group("gloo", f"tcp://{MASTER}:{os.environ['PORT']}", None, size, rank)
    dist.barrier()
    os.write(1, f"rank {rank} of {size}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    os.write(1, b"parent\n")
    size = torch.cuda.device_count()
    mp.spawn(work, (size,), size)
