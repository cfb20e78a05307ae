"""Bucketed gradient reduction with a cap on the number of tracked handles."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist


def main():
    timeout = timedelta(seconds=int(os.environ.get("PG_TIMEOUT_S", 600)))
    dist.init_process_group("gloo", timeout=timeout)
    rank = dist.get_rank()

    max_pending = 3 if rank == 1 else 4  # fault
    buckets = [torch.ones(size) for size in (8_000_000, 1024, 1024, 1024)]
    pending = []
    for bucket in buckets:
        work = dist.all_reduce(bucket, async_op=True)  # fault
        pending = [*pending, work][-max_pending:]  # fault
    for work in pending:
        work.wait()
    print(f"rank {rank} bucket means {[bucket.mean().item() for bucket in buckets]}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
