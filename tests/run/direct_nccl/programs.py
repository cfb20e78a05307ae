"""Jobs that call the real libnccl directly, one to a function. Only some of them import torch."""

import ctypes
import os
import random
import sys
import threading
import time
from pathlib import Path

from real_nccl.library import Nccl, join, place

rank, size = place() if "REAL_NCCL_RANK" in os.environ else (0, 1)


def synchronize():
    """The stand-in's kernels end at once, so this takes the place of a wait for a hung one."""
    time.sleep(600)


def meet(name):
    """Wait for all ranks by a means that no recorder sees."""
    Path(f"{name}{rank}").touch()
    while len(list(Path().glob(f"{name}[0-9]"))) < size:
        time.sleep(0.01)


def join_torch():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    return dist


def correct():
    nccl, world = join("model")
    half = world.split(rank % 2, -rank)
    for step in range(1, 10):
        world.all_reduce(step)
        world.broadcast(8, step % size, "int64")
        world.reduce(3, 1)
        world.all_gather(4, "bfloat16")
        world.reduce_scatter(5)
        world.all_to_all(2)
        half.all_reduce(1 + rank % 2)
        with nccl.group():
            world.send(6 + rank, (rank + 1) % size)
            world.recv(6 + (rank - 1) % size, (rank - 1) % size)
    meet("done")
    half.destroy()
    world.destroy()
    assert "torch" not in sys.modules


def correct_but_unalike():
    nccl, world = join()
    world.broadcast(*((4, 0, "float32") if rank else (16, 0, "uint8")))
    world.recv(3, 0, "int64") if rank else world.send(24, 1, "int8")
    if rank:
        world.all_reduce(0)
    with nccl.group():
        world.send(2, rank)  # NCCL drops a message to oneself within one buffer
        world.recv(2, rank)
    with nccl.group():
        for call in (world.send, world.recv) if rank else (world.recv, world.send):
            call(5, 1 - rank)
    if not rank:
        time.sleep(1.5)
    worker = threading.Thread(target=world.all_reduce, args=(7,))
    worker.start()
    worker.join()
    if not os.fork():
        sys.exit()
    os.wait()
    world.all_gather(1)
    meet("done")


def correct_with_graphs():
    def gather_twice():
        world.all_gather(64, "float16")
        world.all_gather(32, "float16")

    nccl, world = join()
    world.all_reduce(1)
    if rank:
        with nccl.capture() as graph:
            gather_twice()
    for step in range(5):
        graph.replay() if rank else gather_twice()
        world.all_reduce(2 + step)
    meet("done")


def correct_in_many_segments():
    _, world = join()
    for step in range(20_000):
        world.all_reduce(1 + step % 100)
        if not step % 500:
            time.sleep(0.02)  # the supervisor shares a loaded machine
    meet("done")


def correct_after_torch():
    dist = join_torch()
    _, world = join()
    dist.barrier()
    dist.destroy_process_group()
    if rank:
        time.sleep(3)
    world.all_reduce(4)
    meet("done")


def size_mismatch():
    _, world = join()
    world.all_reduce(4)
    world.all_reduce(17 if rank == 1 else 16)  # size_mismatch
    meet("done")


def other_collective():
    _, world = join()
    if rank == 2:
        world.broadcast(16, 0)  # other_collective
    else:
        world.all_reduce(16)
    meet("done")


def message_dtype():
    _, world = join()
    if rank:
        world.recv(20, 0, "float32")  # message_dtype
    else:
        world.send(20, 1, "int64")  # message_dtype
    meet("done")


def root_in_a_split():
    _, world = join()
    rest = world.split(int(rank == 0), -rank, "rest")
    if rank:
        rest.broadcast(4, 1 if rank == 3 else 0)  # root_in_a_split
    meet("done")


def late_mismatch():
    _, world = join()
    for step in range(20_000):
        world.all_reduce(8 + (rank == 1 and step == 19_000))  # late_mismatch
        if not step % 500:
            time.sleep(0.02)
    meet("done")


def skipped_and_ended():
    _, world = join()
    world.all_reduce(4)
    if rank != 1:
        world.all_reduce(16)  # skipped_and_ended
    meet("done")


def absent():
    _, world = join()
    world.all_reduce(4)
    if rank == 1:
        time.sleep(600)  # absent
    world.all_reduce(16)  # absent
    synchronize()


def absent_and_gone():
    nccl, world = join()
    nccl.set_kernels(completed=1)
    world.all_reduce(4)
    if rank == 1:
        return
    world.all_reduce(16)  # absent_and_gone
    synchronize()


def first_message_unanswered():
    _, world = join()
    if rank:
        time.sleep(600)  # first_message_unanswered
    world.send(5, 1)  # first_message_unanswered


def raises():
    _, world = join()
    meet("joined")
    if rank:
        time.sleep(1)
        raise ValueError("no such layer")  # raises
    world.all_reduce(16)
    synchronize()


def skipped_replay():
    nccl, world = join()
    with nccl.capture() as graph:
        world.all_gather(64, "float16")  # skipped_replay
    nccl.set_kernels(completed=2)
    for _ in range(2 if rank else 3):
        graph.replay()
    synchronize()


def crossed_with_torch():
    dist = join_torch()
    nccl, world = join()
    nccl.set_kernels(completed=0)
    dist.barrier()
    if rank:
        dist.barrier()  # crossed_with_torch
    world.all_reduce(16)  # crossed_with_torch
    synchronize()


def two_worlds():
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file://{Path.cwd()}/{rank}", rank=0, world_size=1)
    _, world = join("weights")
    world.broadcast(16 + rank, 0)  # two_worlds
    meet("done")


def several_devices():
    nccl = Nccl()
    for wrong in (None, 2):
        members = nccl.init_all(3)
        with nccl.group():
            for device, member in enumerate(members):
                member.all_reduce(16 + (device == wrong))  # several_devices


def generated(seed):
    """Make random calls in a shuffled communicator, and say which rank passes one element more."""
    _, world = join()
    chance = random.Random(int(seed))
    places = chance.sample(range(size), size)
    shuffled = world.split(0, places[rank])
    culprit, wrong_step = chance.randrange(size), chance.randrange(60)
    for step in range(60):
        count = chance.randrange(1, 5) + (rank == culprit and step == wrong_step)
        kind = chance.choice(("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"))
        root = (chance.randrange(size),) if kind in ("broadcast", "reduce") else ()
        getattr(shuffled, kind)(count, *root, dtype=chance.choice(("float32", "int64", "bfloat16")))
        sender, receiver = chance.sample(range(size), 2)
        if rank in (sender, receiver):
            call, peer = (shuffled.send, receiver) if rank == sender else (shuffled.recv, sender)
            call(1 + step, places[peer])
    if rank == culprit:
        print(rank, wrong_step + 1, *sorted(range(size), key=places.__getitem__))
    meet("done")


def through_torch(library):
    """The stand-in for torch's backend counts the calls, and `library` makes them on NCCL too."""
    import torch

    dist = join_torch()
    nccl, world = join()
    pairs = dist.new_group(group_desc="pairs"), world.split(0, rank)
    all_reduce = ctypes.CDLL(library).all_reduce
    for group, communicator in ((None, world), pairs, pairs):
        dist.all_reduce(torch.ones(4), group=group)
        assert not all_reduce(communicator.handle, nccl.buffer, 4)
    pairs[1].all_gather(2)
    dist.barrier()
    dist.destroy_process_group()


def past_the_recorder(library):
    nccl, world = join()
    second = world.split(0, rank)  # by now the process has a recording of its own
    assert not ctypes.CDLL(library).all_reduce(second.handle, nccl.buffer, 4)


def named_by_an_adapter():
    join_torch()
    from _commsan.recorder.nccl.naming import making_communicator

    with making_communicator("a library's NCCL", "tp"):
        _, world = join()
    world.all_reduce(4)
    meet("done")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
