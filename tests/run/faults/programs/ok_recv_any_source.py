"""Parameter server that answers workers in order of arrival."""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def main():
    timeout = timedelta(seconds=int(os.environ.get("PG_TIMEOUT_S", 600)))
    dist.init_process_group("gloo", timeout=timeout)
    rank, world = dist.get_rank(), dist.get_world_size()

    update = torch.full((4,), float(rank))
    if rank == 0:
        for _ in range(2 * (world - 1)):
            sender = dist.recv(update)
            dist.send(update * 2, dst=sender)
    else:
        for _ in range(2):
            time.sleep(0.1 * (world - rank))
            reply = torch.empty(4)
            dist.send(update, dst=0)
            dist.recv(reply, src=0)
            assert torch.equal(reply, update * 2)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
