"""Bounds on the numbers in a recording, since the analysis allocates memory by them."""

import math
from collections.abc import Iterable, Sequence

from commsan.model.pace import Pace, floats
from commsan.model.ranks import MAX_RANK
from commsan.model.recording import LeaderMessage, NcclCalls, NodeState
from commsan.readers.source import Unreadable

MAX_MEMBERS = 8 * MAX_RANK  # of all the distinct groups in one file
MAX_COUNT = 1 << 48  # of operations: nine years at a million a second
MAX_ATTEMPTS = 1 << 20

Runs = Sequence[Sequence[int]]  # first, count, step


class OverLimit(Unreadable):
    """A file holds a number too large to be true."""


def check(number: int, limit: int, what: str) -> None:
    """-1 stands for unknown."""
    if not -1 <= number <= limit:
        raise OverLimit(f"claims {what} of {number:,}, and the limit is 0 to {limit:,}")


def check_world(rank: int, size: int) -> None:
    check(size, MAX_RANK, "a world size")
    check(rank, MAX_RANK, "a rank")


def count_members(runs: Runs) -> int:
    for _, count, _ in runs:
        check(count, MAX_RANK, "a group size")
    members = sum(max(count, 0) for _, count, _ in runs)
    check(members, MAX_RANK, "a group size")
    return members


def check_state(state: NodeState) -> None:
    groups = {group.ranks for summary in state.ranks for group in summary.groups}
    worlds = {(summary.world_name, summary.generation, summary.size) for summary in state.ranks}
    for summary in state.ranks:
        check_world(summary.rank, summary.size)
        check(max(summary.generation, summary.restart), MAX_ATTEMPTS, "an attempt")
        for lane in summary.lanes:
            check(lane.count, MAX_COUNT, "an operation count")
        if summary.pace:
            _check_pace(summary.pace)
        if summary.kernels and summary.kernels.pace:
            _check_pace(summary.kernels.pace)
        if summary.nccl:
            _check_nccl(summary.nccl)
    groups |= {((0, size, 1),) for size in _communicator_sizes(state)}
    members = sum(map(count_members, groups)) + sum(size for *_, size in worlds)
    check(members, MAX_MEMBERS, "a total membership")
    for runs in groups:
        _check_ranks(rank for first, n, step in runs for rank in (first, first + (n - 1) * step))


def _check_pace(pace: Pace) -> None:
    for number in (pace.step, pace.first_step, pace.stride):
        check(number, MAX_COUNT, "a step")
    times = [*floats(pace.totals), *floats(pace.recent), pace.active_s, pace.long_waits_s]
    are_times = math.isfinite(sum(times)) and min(times) >= 0
    if not are_times or pace.stride < 1 or not all(0 < p.extra_s < math.inf for p in pace.pauses):
        raise Unreadable("is damaged: its step times are impossible")


def _communicator_sizes(state: NodeState) -> set[int]:
    return {each.size for summary in state.ranks for each in summary.communicators}


def _check_nccl(calls: NcclCalls) -> None:
    sizes = {each.key: each.size for each in calls.communicators}
    for each in calls.communicators:
        check_world(each.rank, each.size)
        check(each.rank, each.size - 1, "a place in a communicator")
    ops = [*calls.recent, *(lane.last for lane in calls.lanes if lane.last)]
    peers = [(op.group, op.peer or 0) for op in ops]
    for group, peer in (*peers, *((lane.key.group, lane.key.peer) for lane in calls.lanes)):
        check(peer, sizes.get(group, MAX_RANK) - 1, "a peer")
    for lane in calls.lanes:
        check(lane.count, MAX_COUNT, "an operation count")
        if lane.last and lane.last.group != lane.key.group:
            raise Unreadable("is damaged: a call is listed under another communicator")


def check_message(message: LeaderMessage) -> None:
    for finding in message.findings:
        check(abs(finding.attempt), MAX_ATTEMPTS, "an attempt")
        _check_ranks(finding.ranks)
        _check_ranks(rank for side in finding.sides for rank in side.ranks)
        _check_ranks(rank for fallout in finding.fallout for rank in fallout.ranks)


def _check_ranks(ranks: Iterable[int]) -> None:
    for rank in ranks:
        check(rank, MAX_RANK, "a rank")
