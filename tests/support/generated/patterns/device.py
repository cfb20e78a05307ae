"""What is peculiar to NCCL: a host ahead of its device, streams, connecting and graphs."""

import time

import nccl_stand_in
import torch.distributed as dist

from generated.catalogue import EITHER, NCCL, a_rank, pattern, ranks, several, some_ranks
from generated.patterns.calls import ASYNCHRONOUS, NEED_EVERYONE, all_reduce, barrier, batched_ring
from generated.patterns.common import meet, numbers, side_group, synchronize, zeros
from generated.patterns.later import LATER

# NCCL's barrier blocks the host.
QUEUED = tuple(call for call in ASYNCHRONOUS if call is not barrier)
QUEUED_FOR_EVERYONE = tuple(call for call in NEED_EVERYONE if call is not barrier)


@pattern(on=NCCL, pair=ranks(2), calls=several(QUEUED_FOR_EVERYONE, 1, 3))
def host_ahead_while_its_peer_waits_on_gloo(rank, size, pair, calls, seconds):
    """The peer issues its part only after a message that the first rank sends after its own."""
    control, notice = side_group(), numbers()
    meet()  # the first call of a group would block to connect
    if rank == pair[1]:
        dist.recv(notice, pair[0], control)
    results = [call(dist.group.WORLD)[1] for call in calls]
    if rank == pair[0]:
        time.sleep(seconds)
        dist.send(notice, pair[1], control)
    return notice, results


@pattern(on=NCCL, trio=ranks(3), least_size=3, call=QUEUED_FOR_EVERYONE)
def host_ahead_and_blocked_on_gloo(rank, size, trio, call, seconds):
    """Two ranks take the groups in opposite orders, and a third is late for the Gloo one."""
    control = side_group()
    meet()
    if rank == trio[0]:
        result = call(dist.group.WORLD)[1]
    time.sleep(seconds if rank == trio[1] else 0)
    dist.barrier(control)
    return result if rank == trio[0] else call(dist.group.WORLD)[1]


@pattern(on=NCCL, late=a_rank, calls=several(QUEUED, 2, 5), steps=(1, 6))
def host_many_calls_ahead(rank, size, late, calls, steps, seconds):
    meet()
    time.sleep(seconds if rank == late else 0)
    return [call(dist.group.WORLD)[1] for _ in range(steps) for call in calls]


@pattern(on=NCCL, pair=ranks(2), count=(1, 3))
def send_whose_handle_is_dropped(rank, size, pair, count, seconds):
    """On Gloo that would cancel it."""
    values = [numbers(index) for index in range(count)]
    for index, value in enumerate(values):
        if rank == pair[0]:
            dist.isend(value, pair[1])
        elif rank == pair[1]:
            time.sleep(seconds if index == count - 1 else 0)
            dist.recv(value, pair[0])
    meet()
    return values


@pattern(on=NCCL, least_size=3, trio=ranks(3), all_rest=EITHER)
def resting_after_messages_that_end_out_of_order(rank, size, trio, all_rest, seconds):
    """Each pair has a stream of its own, so the last work to end is not the last one issued."""
    (hub, slow, fast), group, value = trio, dist.new_group(), numbers()
    for is_connected in (False, True):
        if rank == hub:
            for handle in [dist.isend(value, slow, group), dist.isend(value, fast, group)]:
                handle.wait()
        elif rank in trio:
            time.sleep(0.3 if rank == slow and is_connected else 0)
            dist.recv(zeros(), hub, group)
        synchronize()
    time.sleep(seconds if all_rest or rank == hub else 0)
    meet()
    return value


@pattern(on=NCCL, later=LATER, pair=ranks(2), is_connected=EITHER)
def device_released_from_another_stream(rank, size, later, pair, is_connected, seconds):
    """Both devices wait in a receive, and a thread has yet to queue the first send."""
    (asker, answerer), there, back = pair, dist.new_group(), dist.new_group()
    question, answer = numbers(), zeros()

    def ask():
        with nccl_stand_in.stream("side"):
            dist.send(question, answerer, there)

    for delay in (0, seconds) if is_connected else (seconds,):
        if rank == asker:
            join = later(delay, ask)
            dist.recv(answer, answerer, back)
            synchronize()
            join()
        elif rank == answerer:
            dist.recv(question, asker, there)
            synchronize()
            dist.send(question + 1, asker, back)
        synchronize()
    return answer


@pattern(on=NCCL, connects_slowly=True, call=(batched_ring, batched_ring, all_reduce))
def slow_to_connect(rank, size, call):
    """Every rank has come, and each has issued only the first message of its batch."""
    return call(dist.group.WORLD)[1]


@pattern(on=NCCL, replayers=some_ranks, skipped=(0, 1), late=a_rank, steps=(1, 4))
def graph_replayed_by_some_ranks(rank, size, replayers, skipped, late, steps, seconds):
    """The others make the same call eagerly, as for a batch above the captured sizes."""
    value, losses = numbers(), [zeros(2) for _ in range(steps)]
    meet()  # a capture cannot connect
    with nccl_stand_in.capture() as graph:
        dist.all_reduce(value, dist.ReduceOp.MAX)
    for step, loss in enumerate(losses):
        time.sleep(seconds if (rank, step) == (late, steps - 1) else 0)
        if rank in replayers[skipped:]:
            graph.replay()
        else:
            dist.all_reduce(value, dist.ReduceOp.MAX)
        dist.all_reduce(loss)
    return value, losses
