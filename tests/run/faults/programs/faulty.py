"""Small faults, one to a function. The argument names the one to run."""

import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel


def root_differs(rank):
    dist.broadcast(torch.ones(4), src=1 if rank == 2 else 0)  # fault


def splits_differ(rank):
    receiving = [2, 2, 2] if rank != 1 else [2, 3, 1]
    dist.all_to_all_single(torch.empty(6), torch.ones(6), receiving, [2, 2, 2])  # fault


def functional_dtype_differs(rank):
    value = torch.ones(4, dtype=torch.int32 if rank == 0 else torch.float32)
    funcol.all_reduce(value, "sum", dist.group.WORLD).wait()  # fault


def late_silent_mismatch(rank):
    for step in range(500):
        reduction = dist.ReduceOp.MAX if (rank, step) == (2, 301) else dist.ReduceOp.SUM
        dist.all_reduce(torch.ones(4), reduction)  # fault


def extra_barrier_against_ddp(rank):
    model = DistributedDataParallel(nn.Linear(4, 4))
    for step in range(4):
        if (rank, step) == (1, 2):
            dist.barrier()  # fault
        model(torch.ones(2, 4)).sum().backward()


def early_exit(rank):
    for step in range(3):
        if (rank, step) == (2, 1):
            sys.exit(0)  # fault
        dist.all_reduce(torch.ones(4))


def missing_in_subgroup(rank):
    pair = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
    if rank == 3:
        time.sleep(600)  # fault
    dist.all_reduce(torch.ones(4), group=pair)


def missing_from_mesh(rank):
    if rank == 1:
        time.sleep(600)  # fault
    dist.new_group([0, 1, 2])


def only_members_make_group(rank):
    if rank < 2:
        dist.new_group([0, 1])  # fault
    dist.all_reduce(torch.ones(4), group=dist.new_group([0, 1, 2]))  # fault


def mesh_shape_differs(rank):
    mesh = init_device_mesh("cpu", (1, 4) if rank == 3 else (2, 2))  # fault
    dist.all_reduce(torch.ones(4), group=mesh.get_group(1))


def ring_receives_first(rank):
    value = torch.ones(4)
    dist.recv(value, (rank - 1) % 3)  # fault
    dist.send(value, (rank + 1) % 3)


def tags_differ(rank):
    if rank == 0:
        dist.send(torch.ones(4), 1, tag=1)  # fault
    else:
        dist.recv(torch.ones(4), 0, tag=2)  # fault


def send_to_nobody(rank):
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        store.set("joined", "")
        dist.send(torch.ones(4), 1)  # fault
    else:
        store.wait(["joined"])  # or its leaving could make init_process_group fail on rank 0


def receive_dropped(rank):
    value = torch.zeros(4)
    if rank == 0:
        time.sleep(0.3)
        dist.send(torch.ones(4), 1)
    else:
        dist.irecv(value, 0)  # fault


def bucket_written(rank):
    flat = torch.ones(1024)
    handle = dist.all_reduce(flat[:512], async_op=True)
    flat[512:] += 1
    if rank == 1:
        flat[256:768] *= 2  # fault
    handle.wait()


def storage_resized(rank):
    value = torch.ones(4096)
    if rank == 0:
        handle = dist.isend(value, 1)
        value.untyped_storage().resize_(0)  # fault
        handle.wait()
    else:
        time.sleep(0.3)
        dist.recv(value, 0)


def written_through_out(rank):
    value = torch.ones(64)
    if rank == 0:
        handle = dist.isend(value, 1)
        torch.add(torch.ones(64), 1, out=value)  # fault
        handle.wait()
    else:
        time.sleep(0.3)
        dist.recv(value, 0)


def written_through_data(rank):
    value = torch.ones(64)
    handle = dist.all_reduce(value, async_op=True)
    if rank == 0:
        value.data.mul_(2)  # fault
    handle.wait()


def written_behind_torchs_back(rank):
    value = torch.ones(64)
    if rank == 0:
        handle = dist.isend(value, 1)
        ctypes.memset(value.data_ptr(), 0, 8)  # fault
        handle.wait()
    else:
        time.sleep(0.3)
        dist.recv(value, 0)


def dropped_and_then_averaged(rank):
    value = torch.ones(64)
    dist.all_reduce(value, async_op=True)
    value /= 2  # fault


def read_early_and_then_dropped(rank):
    value = torch.zeros(4)
    if rank == 0:
        time.sleep(0.3)
        dist.send(torch.ones(4), 1)
    else:
        handle = dist.irecv(value, 0)  # fault
        print(value.sum(), handle.is_completed())


def written_late_in_the_run(rank):
    value = torch.ones(64)
    for step in range(30):
        if rank == 0:
            handle = dist.isend(value, 1)
            if step >= 20:
                value.zero_()  # fault
            handle.wait()
        else:
            dist.recv(value, 0)


def written_during_exchange(rank):
    mine, theirs = torch.ones(64), torch.empty(64)
    handle = dist.isend(mine, 1 - rank)
    dist.recv(theirs, 1 - rank)
    if rank == 0:
        mine += theirs  # fault
    handle.wait()


def receives_share_a_buffer(rank):
    value = torch.zeros(4)
    if rank == 0:
        for number in range(2):
            dist.send(value + number, 1)
    else:
        first = dist.irecv(value, 0)
        dist.recv(value, 0)  # fault
        first.wait()


def exchange_in_one_buffer(rank):
    value = torch.ones(4)
    sending = dist.isend(value, 1 - rank)
    receiving = dist.irecv(value, 1 - rank)  # fault
    sending.wait()
    receiving.wait()


def passed_on_before_it_came(rank):
    value = torch.zeros(4)
    if rank == 0:
        dist.send(value + 1, 1)
    elif rank == 1:
        receiving = dist.irecv(value, 0)
        dist.send(value, 2)  # fault
        receiving.wait()
    else:
        dist.recv(value, 1)


def reduced_value_read_early(rank):
    value = torch.ones(4)
    handle = dist.all_reduce(value, async_op=True)
    if rank == 0:
        print(value.tolist())  # fault
    handle.wait()


def exception_behind_destroy(rank):
    try:
        for step in range(3):
            {0: 0, 1: 1}[2 if (rank, step) == (1, 1) else 0]  # fault
            dist.all_reduce(torch.ones(4))
    finally:
        dist.destroy_process_group()


def exception_with_thread_left(rank):
    threading.Thread(target=time.sleep, args=[600]).start()
    if rank == 0:
        raise ValueError("no such shard")  # fault
    dist.barrier()


def aborted(rank):
    dist.all_reduce(torch.ones(4))
    if rank == 1:
        os.abort()  # fault


def outlast_the_launcher():
    """So that this rank sees the loss of its peer before the launcher ends it."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def terminated(rank):
    if rank != 1:
        outlast_the_launcher()
    dist.all_reduce(torch.ones(4))
    if rank == 1:
        signal.raise_signal(signal.SIGTERM)  # fault


class AbortsWhenFreed:
    """As Gloo's threads sometimes do, once the interpreter has begun to shut down."""

    def __del__(self, abort=os.abort):
        abort()


def aborted_after_early_exit(rank):
    outlast_the_launcher()
    dist.all_reduce(torch.ones(4))
    if rank == 1:
        sys.doomed = AbortsWhenFreed()
        sys.exit(0)  # fault


def aborted_after_the_end(rank):
    dist.barrier()
    if rank == 1:
        sys.doomed = AbortsWhenFreed()
    sys.exit(0)  # fault


if __name__ == "__main__":
    timeout = timedelta(seconds=int(os.environ.get("PG_TIMEOUT_S", 600)))
    dist.init_process_group("gloo", timeout=timeout)
    fault = globals()[sys.argv[1]]
    fault(dist.get_rank())
    if fault is not send_to_nobody:
        dist.barrier()
    dist.destroy_process_group()
