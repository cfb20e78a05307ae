"""Scenarios with threads, forks, and groups and worlds that come and go."""

import gc
import os
import sys
import threading

import torch
import torch.distributed as dist

from differential.stage import ROUNDS, WARM, destroy, finish_unseen, meet_unseen, scenario

_SEGMENT_CALLS = 1 << 14  # each takes two slots


def repeat_calls(group=None, rounds=ROUNDS):
    value = torch.ones(2)
    for _ in range(rounds):
        dist.all_reduce(value, dist.ReduceOp.MAX, group)
        dist.all_reduce(value, dist.ReduceOp.MIN, group, async_op=True).wait()
    return value


@scenario()
def threads(rank):
    groups = [dist.new_group(backend="gloo") for _ in range(3)]
    for group in groups:
        repeat_calls(group, 1)  # a group's first call is an event, which would race
    workers = [threading.Thread(target=repeat_calls, args=(g, 3 * ROUNDS)) for g in groups[1:]]
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(1e-5)
    gc.set_threshold(1, 1000, 1000)  # so that finalizers could run at any allocation
    for worker in workers:
        worker.start()
    repeat_calls(groups[0], 3 * ROUNDS)
    for worker in workers:
        worker.join()
    sys.setswitchinterval(interval)
    gc.set_threshold(*thresholds)


@scenario()
def waited_by_another_thread(rank):
    for _ in range(ROUNDS):
        waiter = threading.Thread(target=dist.all_reduce(torch.ones(2), async_op=True).wait)
        waiter.start()
        waiter.join()


@scenario()
def groups_made_again(rank):
    """A new group is likely to get the address of the one before."""
    for _ in range(5):
        group = dist.new_group()
        repeat_calls(group, WARM)
        destroy(group)
        del group


@scenario()
def forked_with_a_call_in_flight(rank):
    """The child must write nothing into its parent's recording."""
    for turn in range(ROUNDS):
        handles = [dist.all_reduce(torch.ones(2), async_op=True) for _ in range(2)]
        for handle in handles:
            finish_unseen(handle)
        if turn == ROUNDS - 2:
            in_a_child(handles.clear)
        for handle in handles:
            handle.wait()


def in_a_child(function, *arguments):
    if not (child := os.fork()):
        function(*arguments)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@scenario(on=("gloo",))
def into_another_segment(rank):
    """It has to define the signatures, the stacks and the subjects again."""
    alone, _ = dist.new_subgroups(1)
    layer = torch.nn.Linear(2, 2)
    layer(torch.ones(2)).sum().backward()
    for left in range(WARM, -1, -1):  # a watched operation would keep calls in Python
        held = dist.all_reduce(value := torch.ones(2), async_op=True)
        if left:
            held.wait()
    for turn in range(0 if rank else _SEGMENT_CALLS):
        dist.all_reduce(layer.bias.grad if turn % 64 else value.clone(), group=alone)
    finish_unseen(held)
    value.add_(1)
    held.wait()
    meet_unseen()


def world_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    repeat_calls()


@scenario()
def other_worlds(rank):
    """The same sites serve each world, and then a child's."""
    for number in range(2):
        destroy()
        if number and not rank and not os.environ.get("NCCL_STAND_IN"):
            in_a_child(world_of_one)
        place = f"file://{os.path.abspath(f'world{number}')}"
        dist.init_process_group("gloo", place, rank=rank, world_size=2)
        repeat_calls()
