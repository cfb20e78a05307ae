"""Each way to communicate, as a function that every member of a group calls.

It returns the handle, if there is one, and the result.
"""

import torch
import torch.distributed as dist

from generated.patterns.common import numbers, zeros


def root_of(group):
    return dist.get_process_group_ranks(group)[-1]


def is_root(group):
    return dist.get_rank() == root_of(group)


def all_reduce(group, **how):
    value = numbers()
    return dist.all_reduce(value, group=group, **how), value


def all_reduce_max(group, **how):
    value = numbers(1, times=2).view(2, -1)
    return dist.all_reduce(value, dist.ReduceOp.MAX, group, **how), value


def broadcast(group, **how):
    value = numbers(2)
    return dist.broadcast(value, root_of(group), group, **how), value


def reduce(group, **how):
    value = numbers(3)
    handle = dist.reduce(value, root_of(group), group=group, **how)
    return handle, value if is_root(group) else None


def all_gather(group, **how):
    pieces = [zeros() for _ in range(group.size())]
    return dist.all_gather(pieces, numbers(4), group, **how), pieces


def all_gather_in_place(group, **how):
    whole = numbers(5, times=group.size())
    mine = whole.chunk(group.size())[group.rank()]
    return dist.all_gather_into_tensor(whole, mine, group, **how), whole


def reduce_scatter(group, **how):
    shard, pieces = zeros(), [numbers(n) for n in range(group.size())]
    return dist.reduce_scatter(shard, pieces, group=group, **how), shard


def reduce_scatter_tensor(group, **how):
    shard, whole = zeros(), numbers(6, times=group.size())
    return dist.reduce_scatter_tensor(shard, whole, group=group, **how), shard


def gather(group, **how):
    pieces = [zeros() for _ in range(group.size())] if is_root(group) else None
    return dist.gather(numbers(7), pieces, root_of(group), group, **how), pieces


def scatter(group, **how):
    mine = zeros()
    pieces = [numbers(n) for n in range(group.size())] if is_root(group) else None
    return dist.scatter(mine, pieces, root_of(group), group, **how), mine


def all_to_all(group, **how):
    received = [zeros() for _ in range(group.size())]
    sent = [numbers(n) for n in range(group.size())]
    return dist.all_to_all(received, sent, group, **how), received


def uneven_all_to_all(group, **how):
    """Member n gets n rows from each, so the first gets nothing."""
    sending, receiving = list(range(group.size())), [group.rank()] * group.size()
    sent, received = torch.full((sum(sending), 2), group.rank()), torch.zeros(sum(receiving), 2)
    received = received.to(sent.dtype)
    return dist.all_to_all_single(received, sent, receiving, sending, group, **how), received


def barrier(group, **how):
    return dist.barrier(group, **how), None


def all_gather_object(group):
    found = [None] * group.size()
    dist.all_gather_object(found, {"name": "x" * 40 * group.rank()}, group)
    return None, found


def broadcast_objects(group):
    found = [{"lr": 0.1}, "resume"] if is_root(group) else [None, None]
    dist.broadcast_object_list(found, root_of(group), group)
    return None, found


def gather_object(group):
    found = [None] * group.size() if is_root(group) else None
    dist.gather_object(list(range(30 * group.rank())), found, root_of(group), group)
    return None, found


def scatter_objects(group):
    found = [None]
    shares = ["y" * 50 * n for n in range(group.size())] if is_root(group) else None
    dist.scatter_object_list(found, shares, root_of(group), group)
    return None, found


def messages_to_root(group):
    if not is_root(group):
        dist.send(numbers(8), root_of(group), group)
        return None, None
    received = {peer: zeros() for peer in dist.get_process_group_ranks(group)[:-1]}
    for peer, value in received.items():
        dist.recv(value, peer, group)
    return None, list(received.values())


def objects_from_root(group):
    found = [["a", "plan"] if is_root(group) else None]
    if is_root(group):
        for peer in dist.get_process_group_ranks(group)[:-1]:
            dist.send_object_list(found, peer, group)
    else:
        dist.recv_object_list(found, root_of(group), group)
    return None, found


def batched_ring(group):
    members, received = dist.get_process_group_ranks(group), zeros()
    batch = [
        dist.P2POp(dist.isend, numbers(9), members[(group.rank() + 1) % group.size()], group),
        dist.P2POp(dist.irecv, received, members[group.rank() - 1], group),
    ]
    for handle in dist.batch_isend_irecv(batch):
        handle.wait()
    return None, received


# Gloo finishes the other asynchronous calls inside wait(), so polling them would never end.
POLLABLE = (all_reduce, all_reduce_max, broadcast, reduce, all_gather, gather, scatter, barrier)
ASYNCHRONOUS = (
    *POLLABLE,
    *(all_gather_in_place, reduce_scatter, reduce_scatter_tensor, all_to_all, uneven_all_to_all),
)
CALLS = (
    *ASYNCHRONOUS,
    *(all_gather_object, broadcast_objects, gather_object, scatter_objects),
    *(messages_to_root, objects_from_root, batched_ring),
)
# No member can finish one of these before every other has begun it.
NEED_EVERYONE = (all_reduce, all_reduce_max, all_gather, barrier)
