"""A team's process group, made as a job makes one, and data whose values can be verified."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from commsan.collect.fabric.command import Assignment
from commsan.collect.fabric.tasks.store import NEVER, connect
from commsan.model.probe import Check

# A prime, so that data in the wrong place shows; and small, so that bfloat16 holds every value.
PERIOD = 251


def own_gpu(local_rank: int) -> int:
    """Schedulers either show a rank all of the node's GPUs, or only its own."""
    return 0 if torch.cuda.device_count() == 1 else local_rank


def own_device(assignment: Assignment) -> Any:
    if assignment.command.backend == "gloo":
        return torch.device("cpu")
    device = torch.device("cuda", own_gpu(assignment.launch.local_rank))
    torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def team(assignment: Assignment) -> Iterator[Any]:
    """Yield the device. After an error the group is left alone, as destroying it could hang."""
    command = assignment.command
    device = own_device(assignment)
    store = connect(assignment.launch.master, assignment.launch.port)
    dist.init_process_group(
        command.backend,
        store=dist.PrefixStore(f"{assignment.prefix}/{command.team}", store),
        rank=command.position,
        world_size=command.team_size,
        timeout=NEVER,
    )
    yield device
    # Gloo fails a peer that is still receiving if this end closes first.
    dist.all_reduce(torch.zeros(1, device=device))
    synchronize(device)
    dist.destroy_process_group()


def synchronize(device: Any) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def pattern(seed: int, count: int, device: Any) -> Any:
    return tiled((torch.arange(PERIOD) + 17 * seed) % PERIOD, count, device)


def tiled(period: Any, count: int, device: Any) -> Any:
    return period.to(device, torch.float32).repeat(count // PERIOD + 1)[:count]


def verify(operation: str, got: Any, expected: Any) -> Check:
    if torch.equal(got, expected):
        return Check(operation)
    got, expected = got.flatten(), expected.flatten()
    bad = (got != expected).nonzero().flatten()
    first = int(bad[0])
    return Check(
        operation,
        f"{len(bad)} of {len(got)} values wrong, the first at {first}: "
        f"{got[first].item():g} for {expected[first].item():g}",
    )
