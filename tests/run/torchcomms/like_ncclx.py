"""A TorchComms backend, named "ncclx", that blocks when NCCL's would. It moves no data."""

import os
import time
from pathlib import Path

import torch
import torchcomms


def meet(place, rank, size):
    Path(f"{place}.{rank}").touch()
    while not all(Path(f"{place}.{each}").exists() for each in range(size)):
        time.sleep(0.05)


class LikeNcclx(torchcomms.TorchCommBackend):
    def init(self, device, name, options):
        self.name, self.splits = name, 0
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        meet(name, self.rank, self.size)

    def split(self, ranks, name, options):
        self.splits += 1
        meet(f"{self.name}.split{self.splits}", self.rank, self.size)
        if not ranks:
            return None
        part = LikeNcclx()
        part.name, part.splits, part.rank, part.size = name, 0, ranks.index(self.rank), len(ranks)
        return part

    def get_rank(self):
        return self.rank

    def get_size(self):
        return self.size

    def get_comm_name(self):
        return self.name

    def all_reduce(self, tensor, op, async_op):
        """It is only queued."""

    def finalize(self):
        pass


def connect():
    torchcomms.register_backend("ncclx", LikeNcclx)
    return torchcomms.new_comm("ncclx", torch.device("cpu"), name="world")
