"""Groups that overlap, that only their members make, that come and go, or that span two worlds."""

import time

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh

from generated.catalogue import EITHER, GLOO, a_rank, a_seed, pattern, several, some_ranks
from generated.patterns.calls import CALLS
from generated.patterns.common import (
    backend_name,
    join_world,
    lazy_group,
    meet,
    numbers,
    shared_file,
    shuffled,
    synchronize,
)


@pattern(calls=several(CALLS, 3, 8), rounds=(1, 2, 5))
def calls_in_the_world(rank, size, calls, rounds):
    return [call(dist.group.WORLD)[1] for _ in range(rounds) for call in calls]


@pattern(memberships=several(some_ranks, 2, 3), calls=several(CALLS, 2, 4), seed=a_seed)
def overlapping_groups(rank, size, memberships, calls, seed):
    groups = [(members, dist.new_group(members)) for members in memberships]
    return [
        call(group)[1]
        for turn, call in enumerate(calls)
        for members, group in shuffled(groups, seed + turn)
        if rank in members
    ]


@pattern(is_once=True, members=some_ranks, calls=several(CALLS, 1, 3))
def group_made_by_its_members_alone(rank, size, members, calls):
    even_out_group_names("local", rank, size)
    results = []
    if rank in members:
        group = lazy_group(members, use_local_synchronization=True)
        results = [call(group)[1] for call in calls]
    return results


@pattern(members=some_ranks, calls=several(CALLS, 2, 3))
def group_destroyed_and_made_again(rank, size, members, calls):
    """Each life of the group begins with another call."""
    results = []
    for call in calls:
        group = dist.new_group(members)
        if rank in members:
            results.append(call(group)[1])
        meet()
        if rank in members:
            dist.destroy_process_group(group)
    return results


@pattern(calls=several(CALLS, 1, 2))
def groups_of_one_and_non_members(rank, size, calls):
    own = [dist.new_group([each]) for each in range(size)]
    value = numbers()
    for group in own:
        dist.all_reduce(value, group=group)  # torch skips the call of a rank that is no member
    return [value, *(call(dist.group.WORLD)[1] for call in calls)]


@pattern(on=GLOO, calls=several(CALLS, 2, 3))
def device_mesh(rank, size, calls):
    shape = (2, 2) if size == 4 else (1, size)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))
    groups = [group for group in mesh.get_all_groups() if group.size() > 1]
    return [call(group)[1] for call in calls for group in groups]


@pattern(on=("nccl2",), is_once=True, members=some_ranks, late=a_rank, call=CALLS)
def group_split_off(rank, size, members, late, call, seconds):
    even_out_group_names("split", rank, size)
    time.sleep(seconds if rank == late else 0)
    group = dist.split_group(split_ranks=[sorted(members)])
    return call(group)[1] if rank in members else None


def restart_world(name, rank, size):
    meet()
    dist.destroy_process_group()
    join_world(name, rank, size)


def even_out_group_names(name, rank, size):
    """torch names some groups by how many the rank is in, so the members must be in as many."""
    counts = [None] * size
    dist.all_gather_object(counts, len(c10d._world.pg_names))
    if len(set(counts)) > 1:
        restart_world(name, rank, size)


@pattern(is_once=True, call=CALLS, seed=a_seed)
def world_made_again_with_other_ranks(rank, size, call, seed):
    restart_world("dealt", shuffled(range(size), seed)[rank], size)
    result = call(dist.group.WORLD)[1]
    restart_world("restored", rank, size)
    return result


def bridge(place, count):
    """Make a group across worlds, as RL frameworks do to push weights to inference engines."""
    store = dist.PrefixStore("bridge", dist.FileStore(shared_file("bridge")))
    group, _ = c10d._new_process_group_helper(
        count, place, [], backend_name(), store, "bridge", timeout=c10d.default_pg_timeout
    )
    c10d._world.pg_group_ranks[group] = {n: n for n in range(count)}
    return group


@pattern(
    has_varying_records=True,
    is_once=True,
    trainers=lambda random, size: random.randrange(1, size),
    is_engine_slow=EITHER,
)
def weights_pushed_across_worlds(rank, size, trainers, is_engine_slow, seconds):
    """The first trainer and all engines share a group, in which their ranks are other ones."""
    is_trainer = rank < trainers
    if is_trainer:
        restart_world("trainers", rank, trainers)
    else:
        restart_world("engines", rank - trainers, size - trainers)
    is_linked = rank == 0 or not is_trainer
    link = bridge(max(rank - trainers + 1, 0), size - trainers + 1) if is_linked else None
    weights = numbers()
    for step in range(3):
        if step == 1 and rank == (size - 1 if is_engine_slow else trainers - 1):
            time.sleep(seconds)
        dist.all_reduce(weights)
        if is_linked:
            dist.broadcast(weights, 0, link)
    if is_linked:
        dist.barrier(link)
    synchronize()
    restart_world("reunited", rank, size)
    return weights
