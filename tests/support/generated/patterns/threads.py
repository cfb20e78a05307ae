"""Main threads that wait for each other, until another thread makes the missing call."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from generated.catalogue import EITHER, a_rank, a_seed, pattern, ranks, several, some_ranks
from generated.patterns.calls import CALLS, NEED_EVERYONE
from generated.patterns.common import host_group, numbers, shuffled, side_group, synchronize, zeros
from generated.patterns.later import LATER, in_a_thread


@pattern(later=LATER)
def all_receive_before_any_sends(rank, size, later, seconds):
    group, received = host_group(), zeros()
    join = later(seconds, lambda: dist.send(numbers(), (rank + 1) % size, group))
    dist.recv(received, (rank - 1) % size, group)
    join()
    return received


@pattern(later=LATER, members=some_ranks, first=CALLS, second=NEED_EVERYONE, is_connected=EITHER)
def cycle_of_two_groups(rank, size, later, members, first, second, is_connected, seconds):
    """One rank enters the second group, and leaves the first to a thread."""
    main, side, results = dist.new_group(members), side_group(members), []
    if rank not in members:
        return None

    def call_first():
        results.append(first(main)[1])
        synchronize()

    if is_connected:
        call_first()
    join = later(seconds, call_first) if rank == members[0] else call_first()
    answer = second(side)[1]
    if join:
        join()
    return results, answer


@pattern(later=LATER, pair=ranks(2), call=NEED_EVERYONE)
def receive_against_a_collective(rank, size, later, pair, call, seconds):
    """The sender is in a collective that the receiver reaches only once it has the message."""
    group, value = host_group(), numbers()
    if rank == pair[0]:
        join = later(seconds, lambda: dist.send(value, pair[1], group))
    elif rank == pair[1]:
        dist.recv(value, pair[0], group)
    result = call(group)[1]
    if rank == pair[0]:
        join()
    return value, result


@pattern(later=LATER, pair=ranks(2))
def both_send_before_either_receives(rank, size, later, pair, seconds):
    group, received = host_group(), zeros()
    if rank not in pair:
        return None
    peer = sum(pair) - rank
    join = later(seconds, lambda: dist.recv(received, peer, group))
    dist.send(numbers(), peer, group)
    join()
    return received


@pattern(calls=several(CALLS, 2, 3), seed=a_seed, late=a_rank)
def a_thread_for_each_group(rank, size, calls, seed, late, seconds):
    """The ranks reach the groups in different orders."""
    groups = [side_group() for _ in calls]
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = {}
        for index in shuffled(range(len(calls)), seed + rank):
            futures[index] = pool.submit(calls[index], groups[index])
            time.sleep(seconds if rank == late and len(futures) == 1 else 0)
    return [futures[index].result()[1] for index in sorted(futures)]


@pattern(call=NEED_EVERYONE, late=a_rank)
def waited_by_another_thread(rank, size, call, late, seconds):
    if rank == late:
        time.sleep(seconds)
    handle, result = call(dist.group.WORLD, async_op=True)
    in_a_thread(handle.wait, synchronize)()
    return result


@pattern(has_varying_records=True, pair=ranks(2), call=CALLS)
def listeners_that_wait_for_each_other(rank, size, pair, call, seconds):
    """Each has a thread in a receive for the whole time, as a control channel does."""
    control, notice = side_group(), zeros()
    if rank in pair:
        join = in_a_thread(lambda: dist.recv(notice, sum(pair) - rank, control))
    time.sleep(seconds if rank == pair[0] else 0)
    result = call(dist.group.WORLD)[1]
    if rank in pair:
        dist.send(numbers(), sum(pair) - rank, control)
        join()
    return notice, result
