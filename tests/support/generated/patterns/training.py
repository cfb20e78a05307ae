"""DDP and Join, whose ranks make different calls from different lines by design."""

import contextlib
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

from generated.catalogue import EITHER, GLOO, a_rank, pattern
from generated.patterns.common import meet


def batch_counts(random, size):
    return [random.randint(1, 4) for _ in range(size)]


def replicated(**options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    return DistributedDataParallel(network, **options)


def backward(model, rank, step):
    model(torch.full((2, 4), (rank + step) / 8)).square().sum().backward()


def update(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
    model.zero_grad()


@pattern(late=a_rank, accumulates=EITHER, finds_unused=EITHER, has_views=EITHER)
def ddp(rank, size, late, accumulates, finds_unused, has_views, seconds):
    model = replicated(find_unused_parameters=finds_unused, gradient_as_bucket_view=has_views)
    for step in range(3):
        if accumulates:
            with model.no_sync():
                backward(model, rank, -step)
        time.sleep(seconds if (rank, step) == (late, 2) else 0)
        backward(model, rank, step)
        update(model)
    meet()
    return list(model.parameters())


@pattern(counts=batch_counts)
def ddp_over_uneven_inputs(rank, size, counts, seconds):
    model = replicated()
    with model.join():
        for step in range(counts[rank]):
            is_last_of_all = step == max(counts) - 1 and rank == counts.index(max(counts))
            time.sleep(seconds if is_last_of_all else 0)
            backward(model, rank, step)
            update(model)
    meet()
    return list(model.parameters())


class Shadow(JoinHook):
    def main_hook(self):
        dist.all_reduce(torch.zeros(1))


class SampleCounter(Joinable):
    join_device = torch.device("cpu")
    join_process_group = property(lambda self: dist.group.WORLD)

    def __init__(self):
        super().__init__()

    def join_hook(self, **_):
        return Shadow()

    def count(self, samples):
        Join.notify_join_context(self)
        total = torch.tensor([float(samples)])
        dist.all_reduce(total)
        return total


@pattern(counts=batch_counts)
def own_joinable(rank, size, counts):
    counter = SampleCounter()
    with Join([counter]):
        return [counter.count(rank + 1) for _ in range(counts[rank])]


@pattern(on=GLOO, counts=batch_counts)
def join_that_stops_everyone(rank, size, counts):
    """Every rank raises as soon as one has run out of inputs."""
    counter, totals = SampleCounter(), []
    with contextlib.suppress(RuntimeError), Join([counter], throw_on_early_termination=True):
        for _ in range(counts[rank]):
            totals.append(counter.count(rank + 1))
    return totals
