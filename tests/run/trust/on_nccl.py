"""Jobs for NCCL and for its stand-in. The argument names the one to run."""

import os
import sys
import time

import torch
import torch.distributed as dist
from inside_recorder import recorder_module

if "SHARED_GPU" in os.environ:
    from shared_gpu import DEVICE, capture, synchronize
else:
    from nccl_stand_in import DEVICE, capture, synchronize

# For a hang to be proven, or a short --stall-limit to pass.
LONG_ENOUGH_S = int(os.environ.get("LONG_ENOUGH_S", 6))


def exchange(*calls):
    for work in dist.batch_isend_irecv([dist.P2POp(*call) for call in calls]):
        work.wait()


def absent_from_a_collective(rank):
    dist.barrier()
    if rank == 1:
        time.sleep(600)
    dist.all_reduce(torch.ones(4))
    synchronize()


def absent_and_slow_to_dump(rank):
    native = torch._C._distributed_c10d
    dump = native._dump_fr_trace
    native._dump_fr_trace = lambda **options: time.sleep(1.2) or dump(**options)
    absent_from_a_collective(rank)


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


def late_to_connect(rank):
    time.sleep(LONG_ENOUGH_S * rank)
    first_call_is_a_batch(rank)
    time.sleep(LONG_ENOUGH_S * (1 - rank))
    (dist.recv if rank else dist.send)(torch.ones(2), 1 - rank)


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
    with capture() as graph:
        dist.all_reduce(value)
    graph.replay() if rank == 0 else dist.all_reduce(value)
    dist.all_reduce(loss)
    assert (value[0].item(), loss.item()) == (2, 2)
    del graph  # NCCL keeps a communicator for as long as a graph uses it


def differs_before_a_capture(rank):
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 1 else torch.float32))
    with capture():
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


def outsider_is_late_for_new_group(rank):
    time.sleep(LONG_ENOUGH_S * (rank == 2))
    pair = dist.new_group([0, 1])
    if rank < 2:
        dist.all_reduce(torch.ones(4), group=pair)
    dist.barrier()


def outsider_never_calls_new_group(rank):
    if rank < 2:
        dist.all_reduce(torch.ones(4), group=dist.new_group([0, 1]))
    dist.barrier()


def splits(rank):
    time.sleep(LONG_ENOUGH_S * (rank == 2))
    pair = dist.split_group(split_ranks=[[0, 1]])
    if rank < 2:
        dist.all_reduce(torch.ones(4), group=pair)
    dist.barrier()


def outsider_skips_split_group(rank):
    if rank == 2:
        time.sleep(600)
    dist.split_group(split_ranks=[[0, 1]])


def shrink(rank, group=None):
    """Go on without rank 1, so that rank 2 changes its place."""
    dist.all_reduce(torch.ones(4), group=group)
    synchronize()
    return None if rank == 1 else dist.shrink_group([1], group)


def shrinks_a_group(rank):
    if pair := shrink(rank, dist.new_group()):
        dist.all_reduce(torch.ones(4), group=pair)
    dist.barrier()


def shrinks_the_world(rank):
    if shrink(rank):
        time.sleep(LONG_ENOUGH_S * (rank == 2))
        dist.all_reduce(torch.ones(4))
        synchronize()


def absent_from_shrinking(rank):
    dist.barrier()
    if rank:
        time.sleep(600)
    dist.shrink_group([1])


def differs_after_shrinking(rank):
    if pair := shrink(rank, dist.new_group()):
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank else torch.float32), group=pair)
    dist.barrier()


def drops_its_handles(rank):
    value, message = torch.ones(4), torch.full((4,), float(rank))
    dist.all_reduce(value, async_op=True)
    (dist.irecv if rank else dist.isend)(message, 1 - rank)
    synchronize()
    assert (value[0].item(), message[0].item()) == (2, 0)


def drops_its_handles_as_on_cuda(rank):
    """A build of torch for CPUs lacks the function that `torch.cuda.synchronize` ends in."""
    global synchronize
    torch._C._cuda_synchronize = synchronize
    recorder_module("install").follow_synchronising()
    synchronize = torch._C._cuda_synchronize
    drops_its_handles(rank)


def small_send_is_never_received(rank):
    for _ in range(1 if rank else 2):
        (dist.recv if rank else dist.send)(torch.ones(2), 1 - rank)
        synchronize()
    dist.barrier()


def trains_without_a_pause(rank):
    """DDP makes the first call from C++, where nothing records that its wait to connect ended."""
    time.sleep(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    end, is_over = time.monotonic() + LONG_ENOUGH_S, torch.zeros(1)
    while not is_over.item():
        model(torch.ones(2)).sum().backward()
        dist.all_reduce(is_over.fill_(time.monotonic() > end))


def extra_call_at_the_end(rank):
    dist.barrier()
    if rank == 2:
        dist.all_reduce(torch.ones(4))


if __name__ == "__main__":
    dist.init_process_group("nccl", device_id=DEVICE if "EAGER" in os.environ else None)
    globals()[sys.argv[1]](dist.get_rank())
    dist.destroy_process_group()
