"""Asynchronous calls whose handles are waited late, out of order, by polling or through futures."""

import threading
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from generated.catalogue import EITHER, GLOO, a_rank, a_seed, pattern, ranks, several
from generated.patterns.calls import ASYNCHRONOUS, NEED_EVERYONE, POLLABLE
from generated.patterns.common import host_group, numbers, shuffled, side_group, zeros


@pattern(calls=several(ASYNCHRONOUS, 2, 6), seed=a_seed, waits=(1, 1, 2))
def waited_out_of_order(rank, size, calls, seed, waits):
    issued = [call(dist.group.WORLD, async_op=True) for call in calls]
    for handle, _ in shuffled(issued, seed + rank) * waits:
        handle.wait()
    return [result for _, result in issued]


@pattern(buckets=(2, 4, 9), steps=(1, 5))
def buckets_of_one_buffer(rank, size, buckets, steps):
    flat = numbers(times=buckets)
    for _ in range(steps):
        handles = []
        for bucket in flat.chunk(buckets):
            bucket.remainder_(5)  # while its neighbours are in flight
            handles.append(dist.all_reduce(bucket, async_op=True))
        for handle in reversed(handles):
            handle.wait()
    return flat


@pattern(calls=several(POLLABLE, 1, 3), late=a_rank, also_waits=EITHER)
def polled(rank, size, calls, late, also_waits, seconds):
    if rank == late:
        time.sleep(seconds)
    issued = [call(dist.group.WORLD, async_op=True) for call in calls]
    while not all(handle.is_completed() for handle, _ in issued):
        time.sleep(0.05)
    for handle, _ in issued if also_waits else ():
        handle.wait()
    return [result for _, result in issued]


@pattern(calls=several(ASYNCHRONOUS, 2, 3), seed=a_seed, late=a_rank)
def groups_entered_in_different_orders(rank, size, calls, seed, late, seconds):
    """With blocking calls, or on NCCL, this would be a cycle."""
    pairs = [(call, side_group()) for call in calls]
    issued = {}
    for index in shuffled(range(len(pairs)), seed + rank):
        call, group = pairs[index]
        issued[index] = call(group, async_op=True)
        if rank == late and len(issued) == 1:
            time.sleep(seconds)
    for handle, _ in issued.values():
        handle.wait()
    return [issued[index][1] for index in sorted(issued)]


@pattern(buckets=(1, 3))
def futures_instead_of_waits(rank, size, buckets):
    flat = numbers(times=buckets)
    futures = [
        dist.all_reduce(bucket, async_op=True)
        .get_future()
        .then(lambda done: done.value()[0].mul_(2))
        for bucket in flat.chunk(buckets)
    ]
    torch.futures.wait_all(futures)
    return flat


@pattern(has_varying_records=True, late=a_rank, call=NEED_EVERYONE)
def callback_that_communicates(rank, size, late, call, seconds):
    """As in DDP's PowerSGD hook. The late rank makes both calls from its main thread."""
    first, second = host_group(), side_group()
    value, results = numbers(), []
    if rank == late:
        time.sleep(seconds)
        dist.all_reduce(value, group=first)
        return value, [call(second)[1]]
    future = dist.all_reduce(value, group=first, async_op=True).get_future()
    future.then(lambda _: results.append(call(second)[1])).wait()
    return value, results


@pattern(has_varying_records=True, pair=ranks(2), sleeps_in_callback=EITHER)
def callback_releases_its_own_rank(rank, size, pair, sleeps_in_callback, seconds):
    """Two ranks receive from each other, and only one of Gloo's threads is going to send."""
    asker, answerer = pair
    first, second, value, answer = side_group(), side_group(), numbers(), zeros()

    def ask(_):
        if sleeps_in_callback:
            time.sleep(seconds)
        dist.send(value, answerer, second)

    if rank == answerer and not sleeps_in_callback:
        starter = threading.Timer(seconds, dist.all_reduce, [value], {"group": first})
        starter.start()
    else:
        handle = dist.all_reduce(value, group=first, async_op=True)
    if rank == asker:
        asked = handle.get_future().then(ask)
        dist.recv(answer, answerer, second)
        asked.wait()
    elif rank == answerer:
        dist.recv(answer, asker, second)
        dist.send(answer + 1, asker, second)
    if rank == answerer and not sleeps_in_callback:
        starter.join()
    else:
        handle.wait()
    return value, answer


@pattern(count=(2, 4), is_async=EITHER)
def coalesced_reductions(rank, size, count, is_async):
    values = [numbers(n, times=n + 1) for n in range(count)]
    with dist._coalescing_manager(async_ops=is_async) as batch:
        for value in values:
            dist.all_reduce(value)
    if is_async:
        batch.wait()
    return values


@pattern(on=GLOO, late=a_rank)
def functional_collectives(rank, size, late, seconds):
    if rank == late:
        time.sleep(seconds)
    total = functional.all_reduce(numbers(), "sum", dist.group.WORLD)
    largest = functional.all_reduce(numbers(1), "max", dist.group.WORLD)
    return largest + 1, total + 1


@pattern(steps=(3, 6), call=ASYNCHRONOUS)
def waited_in_the_next_step(rank, size, steps, call):
    results, earlier = [], None
    for _ in range(steps):
        handle, result = call(dist.group.WORLD, async_op=True)
        if earlier:
            earlier.wait()
        earlier = handle
        results.append(result)
    earlier.wait()
    return results
