"""Sends and receives: batches, tags, pipelines and servers."""

import time

import torch
import torch.distributed as dist

from generated.catalogue import EITHER, NCCL, a_rank, a_seed, pattern, ranks, some_ranks
from generated.patterns.common import host_group, lazy_group, numbers, shuffled, synchronize, zeros

# commsan says of code on Gloo that it would not port to NCCL.
NOT_PORTABLE = ("backend.unsupported",)


@pattern(members=some_ranks, late=(0, 1), receives_first=EITHER, rounds=(1, 3))
def batch_as_first_call(rank, size, members, late, receives_first, rounds, seconds):
    """On NCCL the first message blocks to connect, before the rest of its batch is issued."""
    group = lazy_group(members)
    if rank not in members:
        return None
    if rank == members[late]:
        time.sleep(seconds)
    place, mine, theirs = members.index(rank), numbers(), zeros()
    batch = [
        dist.P2POp(dist.isend, mine, members[(place + 1) % len(members)], group),
        dist.P2POp(dist.irecv, theirs, members[place - 1], group),
    ]
    for _ in range(rounds):
        for handle in dist.batch_isend_irecv(batch[::-1] if receives_first else batch):
            handle.wait()
        mine += theirs
    return mine


@pattern(seed=a_seed)
def batch_with_every_peer(rank, size, seed):
    """Each pair has a length of its own, and each rank lists its batch in another order."""
    peers = [peer for peer in range(size) if peer != rank]
    received = [zeros(1 + peer + 2 * rank) for peer in peers]
    batch = [dist.P2POp(dist.irecv, *each) for each in zip(received, peers, strict=True)]
    batch += [dist.P2POp(dist.isend, numbers(times=1 + rank + 2 * peer), peer) for peer in peers]
    for handle in dist.batch_isend_irecv(shuffled(batch, seed + rank)):
        handle.wait()
    return received


@pattern(microbatches=(1, 4), late=a_rank)
def pipeline(rank, size, microbatches, late, seconds):
    results = []
    for step in (1, -1):
        for microbatch in range(microbatches):
            value = numbers(microbatch)
            if 0 <= rank - step < size:
                dist.recv(value, rank - step)
            if (rank, step, microbatch) == (late, -1, 0):
                time.sleep(seconds)
            if 0 <= rank + step < size:
                dist.send(value + 1, rank + step)
            results.append(value)
    return results


@pattern(warns=NOT_PORTABLE, pair=ranks(2), count=(2, 5), seed=a_seed)
def tags_out_of_order(rank, size, pair, count, seed, seconds):
    """Each tag has its own length, so messages matched by their order would differ."""
    group, values = host_group(), [numbers(tag, times=tag + 1) for tag in range(count)]
    if rank == pair[0]:
        handles = [dist.isend(values[tag], pair[1], group, tag) for tag in range(count - 1)]
        time.sleep(seconds)
        handles.append(dist.isend(values[-1], pair[1], group, count - 1))
        for handle in handles:
            handle.wait()
    elif rank == pair[1]:
        for tag in [count - 1, *shuffled(range(count - 1), seed)]:
            dist.recv(values[tag], pair[0], group, tag)
    return values


@pattern(on=NCCL, warns=NOT_PORTABLE, pair=ranks(2), count=(1, 4))
def tags_that_nccl_ignores(rank, size, pair, count, seconds):
    values = [numbers(index, times=index + 1) for index in range(count)]
    for index, value in enumerate(values):
        if rank == pair[0]:
            dist.send(value, pair[1], tag=index)
        elif rank == pair[1]:
            time.sleep(seconds if index == count - 1 else 0)
            dist.recv(value, pair[0], tag=count + 7 - index)
    return values


@pattern(warns=NOT_PORTABLE, pair=ranks(2), steps=(150, 300))
def a_tag_for_each_step(rank, size, pair, steps):
    values = torch.arange(steps) * (rank + 1)
    for step in range(steps if rank in pair else 0):
        turn = (pair.index(rank) + step) % 2
        (dist.send, dist.recv)[turn](values[step : step + 1], sum(pair) - rank, tag=step)
    return values


@pattern(
    has_varying_records=True, warns=NOT_PORTABLE, pair=ranks(2), requests=(1, 3), is_async=EITHER
)
def server_that_receives_from_anyone(rank, size, pair, requests, is_async, seconds):
    (server, late), group, value, total = pair, host_group(), zeros(), zeros()
    if rank == late:
        time.sleep(seconds)
    for request in range(requests * (size - 1 if rank == server else 1)):
        if rank != server:
            dist.send(numbers(request), server, group)
            dist.recv(value, server, group)
        elif is_async:
            handle = dist.irecv(value, group=group)
            handle.wait()
            dist.send(value * 2, handle._source_rank(), group)
        else:
            client = dist.recv(value, group=group)
            dist.send(value * 2, client, group)
        total += value
    return total


@pattern(pair=ranks(2), rounds=(1, 4))
def buffer_reused_after_the_answer(rank, size, pair, rounds):
    """The answer proves that the send has finished, although it has not been waited."""
    group, value, answer = host_group(), numbers(), zeros()
    for _ in range(rounds):
        if rank == pair[0]:
            handle = dist.isend(value, pair[1], group)
            dist.recv(answer, pair[1], group)
            value += answer
            handle.wait()
        elif rank == pair[1]:
            dist.recv(value, pair[0], group)
            dist.send(value, pair[0], group)
    return value


@pattern(pair=ranks(2))
def receive_posted_long_before_its_send(rank, size, pair, seconds):
    group, notice, value = host_group(), numbers(), numbers(1)
    handle = dist.irecv(notice, pair[1], group) if rank == pair[0] else None
    for step in range(3):
        time.sleep(seconds if (rank, step) == (pair[1], 1) else 0)
        dist.all_reduce(value)
    synchronize()
    if rank == pair[1]:
        dist.send(value, pair[0], group)
    if handle:
        handle.wait()
    return notice


@pattern(pair=ranks(2))
def same_elements_in_another_shape(rank, size, pair):
    value = numbers(times=6)
    if rank == pair[0]:
        dist.send(value.view(2, -1), pair[1])
    elif rank == pair[1]:
        dist.recv(value, pair[0])
    return value
