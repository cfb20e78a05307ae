"""Scenarios in which the calls vary: their operators, their arguments and their callers."""

import _thread
import collections
import contextlib
import itertools

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from generated.patterns.calls import ASYNCHRONOUS, CALLS
from torch import nn
from torch.testing._internal.distributed import fake_pg  # noqa: F401  It registers a backend.

from differential.stage import LONG, ROUNDS, WARM, gloo_group, poll, say, scenario

GLOO = ("gloo",)


def supported(calls):
    """In older releases of torch, Gloo has neither of these for lists."""
    missing = ("all_to_all", "reduce_scatter") if torch.__version__ < "2.13" else ()
    return [call for call in calls if call.__name__ not in missing]


@scenario()
def blocking(rank):
    return [call(dist.group.WORLD)[1] for call in supported(CALLS) for _ in range(ROUNDS)]


@scenario()
def waited(rank):
    results = []
    for call, turn in itertools.product(supported(ASYNCHRONOUS), range(ROUNDS)):
        handle, result = call(dist.group.WORLD, async_op=True)
        if turn % 3 == 0:
            handle.wait()
        elif turn % 3 == 1:
            handle.wait(LONG)
        else:
            handle.wait(timeout=LONG)
            handle.wait()
        results.append(result)
    return results


@scenario()
def polled_and_handed_over(rank):
    for _ in range(ROUNDS):
        poll(dist.all_reduce(torch.ones(2), async_op=True))
        dist.all_reduce(torch.ones(3), async_op=True).get_future().wait()
        handle = dist.all_reduce(torch.ones(4), async_op=True)
        handle.get_future().wait()
        handle.wait()


@scenario(on=GLOO)
def handles_with_a_wait_of_their_own(rank):
    group = dist.new_group(backend="fake")
    for _ in range(ROUNDS):
        dist.all_reduce(torch.ones(2), group=group, async_op=True).wait()


@scenario()
def methods_of_the_group(rank):
    group, options = dist.group.WORLD, dist.AllreduceOptions()
    for turn in range(ROUNDS):
        options.reduceOp = dist.ReduceOp.MAX if turn % 2 else dist.ReduceOp.MIN
        group.allreduce([torch.ones(2)], options).wait()
        group.allreduce(tensors=[torch.ones(2)], opts=options).wait()
        group.allreduce(torch.ones(2)).wait()
        group.broadcast(torch.ones(2), turn % 2).wait()


@scenario()
def one_site_with_changing_arguments(rank):
    """Each differs from the first in one thing, and comes several times."""
    square = torch.ones(2, 2)
    tensors = (square, torch.ones(4), torch.ones(1, 4), torch.ones(4, 1), square.int())
    tensors += (torch.ones(()), torch.ones(1), torch.ones(0), square.double(), square.bfloat16())
    other = dist.new_group()
    for _ in range(4):
        for tensor in tensors:
            dist.all_reduce(tensor)
        for op, group in itertools.product(("SUM", "MAX", "MIN", "PRODUCT"), (None, other)):
            dist.all_reduce(torch.ones(2), getattr(dist.ReduceOp, op), group)
    for turn in range(ROUNDS):
        dist.all_reduce(square.t() if turn % 2 else square, group=gloo_group())
        dist.broadcast(square, turn % 2)
        dist.reduce(torch.ones(2), turn % 2, async_op=True).wait()
        if handle := dist.all_reduce(torch.ones(2), async_op=turn % 4 == 3):
            handle.wait()
        splits = [turn % 3, 2 - turn % 3]
        dist.all_to_all_single(
            torch.ones(2 * splits[rank]), torch.ones(2), [splits[rank]] * 2, splits
        )


@scenario()
def messages(rank):
    """The last tags are more than get lanes of their own."""
    for tag in [*[0, 1, 2] * 8, *range(3, 70), *[68, 69] * 3]:
        (dist.recv if rank else dist.send)(torch.ones(2), 1 - rank, tag=tag)
    for turn in range(ROUNDS):
        issue = dist.isend if rank else dist.irecv
        handles = [issue(torch.ones(1 + tag), 1 - rank, tag=tag) for tag in range(3)]
        for handle in handles[:: 1 if turn % 2 else -1]:
            handle.wait()


@scenario()
def messages_from_anyone(rank):
    group = gloo_group()
    for _ in range(ROUNDS):
        if rank:
            dist.recv(torch.ones(2), group=group)
            dist.irecv(torch.ones(2), group=group).wait()
        else:
            dist.send(torch.ones(2), 1, group)
            dist.send(torch.ones(2), 1, group)


@scenario()
def coalesced(rank):
    for _, is_async in itertools.product(range(ROUNDS // 2), (False, True)):
        with dist._coalescing_manager(async_ops=is_async) as batch:
            dist.all_reduce(torch.ones(2))
            dist.all_reduce(torch.ones(3))
        if is_async:
            batch.wait()


@scenario()
def functional_collectives(rank):
    world, results = dist.group.WORLD, []
    for turn in range(ROUNDS):
        first = functional.all_reduce(torch.ones(2), "max" if turn % 2 else "sum", world)
        second = functional.all_gather_tensor(torch.ones(2), 0, world)
        many = functional.all_reduce_coalesced([torch.ones(2), torch.ones(3)], "sum", world)
        results += [second + 1, first + 1, *(each + 1 for each in many)]
    return results


@scenario(on=GLOO)
def a_thread_without_python_frames(rank):
    """As autograd's threads for a device are. Its calls have the main thread's stack."""
    operators, is_done = torch.ops._c10d_functional, _thread.allocate_lock()
    arguments = [(torch.ones(2), "sum", dist.group.WORLD.group_name)] * ROUNDS
    # Unlike all_reduce, all_reduce_ has no autograd kernel in Python.
    results = itertools.starmap(operators.all_reduce_.default._op, arguments)
    waits = map(operators.wait_tensor.default._op, results)
    steps = itertools.chain(waits, itertools.starmap(is_done.release, [()]))
    is_done.acquire()
    _ = _thread.start_new_thread(collections.deque, (steps, 0)), is_done.acquire()


@scenario()
def ddp_and_parameters(rank):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64))
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(ROUNDS):
        model(torch.eye(2, 64)).sum().backward()
        for parameter in layers[0].parameters():
            dist.all_reduce(parameter.grad)
            dist.broadcast(parameter.data, 0, async_op=True).wait()
        optimizer.step()
        optimizer.zero_grad()
    return layers[0].bias.detach()


class Marked(torch.Tensor):
    pass


@scenario()
def unusual_tensors(rank):
    def reduce_often(tensor, group=None):
        for _ in range(ROUNDS):
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group, async_op=True).wait()

    with torch.inference_mode():
        reduce_often(torch.ones(2))
    reduce_often(torch.ones(2).as_subclass(Marked))
    reduce_often(nn.Parameter(torch.ones(2), requires_grad=False))
    reduce_often(torch.ones(0))
    reduce_often(torch.ones(8)[2:4])
    with contextlib.suppress(NotImplementedError):  # in older releases of torch
        reduce_often(torch.ones(2, device="meta"))
    for _ in range(ROUNDS):
        dist.all_reduce(torch.eye(2).to_sparse(), group=gloo_group(), async_op=True).wait()
        dist.all_reduce(torch.ones(2, dtype=torch.complex64))


@scenario()
def refused(rank):
    """The sequence number is used again."""
    group = gloo_group()
    for turn in range(ROUNDS):
        length = 3 if turn > WARM and turn % 2 else 2
        try:
            dist.all_gather([torch.ones(length), torch.ones(2)], torch.ones(2), group)
            dist.all_reduce(torch.ones(2), group=group)
        except (RuntimeError, ValueError) as error:
            say(f"refused {turn}: {type(error).__name__}: {error}")


@scenario()
def in_a_handler(rank):
    kept = []
    for turn in range(ROUNDS):
        try:
            raise KeyError(turn)
        except KeyError as error:
            kept.append(error)  # or the next could have its address, and count as the same
            dist.all_reduce(torch.ones(2))
        dist.all_reduce(torch.ones(2))


@scenario(on=("nccl", "nccl2"))
def captured(rank):
    import nccl_stand_in

    group, value = dist.new_group(), torch.ones(2)
    for turn in range(ROUNDS):
        with nccl_stand_in.capture() if turn == ROUNDS - 3 else torch.no_grad() as graph:
            dist.all_reduce(value, group=group)
        if graph:
            graph.replay()
    return value


@scenario()
def ranks_that_disagree(rank):
    """Gloo lets both pass. The odd signature is known from another site."""
    group = dist.new_group(backend="gloo")
    dist.all_reduce(torch.ones(2, dtype=torch.int32), group=group)
    for turn in range(ROUNDS):
        is_odd = rank == 1 and turn == ROUNDS - 2
        dist.all_reduce(torch.ones(2, dtype=torch.int32 if is_odd else None), group=group)  # fault
