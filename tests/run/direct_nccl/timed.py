"""Jobs on the real libnccl that say when their kernels run. Their hosts are all equally quick."""

import ctypes
import os
import sys
import time
from pathlib import Path

from real_nccl.library import join

from commsan.recorder import format

sys.path.append(str(Path(__file__).parent))  # the stand-in for NCCL leaves it out

from programs import meet, rank, size

MS = 1_000_000
STEPS, TRANSFER = 24, 50 * MS
TIMER = 10**18 + rank * 10**13  # no two GPUs agree


def await_kernels(count):
    """NCCL's thread tells of kernels in its own time."""
    (ring,) = Path(os.environ["COMMSAN_NCCL_SPOOL"]).glob(f"*-{os.getpid()}{format.KERNELS_SUFFIX}")
    deadline, written = time.monotonic() + 60, 0
    while written < count:
        assert time.monotonic() < deadline, f"only {written} of {count} kernels were recorded"
        time.sleep(0.005)
        kinds = ring.read_bytes()[format.HEADER_BYTES :: format.SLOT.size]
        written = kinds.count(format.KERNEL_RAN)


def plan_steps(nccl, computing_ms):
    """In each step the devices compute for two equal times, and meet after each."""
    computing, now = [int(each) * MS // 2 for each in computing_ms.split(",")], TIMER
    for number in range(1, 2 * STEPS + 1):
        began, now = now + computing[rank], now + max(computing) + TRANSFER
        nccl.time_kernel(number, began, now)


def every_kind():
    nccl, world = join()
    for number in range(64):
        nccl.time_kernel(number, TIMER + number * MS, TIMER + number * MS + MS // 2)
    side_stream, nccl.stream = nccl.stream, None
    world.all_reduce(1 << 22)  # on several channels
    nccl.stream = side_stream
    world.all_gather(4, "bfloat16")
    world.broadcast(8, 1)
    with nccl.group():
        world.send(1 << 22, 1 - rank)
        world.recv(1 << 22, 1 - rank)
    world.recv(3, 0) if rank else world.send(3, 1)
    with nccl.capture() as graph:
        world.reduce_scatter(5)
    graph.replay()
    graph.replay()
    await_kernels(8)
    meet("done")


def trees():
    nccl, world = join()
    plan_steps(nccl, "100,100")
    world.all_reduce(16)
    world.all_gather(16)
    await_kernels(1)
    meet("done")


def direct(computing_ms):
    nccl, world = join()
    plan_steps(nccl, computing_ms)
    for _ in range(STEPS):
        world.all_gather(16)
        world.all_reduce(16)
    await_kernels(2 * STEPS)
    meet("done")


def pipeline(computing_ms):
    """Each stage passes a result on as soon as it has it. The communicator counts backwards."""
    nccl, world = join()
    stages, last = world.split(0, -rank), size - 1
    computing, free, count = [int(each) * MS for each in computing_ms.split(",")], [0] * size, 0
    for _ in range(STEPS):
        for stage in range(last):
            free[stage] += computing[stage]
            ended = max(free[stage : stage + 2]) + TRANSFER
            if rank in (stage, stage + 1):
                count += 1
                for number in range(64):
                    nccl.time_kernel(number, TIMER + free[rank], TIMER + ended)
                stages.send(4, last - rank - 1) if rank == stage else stages.recv(4, last - stage)
                await_kernels(count)
            free[stage] = free[stage + 1] = ended
        free[last] += computing[last]
    meet("done")


def through_torch(computing_ms, library):
    """The stand-in for torch's backend takes the calls, and `library` makes them on NCCL too."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    nccl, world = join()
    plan_steps(nccl, computing_ms)
    all_reduce = ctypes.CDLL(library).all_reduce
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    for _ in range(STEPS):
        for count in (4, 8):
            dist.all_reduce(torch.ones(count))
            assert not all_reduce(world.handle, nccl.buffer, count)
        optimizer.step()
    await_kernels(2 * STEPS)
    meet("done")
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
