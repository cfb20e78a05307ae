"""Waits that nothing releases but their timeout, which the program expects.

All are on Gloo groups, since a timeout on NCCL ends the process. A timeout closes a Gloo group's
connections, so each has a group of its own.
"""

import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from generated.catalogue import EITHER, a_rank, pattern, ranks
from generated.patterns.calls import NEED_EVERYONE
from generated.patterns.catching import CATCHING, with_except
from generated.patterns.common import host_group, meet, side_group, zeros


def made_with_a_timeout(seconds):
    """The timeout bounds the connecting too, so on a loaded machine that may take another try."""
    made = []

    def make():
        made.append(dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds)))

    while True:
        meet()
        has_connected = torch.tensor([int(with_except(make))])
        dist.all_reduce(has_connected, dist.ReduceOp.MIN)
        if has_connected.item():
            return made[-1]


def given_a_timeout_later(seconds):
    """Gloo applies it to collectives only."""
    group = side_group()
    c10d._set_pg_timeout(timedelta(seconds=seconds), group)
    return group


@pattern(is_always_long=True, catch=CATCHING, pair=ranks(2))
def optional_message(rank, size, catch, pair, seconds):
    group = made_with_a_timeout(seconds)
    has_come = rank == pair[0] and catch(lambda: dist.recv(zeros(), pair[1], group))
    meet()
    return has_come


@pattern(
    is_always_long=True,
    catch=CATCHING,
    make=(made_with_a_timeout, given_a_timeout_later),
    call=NEED_EVERYONE,
    absent=a_rank,
)
def roll_call_that_one_rank_skips(rank, size, catch, make, call, absent, seconds):
    group = make(seconds)
    is_complete = rank != absent and catch(lambda: call(group))
    meet()
    return is_complete


@pattern(has_varying_records=True, catch=CATCHING, pair=ranks(2), is_mutual=EITHER, is_send=EITHER)
def message_given_up_on(rank, size, catch, pair, is_mutual, is_send, seconds):
    group, value, has_gone = side_group(), zeros(), None
    issue = dist.isend if is_send else dist.irecv
    meet()
    if rank == pair[0] or (is_mutual and rank == pair[1]):
        peer = sum(pair) - rank
        has_gone = catch(lambda: issue(value, peer, group).wait(timedelta(seconds=seconds)))
    meet()
    return has_gone


@pattern(catch=CATCHING, call=NEED_EVERYONE, pair=ranks(2))
def reminder_after_a_timeout(rank, size, catch, call, pair, seconds):
    """One rank joins the collective only when another has tired of waiting and tells it to."""
    group, control = host_group(), side_group()
    if rank == pair[1]:
        dist.recv(zeros(), pair[0], control)
    handle, result = call(group, async_op=True)
    if rank == pair[0] and not catch(lambda: handle.wait(timedelta(seconds=seconds))):
        dist.send(zeros(), pair[1], control)
    handle.wait()
    return result


@pattern(has_varying_records=True, catch=CATCHING, call=NEED_EVERYONE, late=a_rank)
def wait_tried_again_and_again(rank, size, catch, call, late, seconds):
    group = host_group()
    if rank == late:
        time.sleep(seconds)
    handle, result = call(group, async_op=True)
    while not catch(lambda: handle.wait(timedelta(seconds=0.5))):
        pass
    return result


@pattern(warns=("collective.missing-rank",), catch=CATCHING, waits_for_all=EITHER)
def monitored_barrier_as_a_health_check(rank, size, catch, waits_for_all, seconds):
    group, limit = side_group(), timedelta(seconds=seconds)
    meet()
    is_healthy = rank == 0 and catch(lambda: dist.monitored_barrier(group, limit, waits_for_all))
    meet()
    return is_healthy


@pattern(catch=CATCHING, asker=a_rank)
def optional_key_in_the_store(rank, size, catch, asker, seconds):
    store, limit = c10d._get_default_store(), timedelta(seconds=seconds)
    is_set = rank == asker and catch(lambda: store.wait(["override"], limit))
    meet()
    return is_set


@pattern(
    is_always_long=True,
    is_last=True,
    catch=CATCHING,
    pair=ranks(2),
    peer_stays=EITHER,
)
def optional_message_as_last_call(rank, size, catch, pair, peer_stays, seconds):
    """No later call shows that the rank went on. A peer that exits ends the wait early."""
    group = made_with_a_timeout(seconds)
    meet()
    if rank == pair[1] and peer_stays:
        time.sleep(seconds + 0.5)
    return rank == pair[0] and catch(lambda: dist.recv(zeros(), pair[1], group))
