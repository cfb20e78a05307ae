"""Point-to-point traffic between two ranks, each way in turn."""

import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from commsan.collect.fabric.command import Assignment
from commsan.collect.fabric.tasks.group import pattern, synchronize, team, verify
from commsan.collect.fabric.workers import Doing
from commsan.model.probe import Reading, Transfer

_FIRST_COUNT = 1 << 14
_GROWTH = 4
_REPEATS = 5
_PINGS = 20
# Messages stop growing once one takes this long, so that a slow link is not taken for a dead one.
_LONG_ENOUGH_S = 0.1


def test(assignment: Assignment) -> Iterator[Reading | Doing]:
    me = assignment.command.position
    yield Doing("connecting")
    with team(assignment) as device:
        for sender in (0, 1):
            if me == sender:
                yield from _send(1 - me, assignment.command.size // 4, device)
            else:
                yield from _receive(1 - me, device)


def _send(peer: int, most: int, device: Any) -> Iterator[Reading | Doing]:
    receipt = torch.zeros(1, device=device)

    def best_time(count: int, repeats: int) -> float:
        """Noise only ever adds time, so the best of several is the link's own."""
        data = pattern(count, count, device)
        dist.send(torch.tensor([count, repeats], device=device), peer)
        times = []
        for _ in range(repeats):
            synchronize(device)
            start = time.perf_counter()
            dist.send(data, peer)
            dist.recv(receipt, peer)
            synchronize(device)
            times.append(time.perf_counter() - start)
        return min(times)

    round_trip_s = best_time(1, _PINGS)
    count = _FIRST_COUNT
    while True:
        yield Doing(f"sending {4 * count:,} bytes")
        seconds = best_time(count, _REPEATS)
        if seconds >= _LONG_ENOUGH_S or count >= most:
            break
        count *= _GROWTH
    dist.send(torch.tensor([0, 0], device=device), peer)
    yield Transfer(round_trip_s / 2 * 1e6, 4 * count / seconds / 1e9)


def _receive(peer: int, device: Any) -> Iterator[Reading | Doing]:
    receipt = torch.zeros(1, device=device)
    announced = torch.tensor([0, 0], device=device)
    while True:
        dist.recv(announced, peer)
        count, repeats = announced.tolist()
        if not count:
            return
        yield Doing(f"receiving {4 * count:,} bytes")
        data = torch.full((count,), -1.0, device=device)
        for _ in range(repeats):
            dist.recv(data, peer)
            dist.send(receipt, peer)
        check = verify("recv", data, pattern(count, count, device))
        if check.wrong:
            yield check
