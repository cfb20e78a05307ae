"""What the scenarios share. It is imported before any group is made."""

import functools
import itertools
import os
import time
from datetime import timedelta

import torch.distributed as dist

WARM = 10  # rounds, after which a site's arguments and buffers are no longer looked at closely
ROUNDS = 24
LONG = timedelta(seconds=100)
STAND_IN = os.environ.get("NCCL_STAND_IN", "")

SCENARIOS = {}
_wait = dist.Work.wait  # not yet wrapped
_meetings = itertools.count()


def scenario(on=("gloo", "nccl", "nccl2")):
    def register(function):
        if (STAND_IN or "gloo") in on:
            SCENARIOS[function.__name__] = function
        return function

    return register


def say(text):
    os.write(1, f"rank {os.environ['RANK']} {text}\n".encode())  # one write, so it stays whole


def finish_unseen(handle):
    """Let a collective end, so that abusing its buffers cannot race with the backend."""
    _wait(handle, LONG)


def meet_unseen():
    store, key = dist.distributed_c10d._get_default_store(), f"meeting{next(_meetings)}"
    store.set(f"{key}/{dist.get_rank()}", "")
    store.wait([f"{key}/{1 - dist.get_rank()}"])


def destroy(group=None):
    dist.barrier(group)
    meet_unseen()
    # torch 2.7 joins Gloo's threads with the GIL held, which they need to free their last tensors.
    time.sleep(0.1)
    dist.destroy_process_group(group)


def poll(handle):
    while not handle.is_completed():
        time.sleep(0.0005)


@functools.cache
def gloo_group():
    return dist.new_group(backend="gloo") if STAND_IN else dist.group.WORLD


def in_turn(*deeds):
    """Yield None while a site warms up, and then each deed.

    A site is watched for three calls after a change, so each deed is followed by three Nones, but
    the last, which is done once more while it is watched.
    """
    yield from [None] * WARM
    for deed in deeds[:-1]:
        yield from (deed, None, None, None)
    yield from (deeds[-1], deeds[-1], *[None] * 6)
