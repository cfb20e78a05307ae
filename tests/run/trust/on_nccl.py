"""Jobs for the stand-in for NCCL. The argument names the one to run."""

import os
import sys
import time

import nccl_stand_in
import torch
import torch.distributed as dist
from nccl_stand_in import synchronize

LONG_ENOUGH_S = 6  # for a hang to be proven, or a short --stall-limit to pass


def exchange(*calls):
    for work in dist.batch_isend_irecv([dist.P2POp(*call) for call in calls]):
        work.wait()


def absent_from_a_collective(rank):
    dist.barrier()
    if rank == 1:
        time.sleep(600)
    dist.all_reduce(torch.ones(4))
    synchronize()


def absent_from_a_batch(rank):
    dist.barrier()
    if rank == 1:
        time.sleep(600)
    exchange((dist.irecv, torch.ones(4), 1))
    synchronize()


def writes_a_batched_send(rank):
    dist.barrier()
    value = torch.ones(1 << 16)
    if rank == 1:
        time.sleep(2)
    works = dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv if rank else dist.isend, value, 1 - rank)]
    )
    if rank == 0:
        value.add_(1)  # written
    for work in works:
        work.wait()


def first_call_is_a_batch(rank):
    exchange((dist.isend, torch.ones(2), 1 - rank), (dist.irecv, torch.zeros(2), 1 - rank))


def first_batch_lacks_a_member(rank):
    if rank == 2:
        time.sleep(600)
    exchange((dist.irecv if rank else dist.isend, torch.ones(2), 1 - rank))


def only_one_end_batches(rank):
    dist.barrier()
    if rank == 0:
        exchange((dist.isend, torch.ones(1 << 16), 1))
    else:
        dist.recv(torch.ones(1 << 16), 0)
    synchronize()


def replays_what_the_other_runs(rank):
    value, loss = torch.ones(64), torch.ones(1)
    dist.barrier()
    with nccl_stand_in.capture() as graph:
        dist.all_reduce(value)
    graph.replay() if rank == 0 else dist.all_reduce(value)
    dist.all_reduce(loss)
    assert (value[0].item(), loss.item()) == (2, 2)


def differs_before_a_capture(rank):
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 1 else torch.float32))
    with nccl_stand_in.capture():
        dist.all_reduce(torch.ones(4))


def messages_end_out_of_order(rank):
    for _ in range(2):  # the first round connects
        if rank == 1:
            works = dist.irecv(torch.zeros(2), 0), dist.isend(torch.ones(2), 2)
            for work in works:
                work.wait()
        elif rank == 0:
            time.sleep(1)
            dist.send(torch.ones(2), 1)
        else:
            dist.recv(torch.zeros(2), 1)
        synchronize()
    time.sleep(LONG_ENOUGH_S + 2)


def host_goes_on_to_gloo(rank):
    side = dist.new_group(backend="gloo")
    dist.barrier()
    if rank == 0:
        dist.all_reduce(torch.ones(4))
        time.sleep(LONG_ENOUGH_S)
    dist.barrier(side)
    if rank == 1:
        dist.all_reduce(torch.ones(4))


def outsider_skips_new_group(rank):
    if rank == 2:
        time.sleep(600)
    dist.new_group([0, 1])


def extra_call_at_the_end(rank):
    dist.barrier()
    if rank == 2:
        dist.all_reduce(torch.ones(4))


if __name__ == "__main__":
    dist.init_process_group(
        "nccl", device_id=nccl_stand_in.DEVICE if "EAGER" in os.environ else None
    )
    globals()[sys.argv[1]](dist.get_rank())
    dist.destroy_process_group()
