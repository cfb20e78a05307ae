"""Jobs that make their worlds themselves. The argument names the one to run."""

import multiprocessing
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def meet(name, rank, size):
    dist.init_process_group("gloo", f"file://{os.path.abspath(name)}", rank=rank, world_size=size)


def across_worlds(member, prefix="sync"):
    """Make a group of two as RL frameworks do."""
    store, timeout = dist.PrefixStore(prefix, dist.FileStore("sync")), timedelta(minutes=10)
    group, _ = c10d._new_process_group_helper(2, member, [], "gloo", store, "sync", timeout=timeout)
    c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    return group


def raises_in_a_process(process):
    meet("world", process, 3)
    dist.barrier()
    dist.all_reduce({0: torch.ones(2), 1: torch.ones(2)}[process])


def raises_in_a_pool(process):
    raises_in_a_process(process)


def push_weights(process, generate=lambda: None, engine_dtype=torch.float32):
    """Processes 0 and 1 train. Process 2 is an engine, and shares a group with trainer 1."""
    is_trainer = process < 2
    meet("trainers", process, 2) if is_trainer else meet("engine", 0, 1)
    sync = across_worlds(process - 1) if process else None
    weights = torch.ones(16, dtype=torch.float32 if is_trainer else engine_dtype)
    for step in range(3):
        if is_trainer:
            dist.all_reduce(weights)
        elif step == 1:
            generate()
        if process:
            dist.broadcast(weights, src=0, group=sync)


def engine_is_slow(process):
    push_weights(process, lambda: time.sleep(5))


def engine_is_stuck(process):
    push_weights(process, lambda: time.sleep(600))


def engine_has_another_dtype(process):
    push_weights(process, engine_dtype=torch.int32)


def group_is_made_again(process):
    meet(f"world{process}", 0, 1)
    for size in (4, 8):
        sync = across_worlds(process, prefix=f"sync{size}")
        dist.all_reduce(torch.ones(size), group=sync)
        time.sleep(1)
        dist.destroy_process_group(sync)


def two_worlds_at_one_store(process):
    world, rank = divmod(process, 2)
    time.sleep(0.5 * (world != rank))  # so that the ranks of the two worlds arrive crossed
    store = dist.PrefixStore(f"world{world}", dist.FileStore("store"))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    dist.all_reduce(torch.ones(4 + world))
    time.sleep(2)


def main(scenario, process):
    scenario(process)
    dist.destroy_process_group()


if __name__ == "__main__":
    scenario, context = globals()[sys.argv[1]], multiprocessing.get_context("fork")
    if scenario is raises_in_a_pool:
        context.Pool(3).starmap(main, [(scenario, n) for n in range(3)], chunksize=1)
    ranks = [context.Process(target=main, args=(scenario, n)) for n in range(int(sys.argv[2]))]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
