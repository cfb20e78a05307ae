"""What all programs share: how they start, make data, print results and end."""

import hashlib
import os
import random

import nccl_stand_in
import torch
import torch.distributed as dist

# Each program has values of its own for these.
NAME, BACKEND, LENGTH, DTYPE = "", "gloo", 4, torch.float32
MEETS_IN_A_FILE, BINDS_DEVICE, CONNECT_S = False, False, 0.0


def start():
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    options = {}
    if BACKEND != "gloo":
        os.environ["NCCL_STAND_IN_CONNECT_S"] = str(CONNECT_S)
        nccl_stand_in.install(BACKEND)
        options = {"device_id": nccl_stand_in.DEVICE} if BINDS_DEVICE else {}
    if MEETS_IN_A_FILE:
        join_world("first", rank, size, **options)
    else:
        dist.init_process_group(backend_name(), **options)
    return rank, size


def backend_name():
    return "gloo" if BACKEND == "gloo" else "nccl"


def shared_file(name):
    return os.path.abspath(f"{NAME}.{name}.store")


def join_world(name, rank, size, **options):
    place = f"file://{shared_file(name)}"
    dist.init_process_group(backend_name(), place, rank=rank, world_size=size, **options)


def numbers(salt=0, times=1):
    """Small whole numbers, whose sum is exact in any order."""
    return ((torch.arange(LENGTH * times) + 7 * int(os.environ["RANK"]) + salt) % 23).to(DTYPE)


def zeros(times=1):
    return torch.zeros(LENGTH * times, dtype=DTYPE)


def shuffled(items, seed):
    return random.Random(seed).sample(list(items), len(items))


def lazy_group(ranks, **options):
    """nccl2 would otherwise connect at once, and need the ranks that are no members for it."""
    if BACKEND == "nccl2":
        options["pg_options"] = nccl_stand_in.Options(lazy_init=True)
    return dist.new_group(ranks, **options)


def side_group(ranks=None):
    return dist.new_group(ranks, backend="gloo")


def host_group():
    """All ranks, in a group whose calls block the host."""
    return dist.group.WORLD if BACKEND == "gloo" else side_group()


def synchronize():
    if BACKEND != "gloo":
        nccl_stand_in.synchronize()


def meet():
    dist.barrier()
    synchronize()


def as_plain_data(result):
    if isinstance(result, torch.Tensor):
        return result.tolist()
    if isinstance(result, list | tuple):
        return [as_plain_data(each) for each in result]
    return result


def show(step, result):
    synchronize()
    digest = hashlib.sha256(repr(as_plain_data(result)).encode()).hexdigest()[:12]
    # One write, so that the ranks' lines stay whole.
    os.write(1, f"{NAME} rank {os.environ['RANK']} {step} {digest}\n".encode())
