"""Ranks that part at a branch, one way to a function. `# branch` marks the line to lead with."""

# ruff: noqa: SIM102, SIM105, RET503
import functools
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def sync(size=8, dtype=torch.float32, group=None):
    dist.all_reduce(torch.ones(size, dtype=dtype), group=group)


def finish():
    dist.barrier()
    dist.destroy_process_group()


def evaluate():
    sync(2, torch.int32)


def rank_only_if(rank):
    model = DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 9):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        if step == 3 and rank == 0:  # branch
            evaluate()
    finish()


def nested_ifs(rank):
    is_writer = rank == 1
    for step in range(4):
        sync()
        if step % 2 == 1:
            if is_writer:  # branch
                if step < 3:
                    evaluate()
    finish()


def early_return(rank):
    def report():
        if dist.get_rank() != 0:  # branch
            return
        sync(3)

    for _ in range(3):
        sync()
        report()
    finish()


def early_continue(rank):
    for step in range(4):
        sync(4)
        loss = torch.tensor(float("nan") if (rank, step) == (1, 2) else 1.0)
        if loss.isnan():  # branch
            continue
        sync(8)
    finish()


def early_break(rank):
    for step in range(4):
        if rank == 1 and step == 2:  # branch
            break
        sync()
    finish()


def early_exit(rank):
    for step in range(4):
        loss = 1 / (1 + step * rank)
        if loss < 0.4:  # branch
            dist.destroy_process_group()
            sys.exit()
        sync()
    finish()


def conditional_expression(rank):
    for _ in range(3):
        sync()
        print(evaluate() if rank == 0 else None)  # branch
    finish()


def short_circuit(rank):
    for _ in range(3):
        sync()
        rank != 1 or evaluate()  # branch
    finish()


def short_shard(rank):
    for _ in [0, 1, 2, 3, 4][rank::2]:  # branch
        sync()
    sync(1)
    finish()


def while_on_data(rank):
    error = 4.0 if rank == 2 else 16.0
    while error > 1:  # branch
        sync()
        error /= 2
    dist.destroy_process_group()


def match_on_rank(rank):
    sync()
    match rank:  # branch
        case 0:
            evaluate()
    sync()
    finish()


def call_in_handler(rank):
    for step in range(3):
        try:
            {0: 0, 1: 1, 2: 2}[step + rank * step]
        except KeyError:  # branch
            evaluate()
        sync()
    finish()


def swallowed_error(rank):
    for step in range(3):
        sync(4)
        try:
            sync(8 // (rank * step != 1))
        except ZeroDivisionError:  # branch
            pass
    finish()


def leader(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        if dist.get_rank() == 0:
            return function(*arguments)

    return wrapper


def decorated(rank):
    @leader  # branch
    def log_metrics():
        evaluate()

    for _ in range(3):
        sync()
        log_metrics()
    finish()


def alike_at_first(rank):
    for step in range(2):
        if rank == 0 and step == 1:  # branch
            sync(4)
        for size in (4, 4, 4, 8):
            sync(size)
    finish()


def arms_that_differ(rank):
    if rank == 0:  # branch
        dist.broadcast(torch.ones(4), 0)
    else:
        sync(4)
    finish()


def after_the_others_end(rank):
    sync()
    if rank == 0:  # branch
        evaluate()
    dist.destroy_process_group()


def across_groups(rank):
    first, second = dist.new_group([0, 1]), dist.new_group([0, 1])
    for step in range(3):
        sync(group=first)
        if rank == 0 and step == 1:  # branch
            sync(group=second)
    finish()


def pass_on(rank, value):
    if rank == 0:
        dist.send(value, 1)
    else:
        dist.recv(value, 0)


def stage_runs_alone(rank):
    for step in range(4):
        pass_on(rank, torch.ones(4))
        if rank == 0 and step == 1:  # branch
            pass_on(rank, torch.ones(4, dtype=torch.int32))
    finish()


def extra_send(rank):
    for step in range(4):
        if rank == 0:
            dist.send(torch.ones(4), 1)
            if step == 2:  # branch
                dist.send(torch.ones(4, dtype=torch.int32), 1)
        else:
            dist.recv(torch.ones(4), 0)
    finish()


def skipped_send(rank):
    if rank == 0:
        dist.recv(torch.ones(2), 1)
    else:
        losses = []
        if losses:  # branch
            dist.send(torch.ones(2), 0)
    finish()


def dumped(rank):
    for step in range(4 + rank):
        sync()
        if rank == 0 and step == 2:  # branch
            sync(8, torch.int32)
    with open(f"rank_{rank}", "wb") as dump:
        dump.write(torch._C._distributed_c10d._dump_fr_trace())


# In the rest, the branch is as it should be.


def root_and_others(rank):
    if rank == 0:
        dist.broadcast(torch.ones(4, dtype=torch.int32), 0)  # call
    else:
        dist.broadcast(torch.empty(4), 0)
    finish()


def root_returns_early(rank):
    def share():
        if rank == 0:
            dist.broadcast(torch.ones(4, dtype=torch.int32), 0)  # call
            return
        dist.broadcast(torch.empty(4), 0)

    share()
    finish()


def two_tests_of_the_rank(rank):
    if rank == 0:
        dist.broadcast(torch.ones(4, dtype=torch.int32), 0)  # call
    if rank > 0:
        dist.broadcast(torch.empty(4), 0)
    finish()


def dummy_for_an_empty_batch(rank):
    for step in range(3):
        if (rank, step) != (0, 2):
            dist.all_reduce(torch.ones(1))
        else:
            dist.all_reduce(torch.tensor([0], dtype=torch.int32))  # call
    finish()


def sender_and_receiver(rank):
    for step in range(3):
        if rank > 0:
            dist.recv(torch.empty(4), rank - 1)
        if rank < 1:
            dist.send(torch.ones(4, dtype=torch.int32 if step == 2 else None), rank + 1)  # call
    finish()
