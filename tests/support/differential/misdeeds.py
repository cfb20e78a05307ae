"""Scenarios in which buffers and handles are abused, and waits fail."""

import contextlib
from datetime import timedelta

import torch
import torch.distributed as dist

from differential.stage import (
    ROUNDS,
    WARM,
    finish_unseen,
    gloo_group,
    in_turn,
    meet_unseen,
    say,
    scenario,
)

_kept = []  # memory whose address must not be used again, which only one run might do


def write(tensor):
    tensor.add_(1)


def write_unversioned(tensor):
    tensor.numpy().flat[0] += 1


def free(tensor):
    tensor.data = torch.ones(tensor.shape)


def swap(tensor):
    _kept.append(tensor.data)
    tensor.data = torch.ones(tensor.shape)


def resize(tensor):
    tensor.untyped_storage().resize_(0)


def reshape(tensor):
    tensor.unsqueeze_(0)


DEEDS = (reshape, free, swap, resize, write_unversioned, write)


def abuse(issue, make=lambda: torch.ones(4), deeds=DEEDS, then=lambda: None):
    for deed in in_turn(*deeds):
        tensor = make()
        handle = issue(tensor)
        if deed:
            finish_unseen(handle)
            deed(tensor)
        then()
        handle.wait()


@scenario()
def abused_results(rank):
    abuse(lambda tensor: dist.all_reduce(tensor, async_op=True))
    abuse(lambda tensor: dist.broadcast(tensor, 0, async_op=True))
    abuse(lambda tensor: dist.all_gather([torch.ones(4), tensor], torch.ones(4), async_op=True))


@scenario()
def abused_inputs(rank):
    abuse(lambda tensor: dist.all_gather([torch.ones(4), torch.ones(4)], tensor, async_op=True))
    abuse(lambda tensor: dist.all_to_all_single(torch.ones(4), tensor, async_op=True))


@scenario()
def abused_before_a_barrier(rank):
    abuse(lambda tensor: dist.all_reduce(tensor, async_op=True), then=dist.barrier)


@scenario()
def abused_views(rank):
    """A write to a neighbour changes the version too."""
    deeds = (lambda tensor: write(tensor._base[4:]), swap, write)
    abuse(lambda tensor: dist.all_reduce(tensor, async_op=True), lambda: torch.ones(8)[:4], deeds)


@scenario()
def abused_messages(rank):
    """Each has arrived by then, which the recorder knows only after the first kind of meeting."""
    group = gloo_group()
    for deed in in_turn(*DEEDS):
        tensor = torch.ones(4)
        handle = (dist.irecv if rank else dist.isend)(tensor, 1 - rank, group)
        if rank:
            handle.wait()
        dist.all_reduce(torch.ones(1), group=group)
        if not rank:
            _ = deed and deed(tensor)
            handle.wait()
    for abuser in (0, 1):
        for deed in in_turn(*DEEDS):
            tensor = torch.ones(4)
            handle = (dist.irecv if rank else dist.isend)(tensor, 1 - rank, group)
            if rank != abuser:
                handle.wait()
            meet_unseen()
            if abuser:
                dist.broadcast(torch.ones(1), 0, group)  # it follows the message down the socket
            if rank == abuser:
                _ = deed and deed(tensor)
                handle.wait()


@scenario(on=("nccl", "nccl2"))
def beside_a_watched_call(rank):
    """One that stays pending does not send all the others through Python."""
    watched = torch.ones(4)
    handle = dist.all_reduce(watched, group=dist.new_group(), async_op=True)
    for _ in range(ROUNDS):
        dist.all_reduce(torch.ones(2), async_op=True).wait()
    handle.wait()


@scenario()
def several_in_flight(rank):
    """A later call's end shows that some have ended, and says nothing of others."""
    other = dist.new_group()
    for deed in in_turn(swap, write):
        tensors = [torch.ones(4) for _ in range(3)]
        first = dist.all_reduce(tensors[0], async_op=True)
        apart = dist.all_reduce(tensors[1], group=other, async_op=True)
        last = dist.all_reduce(tensors[2], async_op=True)
        for handle in (first, apart, last):
            finish_unseen(handle)
        last.wait()
        dist.broadcast(torch.ones(1), 0)
        for tensor in tensors if deed else ():
            deed(tensor)
        apart.wait()
        first.wait()


@scenario()
def dropped(rank):
    """Each kind of drop is recorded a few times, however many of another kind came first."""
    for turn in range(2 * ROUNDS):
        tensor = torch.ones(4)
        handle = dist.all_reduce(tensor, async_op=True)
        finish_unseen(handle)
        if turn >= 20 and turn % 2:
            dist.broadcast(torch.ones(1), 0, gloo_group())
        if turn == 2 * ROUNDS - 6:
            write(tensor)
        if turn < WARM:
            handle.wait()
        elif turn < 32:
            del handle
        else:
            handle = None
    dist.barrier()


@scenario()
def dropped_messages(rank):
    group = gloo_group()
    for turn in range(ROUNDS):
        if rank:
            dist.recv(torch.ones(4), 0, group)
        handle = None if rank else dist.isend(torch.ones(4), 1, group)
        dist.barrier(group) if turn % 2 else meet_unseen()
        if handle and turn < WARM:
            handle.wait()
        del handle


@scenario()
def dropped_by_exceptions(rank):
    def step(fails):
        handle = dist.all_reduce(torch.ones(4), async_op=True)
        finish_unseen(handle)
        if fails:
            raise KeyError("a bad batch")
        handle.wait()

    for turn in range(ROUNDS):
        with contextlib.suppress(KeyError):
            step(turn > WARM)
    for turn in range(ROUNDS):
        try:  # noqa: SIM105
            step(turn > WARM)
        except KeyError:
            pass
    for turn in range(ROUNDS):
        handle = dist.all_reduce(torch.ones(4), async_op=True)
        finish_unseen(handle)
        try:
            raise KeyError(turn)
        except KeyError:
            del handle


@scenario()
def failed_waits(rank):
    """Gloo finds out only in its own thread that floats have no BAND."""
    for turn in range(2 * ROUNDS):
        op = dist.ReduceOp.BAND if turn > ROUNDS else dist.ReduceOp.SUM
        try:
            if handle := dist.all_reduce(torch.ones(2), op, gloo_group(), async_op=turn % 2 == 0):
                handle.wait()
        except (RuntimeError, ValueError) as error:
            say(f"failed {turn}: {type(error).__name__}: {error}")


@scenario()
def failed_waits_in_cpp(rank):
    operators, group = torch.ops._c10d_functional, gloo_group().group_name
    for _ in range(4):
        result = operators.all_reduce(torch.ones(2), "band", group)
        try:
            operators.wait_tensor(result)
        except RuntimeError as error:
            say(f"failed: {error}")


@scenario()
def timed_out(rank):
    group = gloo_group()
    for turn in range(ROUNDS):
        is_late = turn > WARM and turn % 2
        if is_late and rank:
            meet_unseen()
        handle = dist.all_reduce(torch.ones(2), group=group, async_op=True)
        if is_late and not rank:
            with contextlib.suppress(RuntimeError):
                handle.wait(timedelta(milliseconds=1))
            meet_unseen()
        handle.wait()


@scenario()
def closed_connection(rank):
    """A message's timeout closes the connection, after which even issuing one fails."""
    group = dist.new_group(backend="gloo")
    for turn in range(ROUNDS):
        if rank and turn <= WARM:
            dist.send(torch.ones(2), 0, group)
        elif not rank:
            try:
                limit = timedelta(milliseconds=1 if turn > WARM else 100_000)
                dist.irecv(torch.ones(2), 1, group).wait(limit)
            except RuntimeError as error:
                say(f"closed {turn}: {type(error).__name__}")
    meet_unseen()
