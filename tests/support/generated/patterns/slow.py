"""A rank that is merely late, in places where an absent one would be a fault."""

import ctypes
import os
import subprocess
import threading
import time

import torch.distributed as dist

from generated.catalogue import a_rank, pattern, some_ranks
from generated.patterns.calls import CALLS
from generated.patterns.common import meet, numbers


def sleeping(seconds):
    time.sleep(seconds)


def in_a_child_process(seconds):
    subprocess.run(["sleep", str(seconds)], check=True)


def reading_a_pipe(seconds):
    with os.popen(f"sleep {seconds}") as pipe:
        pipe.read()


def waiting_for_a_lock(seconds):
    lock = threading.Lock()
    lock.acquire()
    lock.acquire(timeout=seconds)


def holding_the_gil(seconds):
    """No other thread of the process runs meanwhile, as during a long pickle.loads()."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


DELAYS = (sleeping, in_a_child_process, reading_a_pipe, waiting_for_a_lock, holding_the_gil)


@pattern(delay=DELAYS, late=a_rank, call=CALLS)
def late_for_a_call(rank, size, delay, late, call, seconds):
    if rank == late:
        delay(seconds)
    return call(dist.group.WORLD)[1]


@pattern(delay=DELAYS, late=a_rank, members=some_ranks, call=CALLS)
def late_to_make_a_group(rank, size, delay, late, members, call, seconds):
    if rank == late:
        delay(seconds)
    group = dist.new_group(members)
    return call(group)[1] if rank in members else None


@pattern(late=a_rank, steps=(8, 20))
def late_in_every_step(rank, size, late, steps, seconds):
    values = [numbers(step) for step in range(steps)]
    for value in values:
        time.sleep(seconds / steps if rank == late else 0)
        dist.all_reduce(value)
    return values


@pattern(has_varying_records=True, delay=DELAYS, late=a_rank, call=CALLS)
def late_in_an_exception_handler(rank, size, delay, late, call, seconds):
    try:
        if rank == late:
            raise OSError("the first copy of the shard is unreadable")
    except OSError:
        delay(seconds)
        return call(dist.group.WORLD)[1]
    return call(dist.group.WORLD)[1]


@pattern(is_last=True, delay=DELAYS, saver=a_rank)
def saving_after_the_others_have_left(rank, size, delay, saver, seconds):
    value = numbers()
    dist.all_reduce(value)
    meet()
    if rank == saver:
        delay(seconds)
    return value
