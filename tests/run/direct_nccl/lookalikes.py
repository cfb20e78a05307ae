"""Jobs whose records of the real libnccl could be misread. Those without a mismatch are correct."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

from programs import meet, rank
from real_nccl.library import Nccl, join


def among(nccl, label, members, own=rank):
    unique_id = nccl.shared_id(label, own == members[0])
    return nccl.init(len(members), unique_id, members.index(own))


def await_own_recording():
    """The plugin has the interpreter start it at some time after the first communicator."""
    while not any(Path(os.environ["COMMSAN_NCCL_SPOOL"]).glob(f"*-{os.getpid()}.ring")):
        time.sleep(0.01)


def overlapping_pairs():
    nccl = Nccl(rank)
    for step, members in enumerate([(0, 1), (1, 2), (2, 0)]):
        if rank in members:
            among(nccl, f"pair{step}", members).all_reduce(4 + step)
        meet(f"made{step}-")


def shrunk_in_turns():
    _, world = join()
    for step, without in enumerate([0, 2, 1]):
        if rank != without:
            world.shrink(without).all_reduce(4 + step)
        meet(f"made{step}-")
    world.all_reduce(1)
    meet("done")


def unregistered_group(library):
    """torch's library calls the first communicator, and only some ranks make a second."""
    nccl, world = join()
    await_own_recording()
    if rank < 2:
        among(nccl, "pair", (0, 1))
    assert not ctypes.CDLL(library).all_reduce(world.handle, nccl.buffer, 4)
    meet("done")


def group_of_trainer_and_engine(library):
    """Only one member has a recording by the time that the group is made."""
    if rank:
        among(Nccl(rank), "alone", (rank,))
        await_own_recording()
    nccl, world = join()
    assert not ctypes.CDLL(library).all_reduce(world.handle, nccl.buffer, 4)
    meet("done")


def third_partys_backend():
    """It makes DDP's calls too, and only two of the ranks then call it through c10d."""
    _, world = join()
    await_own_recording()
    group = world.split(0, rank)
    if rank < 2:
        call = "group.recv(4, 0) if rank else group.send(4, 1)"
        eval(compile(call, "/torch/distributed/distributed_c10d.py", "eval"))
    group.all_reduce(8)
    meet("done")


def merged_broadcasts():
    def broadcast_both_ways():
        with nccl.group():
            world.broadcast(8, 0)
            world.broadcast(8, 1)

    nccl, world = join()
    if rank:
        with nccl.capture() as graph:
            broadcast_both_ways()
    graph.replay() if rank else broadcast_both_ways()
    world.all_reduce(2)
    meet("done")


def idle_worker():
    _, world = join()
    world.recv(3, 0) if rank else world.send(3, 1)
    if rank:
        world.recv(3, 0)
    meet("done")


def ended_on_several_devices():
    nccl = Nccl()
    members = nccl.init_all(2)
    with nccl.group():
        for member in members:
            member.all_reduce(4)
    await_own_recording()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)


def worker(own):
    communicator = among(Nccl(own), f"of{rank}", (0, 1), own)
    communicator.all_reduce(4 + (rank == own == 1))
    communicator.destroy()


def mismatch_among_workers(method):
    context = multiprocessing.get_context(method)
    workers = [context.Process(target=worker, args=(own,)) for own in range(2)]
    for each in workers:
        each.start()
    for each in workers:
        each.join()


def mismatch_after_a_dropped_message():
    nccl, world = join()
    with nccl.group():
        world.send(2, rank)
        world.recv(2, rank)
    world.all_reduce(4 + rank)
    meet("done")


def mismatch_long_before_the_end():
    _, world = join()
    for step in range(60):
        world.broadcast(4 + (rank == step == 1), 1)
    meet("done")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
