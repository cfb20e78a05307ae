"""Each collective over the whole job: first its values, then its speed."""

import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from commsan.collect.fabric.command import Assignment
from commsan.collect.fabric.tasks.group import PERIOD, pattern, synchronize, team, tiled, verify
from commsan.collect.fabric.workers import Doing
from commsan.model.probe import Check, Reading, Timing

_UNSUPPORTED = re.compile(r"not support|unsupported|no support", re.IGNORECASE)
_SMALL_BYTES = 8
_WARM_UPS = 2
_REPEATS = 10

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

Compared = tuple[Any, Any]  # what came, and what should have


class _Cases:
    """Every rank can work out every other's input, and so the exact result."""

    def __init__(self, assignment: Assignment, device: Any) -> None:
        self.me, self.world = assignment.command.position, assignment.command.team_size
        self.chunk = max(assignment.command.size // 4 // self.world, 1)
        self.device = device
        self.periods = torch.stack([pattern(rank, PERIOD, "cpu") for rank in range(self.world)])

    def input(self, rank: int) -> Any:
        return pattern(rank, self.chunk * self.world, self.device)

    def reduced(self, period: Any) -> Any:
        return tiled(period, self.chunk * self.world, self.device)

    def part(self, whole: Any) -> Any:
        return whole.view(self.world, self.chunk)[self.me]

    def parts_at(self, position: int) -> Any:
        """Every rank's chunk at one position of its input."""
        columns = (torch.arange(self.chunk) + position * self.chunk) % PERIOD
        return self.periods[:, columns].flatten().to(self.device)

    def blank(self, chunks: int) -> Any:
        return torch.full((chunks * self.chunk,), -1.0, device=self.device)

    def barrier(self) -> Compared:
        dist.barrier()
        return self.blank(0), self.blank(0)

    def broadcast(self) -> Compared:
        data = self.input(self.me)
        dist.broadcast(data, self.world - 1)
        return data, self.input(self.world - 1)

    def all_reduce(self) -> Compared:
        # NCCL picks its protocol by size, and its kernel by type.
        small, large = self.input(self.me)[:2].long(), self.input(self.me)
        halves = self.input(self.me).bfloat16()
        dist.all_reduce(small)
        dist.all_reduce(large)
        dist.all_reduce(halves, dist.ReduceOp.MAX)
        total, most = self.reduced(self.periods.sum(0)), self.reduced(self.periods.amax(0))
        return torch.cat([small, large, halves.float()]), torch.cat([total[:2], total, most])

    def reduce(self) -> Compared:
        data = self.input(self.me)
        dist.reduce(data, 0)
        return data, self.reduced(self.periods.sum(0)) if self.me == 0 else data

    def all_gather(self) -> Compared:
        output = self.blank(self.world)
        _all_gather(output, self.input(self.me)[: self.chunk])
        return output, self.parts_at(0)

    def reduce_scatter(self) -> Compared:
        output = self.blank(1)
        _reduce_scatter(output, self.input(self.me))
        return output, self.part(self.reduced(self.periods.sum(0)))

    def all_to_all(self) -> Compared:
        output = self.blank(self.world)
        dist.all_to_all_single(output, self.input(self.me))
        return output, self.parts_at(self.me)

    def gather(self) -> Compared:
        output = self.blank(self.world)
        pieces = list(output.chunk(self.world)) if self.me == 0 else None
        dist.gather(self.input(self.me)[: self.chunk], pieces, 0)
        return output, self.parts_at(0) if self.me == 0 else output

    def scatter(self) -> Compared:
        output = self.blank(1)
        dist.scatter(output, list(self.input(0).chunk(self.world)) if self.me == 0 else None, 0)
        return output, self.part(self.input(0))


def test(assignment: Assignment) -> Iterator[Reading | Doing]:
    yield Doing("connecting")
    with team(assignment) as device:
        cases = _Cases(assignment, device)
        for case in (
            cases.barrier,
            cases.broadcast,
            cases.all_reduce,
            cases.reduce,
            cases.all_gather,
            cases.reduce_scatter,
            cases.all_to_all,
            cases.gather,
            cases.scatter,
        ):
            yield Doing(case.__name__)
            compared = _where_supported(assignment, case)
            yield verify(case.__name__, *compared) if compared else Check(case.__name__, "", False)


def measure(assignment: Assignment) -> Iterator[Reading | Doing]:
    """Time collectives as nccl-tests does: the mean of calls issued back to back, once warm."""
    yield Doing("connecting")
    with team(assignment) as device:
        world = assignment.command.team_size
        part = torch.zeros(max(assignment.command.size // 4 // world, 1), device=device)
        whole = part.repeat(world)
        small, other = torch.zeros(_SMALL_BYTES // 4, device=device), whole.clone()
        size = 4 * whole.numel()
        calls: tuple[tuple[str, int, Callable[[], object]], ...] = (
            ("all_reduce", _SMALL_BYTES, lambda: dist.all_reduce(small)),
            ("all_reduce", size, lambda: dist.all_reduce(whole)),
            ("all_gather", size, lambda: _all_gather(whole, part)),
            ("reduce_scatter", size, lambda: _reduce_scatter(part, whole)),
            ("all_to_all", size, lambda: dist.all_to_all_single(other, whole)),
            ("broadcast", size, lambda: dist.broadcast(whole, 0)),
        )
        for name, size, call in calls:
            yield Doing(name)
            if _where_supported(assignment, lambda: [call() for _ in range(_WARM_UPS)]):  # noqa: B023
                dist.all_reduce(small)
                synchronize(device)
                start = time.perf_counter()
                for _ in range(_REPEATS):
                    call()
                synchronize(device)
                yield Timing(name, size, (time.perf_counter() - start) / _REPEATS)


def _where_supported(assignment: Assignment, call: Callable[[], Any]) -> Any:
    """Older releases of Gloo lack some collectives. NCCL has them all."""
    try:
        return call()
    except RuntimeError as error:
        if assignment.command.backend == "gloo" and _UNSUPPORTED.search(str(error)):
            return None
        raise
